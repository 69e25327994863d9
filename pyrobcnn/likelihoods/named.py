"""The likelihoods that have names."""

from collections.abc import Callable

from pyrobcnn import checks
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.binary import BinaryLikelihood
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.gaussian import GaussianLikelihood
from pyrobcnn.likelihoods.heteroscedastic import HeteroscedasticLikelihood
from pyrobcnn.likelihoods.hinge import HingeLikelihood
from pyrobcnn.likelihoods.mixture import MixtureLikelihood
from pyrobcnn.likelihoods.negative_binomial import NegativeBinomialLikelihood
from pyrobcnn.likelihoods.poisson import PoissonLikelihood
from pyrobcnn.likelihoods.student_t import StudentTLikelihood


def resolve(likelihood: str | Likelihood, num_outputs: Callable[[], int]) -> Likelihood:
    """The likelihood that a name stands for."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, type) and issubclass(likelihood, Likelihood):
        raise TypeError(f"likelihood must be an instance. Pass {likelihood.__name__}().")
    named: dict[str, Callable[[], Likelihood]] = {
        "categorical": CategoricalLikelihood,
        "gaussian": lambda: GaussianLikelihood(num_outputs()),
        "binary": BinaryLikelihood,
        "heteroscedastic": HeteroscedasticLikelihood,
        "hinge": HingeLikelihood,
        "mixture": MixtureLikelihood,
        "negative_binomial": lambda: NegativeBinomialLikelihood(num_outputs()),
        "poisson": PoissonLikelihood,
        "student_t": lambda: StudentTLikelihood(num_outputs()),
    }
    return named[checks.choice("likelihood", likelihood, named)]()
