"""A mixture of Gaussians that can learn from targets that are known only to lie in a range."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.special import log_ndtr

from pyrobcnn.likelihoods.base import sum_by_row
from pyrobcnn.likelihoods.gaussian_mixture import GaussianMixture
from pyrobcnn.likelihoods.mixture import MixtureLikelihood

_FARTHEST = 200.0  # standard deviations
_NARROW = 0.01  # a range this many standard deviations wide is as good as a point
_LOG_ROOT_TWO_PI = 0.9189385


class CensoredMixtureLikelihood(MixtureLikelihood):
    """Training also takes y as [N, D, 2]: the two ends of each target, which may be equal or infinite.

    No component is narrower than `least_spread`, so none can become a spike on a value that repeats.
    `span` is the least and greatest training target. No component is centred more than half of it outside,
    or is wider than that half. Otherwise an odd row can send a slight one far off, and the mean with it.
    `floors`, if many targets are at their least value, gives the end of that value's range for each.
    """

    def __init__(
        self,
        num_targets: int = 1,
        *,
        least_spread: float = 0.0,
        span: Sequence[float] | None = None,
        floors: Sequence[float] | None = None,
    ) -> None:
        super().__init__(num_targets)
        self.least_spread = least_spread
        self.span = span
        self.floors = floors

    def components(self, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, means, spreads = super().components(f)
        if self.span is not None:
            least, greatest = self.span
            half = max((greatest - least) / 2, 1.0)
            means = means.clamp(least - half, greatest + half)
            spreads = spreads.clamp_max(half)
        return logits, means, spreads + self.least_spread

    def log_likelihood(self, f: Tensor, y: Tensor) -> Tensor:
        if y.ndim < 3:
            return super().log_likelihood(f, y)
        logits, means, spreads = self.components(f)
        lower = (y[..., :1].clamp_min(-1e6) - means) / spreads
        upper = (y[..., 1:].clamp_min(-1e6) - means) / spreads
        is_point = upper - lower < _NARROW
        log_width = (y[..., 1:] - y[..., :1]).log().nan_to_num(0, 0, 0)  # a density, where the ends are equal
        z = ((lower + upper) / 2).clamp_min(-1e4)
        of_point = -z.square() / 2 - spreads.log() - _LOG_ROOT_TWO_PI + log_width
        of_range = _log_mass(torch.where(is_point, upper - 1, lower), upper)
        terms = torch.where(is_point, of_point, of_range)
        return sum_by_row((logits.log_softmax(-1) + terms).logsumexp(-1))

    def _averaged(self, draws: Tensor, num_clusters: int | None) -> GaussianMixture:
        belief = super()._averaged(draws, num_clusters)
        if self.floors is None:
            return belief
        return replace(belief, censored_below=belief.means.new_tensor(self.floors))


def _log_mass(lower: Tensor, upper: Tensor) -> Tensor:
    """log(Φ(upper) − Φ(lower)), in whichever tail keeps its precision."""
    mirrored = lower + upper > 0
    near = torch.where(mirrored, -lower, upper)
    far = torch.where(mirrored, -upper, lower)
    log_near = log_ndtr(near.clamp_min(1 - _FARTHEST))
    log_far = log_ndtr(far.clamp_min(-_FARTHEST))
    return log_near + (-(log_far - log_near).clamp_max(-1e-6).expm1()).log()
