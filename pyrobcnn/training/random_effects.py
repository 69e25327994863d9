"""A linear mixed model, which says what each level of a column adds to the target.

    target = g(x) + Σ_c u_c[level] + noise,    u_c ~ N(0, τ_c²),    noise ~ N(0, σ²)

g is additive in the other inputs. The prior scales τ_c are learned, by MacKay's updates of the evidence. Time
and memory are linear in the rows plus the levels. N counts the rows, E the targets and L a column's levels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.models.scaling import mean_and_scale

_SWEEPS = 25
_SWEEPS_AGAIN = 6  # once g and the prior scales are known
_KNOTS = (0.1, 0.3, 0.5, 0.7, 0.9)  # quantiles at which g may bend
_MOST_REGRESSORS = 200
_ENOUGH_ROWS = 20_000  # to place the knots, and to choose the regressors
_CLIP = 4.0  # standard deviations, so that one wild row does not decide its level
_RATIOS = (1e-3, 1e3)


class Solved(NamedTuple):
    """What some rows show of one column's levels.

    Attributes:
        means: The posterior mean of each level's effect, [L, E].
        counts: The weight of the rows behind each, [L].
    """

    means: Tensor
    counts: Tensor


class RandomEffects:
    """Fits the model by backfitting, and keeps what is needed to solve it again on part of the rows.

    Args:
        x: The other inputs, [N, Q].
        codes: For each column of levels, each row's position among them, [N].
        sizes: The number of levels in each.
        targets: [N, E], on a scale on which effects add.
        weights: Of the rows, [N].

    Attributes:
        ratios: τ² / σ² for each column.
    """

    def __init__(
        self, x: Tensor, codes: Sequence[Tensor], sizes: Sequence[int], targets: Tensor, weights: Tensor
    ) -> None:
        self.codes = codes
        self.sizes = sizes
        self.ratios = [1.0] * len(codes)
        targets = _standardised(targets, weights).clamp(-2 * _CLIP, 2 * _CLIP)
        basis = _basis(x, targets, weights)
        ridge = max(basis.shape[1], 1) * torch.eye(basis.shape[1], dtype=basis.dtype) / 10
        factor = torch.linalg.cholesky(basis.T @ (weights[:, None] * basis) + ridge)

        solved = self._unknown(weights, targets.shape[1])
        effects = torch.zeros_like(targets)
        for _ in range(_SWEEPS):
            slopes = torch.cholesky_solve(basis.T @ (weights[:, None] * (targets - effects)), factor)
            residuals = targets - basis @ slopes
            noise = self._sweep(solved, residuals - effects, weights)
            effects = residuals - noise
            self._learn_ratios(solved, noise, weights)
        limit = _CLIP * noise.square().mean(0).sqrt()
        self.residuals = effects + noise.clamp(-limit, limit)

    def solve(self, weights: Tensor) -> list[Solved]:
        """Each column's effects, given the rows under these weights, [N]. A weight of 0 leaves a row out."""
        solved = self._unknown(weights, self.residuals.shape[1])
        noise = self.residuals
        for _ in range(1 if len(solved) == 1 else _SWEEPS_AGAIN):
            noise = self._sweep(solved, noise, weights)
        return solved

    def _unknown(self, weights: Tensor, num_targets: int) -> list[Solved]:
        return [
            Solved(weights.new_zeros(size, num_targets), codes.bincount(weights, size))
            for codes, size in zip(self.codes, self.sizes, strict=True)
        ]

    def _sweep(self, solved: list[Solved], noise: Tensor, weights: Tensor) -> Tensor:
        """Update each column's means in place, the coarsest first, and give what is then left of `noise`."""
        for column in sorted(range(len(solved)), key=self.sizes.__getitem__):
            means, counts = solved[column]
            codes = self.codes[column]
            own = noise + means[codes]
            sums = torch.stack([codes.bincount(weights * part, len(counts)) for part in own.T], 1)
            means.copy_(sums / (counts[:, None] + 1 / self.ratios[column]))
            noise = own - means[codes]
        return noise

    def _learn_ratios(self, solved: list[Solved], noise: Tensor, weights: Tensor) -> None:
        """τ² = Σu² / γ and σ² = Σ noise² / (N − Σγ), where γ counts the effects that the data decide."""
        decided = [
            (counts / (counts + 1 / ratio)).sum()
            for (_, counts), ratio in zip(solved, self.ratios, strict=True)
        ]
        # Columns that name the same things would count their effects twice.
        free = (weights.sum() - sum(decided)).clamp_min((weights.sum() - max(decided)) / 2)
        noise_variance = (weights @ noise.square()).sum() / free + 1e-12
        self.ratios = [
            float((means.square().sum() / count / noise_variance).clamp(*_RATIOS))
            for (means, _), count in zip(solved, decided, strict=True)
        ]


def _standardised(values: Tensor, weights: Tensor) -> Tensor:
    mean, scale = mean_and_scale(values, weights)
    return (values - mean) / scale


def _basis(x: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The regressors of g: the inputs that go most with the targets, with hinges if they are numeric."""
    some = slice(None, None, 1 + len(x) // _ENOUGH_ROWS)
    strength = (_standardised(x[some], weights[some]).T @ targets[some]).square().sum(1)
    parts: list[Tensor] = []
    for column in x.T[strength.argsort(descending=True)[:_MOST_REGRESSORS]]:
        least, *knots, most = column[some].quantile(x.new_tensor([0.005, *_KNOTS, 0.995]))
        has_room = len(parts) + len(knots) <= min(_MOST_REGRESSORS, len(x) // 20)
        if has_room and len(column[some].unique()) > 2:
            column = column.clamp(least, most)
            parts += [(column - knot).relu() for knot in torch.stack(knots).unique()]
        parts.append(column)
    if not parts:
        return x
    return _standardised(torch.stack(parts[:_MOST_REGRESSORS], 1), weights)
