"""Counts that vary more than a Poisson's."""

import math

import scipy
import torch
from pyro.distributions import NegativeBinomial
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn import checks
from pyrobcnn.likelihoods.base import check_width, independent
from pyrobcnn.likelihoods.marginals import cdf_inside, with_slope
from pyrobcnn.likelihoods.poisson import MOST_LOG_MEAN, CountLikelihood


class NegativeBinomialLikelihood(CountLikelihood):
    """f holds the logarithm of each count's mean μ, and the variance is μ + dispersion · μ².

    Args:
        num_outputs: D, the number of targets. With 1, all outputs share one dispersion.
        dispersion: Where it starts.
        learn: Whether training changes it.
    """

    def __init__(self, num_outputs: int = 1, *, dispersion: float = 0.5, learn: bool = True) -> None:
        super().__init__()
        start = math.log(checks.positive("dispersion", dispersion))
        values = torch.full((checks.count("num_outputs", num_outputs),), start)
        self.log_dispersion = nn.Parameter(values, requires_grad=learn)

    @property
    def dispersion(self) -> Tensor:
        """The dispersion of each output, [D].

        It stays above 10⁻⁴, where the density would lose its precision, and is a Poisson's anyway.
        """
        return self.log_dispersion.exp().clamp_min(1e-4)

    def forward(self, f: Tensor) -> Distribution:
        check_width(self, self.log_dispersion, f)
        logits = f.clamp(-MOST_LOG_MEAN, MOST_LOG_MEAN) + self.dispersion.log()
        return independent(NegativeBinomial(1 / self.dispersion, logits=logits, validate_args=False))


@cdf_inside.register
def _cdf(d: torch.distributions.NegativeBinomial, y: Tensor) -> Tensor:
    a = d.total_count.numpy(force=True)
    b = (y + 1).numpy(force=True)
    p = torch.sigmoid(-d.logits).numpy(force=True)
    value = y.new_tensor(scipy.special.betainc(a, b, p))
    if not d.logits.requires_grad:
        return value
    return with_slope(value, d.logits, -(y + 1) * d.log_prob(y + 1).exp())
