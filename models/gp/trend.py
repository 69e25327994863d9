"""A trend as fixed features: a line, a level that drifts, and a slope that drifts."""

import torch
from torch import Tensor, nn

_INSIDE = 48  # stretches of time within the data
_OUTSIDE = 20  # and on each side of it
_GROWTH = 1.3  # from each outside stretch to the next
_START = (1.0, 0.01, 0.1)  # the variances of the line, the level and the slope


class Trend(nn.Module):
    """With N(0, 1) weights, a Wiener process and an integrated one, each straight between its knots.

    The knots go on past the data, ever further apart, for about 17 times its length. No row informs the
    weights out there, so they keep their prior, and the variance grows with the horizon.
    """

    knots: Tensor
    width = 2 + 2 * (_INSIDE + 2 * _OUTSIDE)

    def __init__(self) -> None:
        super().__init__()
        self.log_variance = nn.Parameter(torch.tensor(_START).log())
        self.register_buffer("knots", _knots(-2.0, 2.0))

    @torch.no_grad()
    def start(self, time: Tensor) -> None:
        """Spread the knots over the standardised times of the training rows."""
        first = min(float(time.min()), -1)
        last = max(float(time.max()), 1)
        self.knots.copy_(_knots(first, last))

    @torch.no_grad()
    def restart(self) -> None:
        """Put the variances back at their starting values."""
        self.log_variance.copy_(torch.tensor(_START).log())

    def amplitude(self, log_variance: Tensor) -> Tensor:
        """The prior standard deviation of each feature's weight, [width], given its three variances."""
        line, level, slope = (0.5 * log_variance).exp()
        roots = self.knots.diff().sqrt()
        return torch.cat([line.expand(2), level * roots, slope * roots])

    def features(self, time: Tensor) -> Tensor:
        """The features at N standardised times, [N, width].

        Each stretch acts away from the middle knot, on the times beyond its near end.
        """
        knots = self.knots.to(time)
        half = len(self.knots) // 2
        lengths = knots.diff()
        backwards = knots[1 : half + 1] - time[:, None]
        forwards = time[:, None] - knots[half:-1]
        past = torch.cat([backwards, forwards], 1).clamp_min(0)
        share = (past / lengths).clamp_max(1)
        line = torch.stack([torch.ones_like(time), time], 1)
        return torch.cat([line, share, share * (past - share * lengths / 2)], 1)


def _knots(first: float, last: float) -> Tensor:
    beyond = (last - first) / _INSIDE * (_GROWTH ** torch.arange(1, _OUTSIDE + 1)).cumsum(0)
    return torch.cat([first - beyond.flip(0), torch.linspace(first, last, _INSIDE + 1), last + beyond])
