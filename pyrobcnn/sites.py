"""Every use of Pyro that reaches below its documented interface."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from pyro.optim import PyroOptim
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful, get_plates
from torch import Tensor, nn
from torch.distributions import kl_divergence

_HINT = "pyrobcnn_hint"
_param: Any = effectful(lambda name, value: value, type="param")


def expose(prefix: str, parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Show parameters to SVI without entering them in Pyro's global store.

    SVI trains whatever `.unconstrained()` returns for the value of a `param` effect. The value
    is an alias, so that the parameter itself gains no attribute and still pickles.
    """
    for name, parameter in parameters:
        if parameter.requires_grad:
            alias: Any = parameter.detach()
            alias.unconstrained = lambda parameter=parameter: parameter
            _param(f"{prefix}.{name}", alias, name=f"{prefix}.{name}")


def sample_with_hint(name: str, q: TorchDistribution, hint: object) -> Tensor:
    """Sample in a guide. Under SVI, `replay` hands `hint` on to the model's site of that name."""
    infer: Any = {_HINT: hint}
    return pyro.sample(name, q, infer=infer)


class Received(Messenger):
    """In a model, records the guide's hint."""

    def __init__(self) -> None:
        super().__init__()
        self.hint: Any = None

    def _pyro_post_sample(self, msg: Any) -> None:
        self.hint = msg["infer"].get(_HINT, self.hint)


def outer_plates() -> torch.Size:
    """The shape of the plates around a model, to the left of the dimension that its rows take."""
    sizes = {frame.dim: frame.size for frame in get_plates() if frame.dim is not None}
    return torch.Size(sizes.get(dim, 1) for dim in range(min(sizes, default=-1), -1))


def publish(name: str, value: Tensor) -> None:
    """From a guide, set the model's deterministic site `name` under `Predictive`."""
    infer: Any = {"is_auxiliary": True}
    pyro.sample(name, pyro.distributions.Delta(value, event_dim=value.ndim, validate_args=False), infer=infer)


def record(name: str, value: Tensor, event_dim: int) -> Tensor:
    """`pyro.deterministic`, without the validation that would read `value` back to the host."""
    delta = pyro.distributions.Delta(value, event_dim=event_dim, validate_args=False)
    return pyro.sample(name, delta.mask(False), obs=value, infer={"_deterministic": True})


def add_term(name: str, log_density: Tensor) -> None:
    """`pyro.factor`, unvalidated too. It adds to log p in a model, and to log q in a guide."""
    unit = pyro.distributions.Unit(log_density, has_rsample=True, validate_args=False)
    pyro.sample(name, unit, obs=unit.sample(), infer={"is_auxiliary": True})


def elbo_terms(model: Callable, guide: Callable, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The two parts of `TraceMeanField_ELBO`'s loss: −E[log-likelihood] and KL.

    Unlike the stock loss, this computes no density that goes unused and reads nothing to the host.
    """
    guide_trace = poutine.trace(guide).get_trace(x, y)
    model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace(x, y)
    nll: Any = 0.0
    kl: Any = sum(_log_density(site) for site in _scored(guide_trace) if site["is_observed"])
    for site in _scored(model_trace):
        if site["is_observed"]:
            nll = nll - _log_density(site)
        else:
            q: Any = guide_trace.nodes[site["name"]]["fn"]
            kl = kl + kl_divergence(q, site["fn"]).sum()
    return nll, kl + torch.zeros_like(nll)


def _scored(trace: Any) -> Iterator[Any]:
    for site in trace.nodes.values():
        is_sample = site["type"] == "sample" and not poutine.util.site_is_subsample(site)
        if is_sample and not site["infer"].get("_deterministic"):
            yield site


def _log_density(site: Any) -> Tensor:
    return site["fn"].log_prob(site["value"]).sum() * site["scale"]


class SingleOptim(PyroOptim):
    """Lets SVI call one update for all parameters, where `PyroOptim` builds an optimiser for each."""

    def __init__(self, update: Callable[[], None]) -> None:
        self.update = update

    def __call__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.update()
