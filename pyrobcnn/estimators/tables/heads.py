"""The likelihood of a table's network, with the units of its targets and the output that it starts from."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.estimators.tables import targets
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.censored import CensoredMixtureLikelihood
from pyrobcnn.likelihoods.heteroscedastic import raw_noise
from pyrobcnn.likelihoods.mixture import MixtureLikelihood
from pyrobcnn.likelihoods.named import resolve
from pyrobcnn.prediction.units import Units

# The logits, means and raw spreads of three Gaussians, which start apart so that they can differ.
_MIXTURE = [[0.0, 0.0, 0.0], [-0.5, 0.0, 0.5], [0.0, 0.0, 0.0]]
_NARROW = 0.01  # a range of the standardised target that is as good as a point
_OFTEN = 0.05  # of the targets
_NOWHERE = -1e6
_APART = 3.0  # interquartile ranges of empty space, beyond which targets are a group of their own


class Head(NamedTuple):
    """What a table's network ends in.

    Attributes:
        likelihood: Of the standardised targets.
        units: How the inputs and the targets are standardised.
        start: A row of f that is right on average, which the last layer's bias starts from.
        words: A description for the user.
        apart: Which rows, [N], belong to a group of far targets that has a component of its own.
    """

    likelihood: Likelihood
    units: Units
    start: Tensor
    words: str
    apart: Tensor | None = None

    def targets(self, y: Tensor) -> Tensor:
        """The targets as the network trains on them: [N, D], or [N, D, 2] if some stand for ranges."""
        if self.units.warp is not None:
            ranges = self.units.ranges(y)
            if (ranges.diff() > _NARROW).any():
                return ranges
        return self.units.targets(y)


def head_of(name: str, x: Tensor, y: Tensor, weights: Tensor, num_classes: int | None) -> Head:
    """Suit a likelihood to a table.

    Args:
        name: One of `LIKELIHOODS`. Classes ignore it.
        x: The inputs, [N, Q].
        y: The targets, [N, D], or the labels, [N].
        weights: Of the rows, [N].
        num_classes: None for regression.

    Returns:
        The likelihood, with the units and the start that go with it.
    """
    if num_classes is not None:
        logits = (y.bincount(weights, num_classes) + 0.5).log()
        return Head(CategoricalLikelihood(), Units.of(x, None, weights), logits - logits.mean(), "")
    if name == "auto":
        return _default_head(x, y, weights)

    num_targets = y.shape[1]
    likelihood = MixtureLikelihood(num_targets) if name == "mixture" else resolve(name, lambda: num_targets)
    start_of_one = {"mixture": _MIXTURE, "heteroscedastic": [[0.0, 0.0]]}.get(name, [[0.0]])
    start = torch.tensor(start_of_one).flatten().repeat(num_targets)
    words = f"The likelihood is {name}."
    if likelihood.shifts_start:  # counts, which cannot be standardised
        likelihood.check(start[None], y)
        return Head(likelihood, Units.of(x, None, weights), likelihood.starting_shift(0 * y, y), words)
    return Head(likelihood, Units.of(x, y, weights), start, words)


def _default_head(x: Tensor, y: Tensor, weights: Tensor) -> Head:
    """A mixture of Gaussians over the warped targets."""
    units = targets.units_of(x, y, weights)
    standardised = units.targets(y)
    likelihood = CensoredMixtureLikelihood(
        y.shape[1],
        least_spread=targets.least_spread(units, y),
        span=[standardised.min().item(), standardised.max().item()],
        floors=_floors(units, y),
    )
    words = f"Targets: {targets.in_words(units)}. Their noise may vary with the input."
    apart = torch.stack([_far_group(column) for column in standardised.T], 1)
    if not apart.any():
        return Head(likelihood, units, torch.tensor(_MIXTURE).flatten().repeat(y.shape[1]), words)
    return Head(likelihood, units, _start_with_groups(standardised, apart), words, apart.any(1))


def _floors(units: Units, y: Tensor) -> list[float] | None:
    """The standardised end of zero's range, for each target of [N, D]. None unless one is often zero."""
    if units.warp is None or (y == units.warp.floor).double().mean(0).max() <= _OFTEN:
        return None
    ends = units.ranges(torch.zeros_like(y[:1]))[0, :, 1]
    return ends.where(units.warp.floor == 0, _NOWHERE).tolist()


def _start_with_groups(y: Tensor, apart: Tensor) -> Tensor:
    """The usual components for each target of [N, D], and a fourth on the group that `apart` marks.

    From a start among the others, a component would sooner widen to cover such a group than move to it.
    """
    usual = torch.tensor(_MIXTURE).expand(y.shape[1], -1, -1)
    fourth = torch.zeros(y.shape[1], 3, 1)
    for target, (column, group) in enumerate(zip(y.T, apart.T, strict=True)):
        if group.any():
            odds = group.sum() / (~group).sum()
            logit = (usual.shape[-1] * odds).log()
            spread = column[group].std(correction=0).maximum(column[~group].std())
            fourth[target, :, 0] = torch.stack([logit, column[group].mean(), raw_noise(spread)])
    return torch.cat([usual, fourth], -1).flatten()


def _far_group(y: Tensor) -> Tensor:
    """Which of the targets, [N], lie beyond the widest gap between them, if that is wide."""
    ordered = y.sort().values
    quartile_range = ordered[3 * len(y) // 4] - ordered[len(y) // 4]
    gap, at = ordered.diff().max(0)
    if quartile_range == 0 or gap < _APART * quartile_range:
        return torch.zeros_like(y, dtype=torch.bool)
    above = y > ordered[at]
    return above if above.sum() < len(y) / 2 else ~above
