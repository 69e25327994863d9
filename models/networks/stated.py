"""A distribution that a user states as a prior, held as data, which follows `.to()` and can be saved."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import cast

import pyro.distributions
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent

from pyrobcnn.torch_internals import Conversion, Converting

# The name of one of Pyro's classes, and its arguments: tensors, or for a mixture two such pairs.
Stated = tuple[str, Mapping[str, "Tensor | Stated"]]


class StatedDistribution(Converting):
    """Holds one of Pyro's distributions, and moves its tensors with the module.

    It is built only once, because some constructors validate their arguments whatever they are told, which
    makes a GPU wait.
    """

    def __init__(self, stated: Stated) -> None:
        super().__init__()
        self.distribution = _built(stated)

    def conversion(self, convert: Conversion) -> Conversion:
        self.distribution = _converted(self.distribution, convert)
        return convert


def as_data(d: Distribution) -> Stated:
    """The class and the arguments of a distribution of independent numbers, from Pyro or from torch."""
    d = elementwise(d)
    family = type(d).__name__
    is_stock = type(d) in (getattr(pyro.distributions, family, 0), getattr(torch.distributions, family, 0))
    if not is_stock or d.event_shape:
        raise _refusal(family)
    if d.support is not None and d.support.is_discrete:
        raise ValueError(f"A {family} is discrete, so it cannot be a prior on weights.")
    if isinstance(d, torch.distributions.MixtureSameFamily):
        shares = ("Categorical", {"logits": d.mixture_distribution.logits})
        parts = {"mixture_distribution": shares, "component_distribution": as_data(d.component_distribution)}
        return family, parts
    names = [name for name in inspect.signature(type(d).__init__).parameters if name != "self"]
    arguments = {name: getattr(d, name, None) for name in names if name != "validate_args"}
    if "validate_args" not in names or not all(isinstance(part, Tensor) for part in arguments.values()):
        raise _refusal(family)
    return family, cast(dict[str, Tensor], arguments)


def elementwise(d: Distribution) -> Distribution:
    """`d` without any `to_event`. If no event is left, it treats each of its numbers independently."""
    while isinstance(d, Independent | pyro.distributions.torch_distribution.ExpandedDistribution):
        d = d.base_dist
    return d


def _built(stated: Stated) -> TorchDistribution:
    """A file can name nothing but one of Pyro's distributions."""
    family, arguments = stated
    found = getattr(pyro.distributions, family, None)
    if not (isinstance(found, type) and issubclass(found, Distribution)):
        raise ValueError(f"Pyro has no distribution named {family!r}.")
    parts = {}
    for name, part in arguments.items():
        if isinstance(part, Tensor) and part.requires_grad:
            raise ValueError(
                f"The prior's {name} requires a gradient, but a stated prior stays fixed. Detach it, or pass "
                "prior='learned'."
            )
        parts[name] = part.clone() if isinstance(part, Tensor) else _built(part)
    return cast(Callable[..., TorchDistribution], found)(**parts, validate_args=False)


def _converted(d: TorchDistribution, convert: Conversion) -> TorchDistribution:
    twin = copy.copy(d)
    for name, part in vars(d).items():
        if isinstance(part, Tensor):
            setattr(twin, name, convert(part))
        elif isinstance(part, Distribution):
            setattr(twin, name, _converted(cast(TorchDistribution, part), convert))
    return twin


def _refusal(family: str) -> ValueError:
    return ValueError(
        "`prior` takes Pyro's own distributions of single numbers, such as Normal, Laplace or StudentT, and "
        f"mixtures of them. For a {family}, subclass BayesianNetwork and override prior(name)."
    )
