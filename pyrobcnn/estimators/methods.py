"""The names that `method=` and `--method` take. The command line reads them before torch loads."""

NETWORK_METHODS = ("bernoulli", "concrete", "meanfield", "point")
GP_METHODS = ("exact", "sgpr", "svgp", "vssgp", "fvssgp", "ssgp", "rff")
CLASSIFIER_METHODS = ("auto", *NETWORK_METHODS)
REGRESSOR_METHODS = (*CLASSIFIER_METHODS, *GP_METHODS)
LIKELIHOODS = ("auto", "gaussian", "student_t", "heteroscedastic", "mixture", "poisson", "negative_binomial")
