"""The names that `method=` and `--method` take. The command line reads them before torch loads."""

NETWORK_METHODS = ("bernoulli", "concrete", "meanfield", "point")
GP_METHODS = ("exact", "sgpr", "svgp", "vssgp", "fvssgp", "ssgp", "rff")
CLASSIFIER_METHODS = ("auto", *NETWORK_METHODS)
REGRESSOR_METHODS = (*CLASSIFIER_METHODS, *GP_METHODS, "series")
LIKELIHOODS = ("auto", "gaussian", "student_t", "heteroscedastic", "mixture", "poisson", "negative_binomial")
KERNELS = (
    *("squared_exponential", "matern12", "matern32", "matern52", "spectral_mixture"),
    *("rational_quadratic", "periodic", "linear", "arc_cosine"),
)
