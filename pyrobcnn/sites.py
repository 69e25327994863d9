"""What models and guides need of Pyro below its documented interface."""

from collections.abc import Iterable
from typing import Generic, TypeVar, cast

import pyro
import torch
from pyro.distributions import Delta, TorchDistribution, Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import InferDict, Message, effectful, get_plates
from torch import Tensor, nn

from pyrobcnn.locks import Lock

# Pyro's stack of handlers belongs to the whole process, so threads take turns at running traced code.
HANDLERS = Lock()

Hint = TypeVar("Hint")

_HINT = "pyrobcnn_hint"
_param = effectful(lambda name, value: value, type="param")


def expose(prefix: str, parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Show parameters to SVI without entering them in Pyro's global store.

    SVI trains whatever `.unconstrained()` returns for the value of a `param` effect. The value
    is an alias, so that the parameter itself gains no attribute and still pickles.
    """
    for name, parameter in parameters:
        if parameter.requires_grad:
            alias = parameter.detach()
            vars(alias)["unconstrained"] = lambda parameter=parameter: parameter
            _param(f"{prefix}.{name}", alias, name=f"{prefix}.{name}")


def sample_with_hint(name: str, q: TorchDistribution, hint: object) -> Tensor:
    """Sample in a guide. Under SVI, `replay` hands `hint` on to the model's site of that name."""
    return pyro.sample(name, q, infer=cast(InferDict, {_HINT: hint}))


class Received(Messenger, Generic[Hint]):
    """In a model, records the guide's hint if it is of the kind that this model takes."""

    def __init__(self, kind: type[Hint]) -> None:
        super().__init__()
        self.kind = kind
        self.hint: Hint | None = None
        self.conditioned = False  # whether a sampler such as NUTS gave the values, and not a guide

    def _pyro_post_sample(self, msg: Message) -> None:
        self.conditioned = msg["is_observed"]
        if isinstance(hint := (msg["infer"] or {}).get(_HINT), self.kind):
            self.hint = hint


def outer_plates() -> torch.Size:
    """The shape of the plates around a model, to the left of the dimension that its rows take."""
    sizes = {frame.dim: frame.size for frame in get_plates() if frame.dim is not None}
    return torch.Size(sizes.get(dim, 1) for dim in range(min(sizes, default=-1), -1))


def publish(name: str, value: Tensor) -> None:
    """From a guide, set the model's deterministic site `name` under `Predictive`."""
    pyro.sample(name, Delta(value, event_dim=value.ndim, validate_args=False), infer={"is_auxiliary": True})


def record(name: str, value: Tensor, event_dim: int) -> Tensor:
    """`pyro.deterministic`, without the validation that would read `value` back to the host."""
    delta = Delta(value, event_dim=event_dim, validate_args=False)
    return pyro.sample(name, delta.mask(False), obs=value, infer={"_deterministic": True})


def add_term(name: str, log_density: Tensor) -> None:
    """`pyro.factor`, unvalidated too. It adds to log p in a model, and to log q in a guide."""
    unit = Unit(log_density, has_rsample=True, validate_args=False)
    pyro.sample(name, unit, obs=unit.sample(), infer={"is_auxiliary": True})
