"""The one number that best corrects a model's confidence on held-out data."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from pyrobcnn.messages import warn_caller

_STEP = 0.5  # of the grid of log-factors


class Search(NamedTuple):
    """How a kind of prediction chooses its factor."""

    reach: float  # the largest log-factor, either way
    # The prior on the log-factor keeps a few rows that are all right from making a model certain.
    prior_scale: float
    scales_spread: bool  # whether the factor multiplies the width of the intervals

    def grid(self) -> list[float]:
        """The log-factors to try first, in order."""
        count = round(self.reach / _STEP)
        return [_STEP * index for index in range(-count, count + 1)]


TEMPERATURE = Search(reach=3.5, prior_scale=0.5, scales_spread=False)
STRETCH = Search(reach=14.0, prior_scale=math.inf, scales_spread=True)
WIDENING = Search(reach=1.0, prior_scale=0.5, scales_spread=True)


class HeldOut(NamedTuple):
    """How probable some held-out targets are, as a function of the calibration's factor."""

    log_probs: Callable[[float], Tensor]  # of each held-out row, pixel or token, under a factor
    search: Search

    @staticmethod
    def join(parts: Sequence["HeldOut"]) -> "HeldOut":
        """The held-out rows of several blocks, as one."""
        return HeldOut(lambda factor: torch.cat([part.log_probs(factor) for part in parts]), parts[0].search)

    @staticmethod
    def mix(parts: Sequence["HeldOut"], weights: Tensor) -> "HeldOut":
        """The weighted mixture of several models, on the same held-out rows."""

        def log_probs(factor: float) -> Tensor:
            of_each = torch.stack([part.log_probs(factor).cpu() for part in parts], -1)
            return (of_each + weights.log()).logsumexp(-1)

        return HeldOut(log_probs, min(part.search for part in parts))

    def pooled(self, entries: Tensor) -> "HeldOut":
        """Pool these rows into N, each the equal mixture of the K that `entries`, [K, N], names."""

        def log_probs(factor: float) -> Tensor:
            of_each = self.log_probs(factor)
            return of_each[entries.to(of_each.device)].logsumexp(0) - math.log(len(entries))

        return HeldOut(log_probs, self.search)

    def best_factor(self, *, warn: bool = True) -> float:
        """The most probable factor, widened for as much as few rows leave it in doubt."""
        reach, prior_scale, scales_spread = self.search

        if not self.log_probs(1.0).isfinite().all():
            raise ValueError(
                "Some held-out targets are impossible under the model, as a negative or a fraction is for "
                "counts. Correct them, or fit with another likelihood."
            )

        def cost(log_factor: float) -> float:
            nll = -self.log_probs(math.exp(log_factor)).double().sum().item()
            return (math.inf if math.isnan(nll) else nll) + (log_factor / prior_scale) ** 2 / 2

        # A mixture can have several minima, so a grid finds the basin. Ties go to the factor nearest 1.
        coarse = min(sorted(self.search.grid(), key=abs), key=cost)
        basin = max(coarse - _STEP, -reach), min(coarse + _STEP, reach)
        refined = scipy.optimize.minimize_scalar(cost, bounds=basin, method="bounded").x
        best = min(coarse, refined, key=cost)
        if warn and best > reach - 0.01:
            warn_caller(
                f"Calibration stopped at its limit, a factor of {math.exp(reach):.3g}, so the model is still "
                "overconfident. Check that the likelihood suits the targets: counts often need "
                "'negative_binomial' and not 'poisson'."
            )
        return math.exp(best) * (_margin(len(self.log_probs(1.0))) if scales_spread else 1)


def _margin(num_rows: int) -> float:
    """An error over the spread of n others follows Student's t, so 95% intervals need its quantile."""
    return float(scipy.stats.t.ppf(0.975, num_rows) / scipy.stats.norm.ppf(0.975))
