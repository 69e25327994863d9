"""Which prior each of a network's weights has."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from pyro.distributions import Independent, Normal, TorchDistribution
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn.models.networks.stated import Stated, StatedDistribution, as_data
from pyrobcnn.models.priors import IsotropicNormal
from pyrobcnn.passes.layers import select

LEARNED = "learned"

OnePrior = Distribution | str | Stated
Prior = OnePrior | Mapping[str, OnePrior]


class WeightPriors(nn.Module):
    """The argument `prior` of a `BayesianNetwork`, resolved for each weight.

    Args:
        prior: That argument.
        shapes: The shape of each weight that has a prior.

    Attributes:
        learned: For each weight whose scale is learned, its layer's place in `log_factors`.
        log_factors: The log of each learned scale, over the scale that it started from.
    """

    def __init__(self, prior: Prior | None, shapes: Mapping[str, torch.Size]) -> None:
        super().__init__()
        self._by_layer = isinstance(prior, Mapping)
        self._keys: dict[str, int | None] = {}  # each one's place in `distributions`, unless it is learned
        self.distributions = nn.ModuleList()
        chosen: dict[str, int | None] = {}
        entries = prior if isinstance(prior, Mapping) else {} if prior is None else {"": prior}
        for key in sorted(entries, key=lambda key: len(str(key))):  # so that the most specific name wins
            self._keys[key] = self._add(entries[key])
            names = select([key], shapes, "weight with a prior, or its layer,") if self._by_layer else shapes
            chosen.update(dict.fromkeys(names, self._keys[key]))
        self._stated = {name: place for name, place in chosen.items() if place is not None}
        for name, place in self._stated.items():
            _check_shape(name, shapes[name], self._distribution(place).batch_shape)
        self._plain_scales = [_plain_scale(self._distribution(at)) for at in range(len(self.distributions))]

        owners = {name: name.rpartition(".")[0] for name in shapes if chosen.get(name, 0) is None}
        self.learned_layers = list(dict.fromkeys(owners.values()))
        self.learned = {name: self.learned_layers.index(layer) for name, layer in owners.items()}
        self.log_factors = nn.Parameter(torch.zeros(len(self.learned_layers))) if owners else None

    def forward(self, name: str, weight: Tensor, scale: float) -> TorchDistribution:
        """The prior of one weight. `scale` is that of the default, and where a learned one starts."""
        if self.log_factors is not None and name in self.learned:
            learned_scale = scale * self.log_factors[self.learned[name]].exp()
            d = Normal(weight.new_zeros(()), learned_scale, validate_args=False)
        elif name not in self._stated:
            return IsotropicNormal(scale, weight)
        elif (plain_scale := self._plain_scales[self._stated[name]]) is not None:
            return IsotropicNormal(plain_scale, weight)
        else:
            d = self._distribution(self._stated[name])
        return Independent(d.expand(weight.shape), weight.ndim, validate_args=False)

    def is_stated(self, name: str) -> bool:
        """Whether the user gave this weight a distribution."""
        return name in self._stated

    def described(self) -> Prior | None:
        """The constructor's `prior`, as plain values and tensors."""
        entries = {
            key: LEARNED if place is None else as_data(self._distribution(place))
            for key, place in self._keys.items()
        }
        return entries if self._by_layer else entries.get("")

    def _distribution(self, place: int) -> TorchDistribution:
        return cast(StatedDistribution, self.distributions[place]).distribution

    def _add(self, prior: object) -> int | None:
        if isinstance(prior, str) and prior == LEARNED:
            return None
        stated = as_data(prior) if isinstance(prior, Distribution) else prior
        if not (isinstance(stated, tuple) and len(stated) == 2 and isinstance(stated[1], Mapping)):
            raise ValueError(
                "prior must be a distribution such as Normal(0.0, 0.1), 'learned', or a dictionary from "
                f"layers to those, but holds {prior!r}."
            )
        self.distributions.append(StatedDistribution(stated))
        return len(self.distributions) - 1


def _plain_scale(d: Distribution) -> float | None:
    """The s of a distribution that is N(0, s²) throughout, which has the fastest path."""
    if isinstance(d, Normal) and not d.loc.any() and d.scale.min() == d.scale.max():
        return float(d.scale.max())
    return None


def _check_shape(name: str, shape: Sequence[int], given: Sequence[int]) -> None:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    if len(given) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"The prior of {name} has shape {list(given)}, which does not broadcast to that weight's, "
            f"{list(shape)}. Give it scalar arguments, or name each weight in a dictionary."
        )
