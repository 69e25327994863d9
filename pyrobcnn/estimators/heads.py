"""The likelihood of a table's network, with the units of its targets and the output that it starts from."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.estimators import targets
from pyrobcnn.inference.units import Units
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.censored import CensoredMixtureLikelihood
from pyrobcnn.likelihoods.mixture import MixtureLikelihood
from pyrobcnn.likelihoods.named import resolve

_MIXTURE = [0.0, 0.0, 0.0, -0.5, 0.0, 0.5, 0.0, 0.0, 0.0]  # three Gaussians, apart so that they can differ
_NARROW = 0.01  # a range of the standardised target that is as good as a point


class Head(NamedTuple):
    likelihood: Likelihood
    units: Units
    start: Tensor  # a row of f that is right on average
    words: str

    def targets(self, y: Tensor) -> Tensor:
        """As the network trains on them."""
        if self.units.warp is not None and ((ranges := self.units.ranges(y)).diff() > _NARROW).any():
            return ranges
        return self.units.targets(y)


def head_of(name: str, x: Tensor, y: Tensor, weights: Tensor, num_classes: int | None) -> Head:
    """`name` is one of `LIKELIHOODS`."""
    if num_classes is not None:
        start = (y.bincount(weights, num_classes) + 0.5).log()
        return Head(CategoricalLikelihood(), Units.of(x, None, weights), start - start.mean(), "")
    num_targets = y.shape[1]
    if name == "auto":
        units = targets.units_of(x, y, weights)
        least_spread, span = (
            targets.least_spread(units, y),
            [end.item() for end in units.targets(y).aminmax()],
        )
        mixture = CensoredMixtureLikelihood(num_targets, least_spread=least_spread, span=span)
        words = f"Targets: {targets.in_words(units)}. Their noise may vary with the input."
        return Head(mixture, units, torch.tensor(_MIXTURE * num_targets), words)
    likelihood = MixtureLikelihood(num_targets) if name == "mixture" else resolve(name, lambda: num_targets)
    row = {"mixture": _MIXTURE, "heteroscedastic": [0.0, 0.0]}.get(name, [0.0])
    start, words = torch.tensor(row * num_targets), f"The likelihood is {name}."
    if likelihood.shifts_start:  # counts, which cannot be standardised
        likelihood.check(start[None], y)
        return Head(likelihood, Units.of(x, None, weights), likelihood.starting_shift(0 * y, y), words)
    return Head(likelihood, Units.of(x, y, weights), start, words)
