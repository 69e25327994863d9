"""The loss of `fit`, and its hold on Pyro's SVI. Both reach below Pyro's documented interface."""

from collections.abc import Callable, Iterator
from typing import cast

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.optim import PyroOptim
from pyro.poutine import Trace
from pyro.poutine.runtime import Message, am_i_wrapped
from torch import Tensor, nn
from torch.distributions import Distribution, kl_divergence

from pyrobcnn.rows import Inputs
from pyrobcnn.sites import HANDLERS


def elbo_terms(model: nn.Module, guide: nn.Module, *batch: Inputs) -> tuple[Tensor, Tensor]:
    """The two parts of `TraceMeanField_ELBO`'s loss: −E[log-likelihood] and KL.

    Unlike the stock loss, this computes no density that goes unused and reads nothing to the host.
    """
    with HANDLERS:
        guide_trace = poutine.trace(guide).get_trace(*batch)
        model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace(*batch)
    log_likelihood = []
    kl = []
    for name, site in _scored(model_trace):
        if site["is_observed"]:
            log_likelihood.append(_log_density(site))
        else:
            kl.append(_kl(guide_trace.nodes[name], site))
    for name, site in _scored(guide_trace):
        if site["is_observed"]:
            kl.append(_log_density(site))
        elif name not in model_trace.nodes:
            kl.append(_expected_log_density(site))
    nll = -sum(log_likelihood[1:], log_likelihood[0])
    return nll, sum(kl, torch.zeros_like(nll))


def _scored(trace: Trace) -> Iterator[tuple[str, Message]]:
    for name, site in trace.nodes.items():
        is_sample = site["type"] == "sample" and not poutine.util.site_is_subsample(site)
        if is_sample and not (site["infer"] or {}).get("_deterministic"):
            yield name, site


def _kl(in_guide: Message, in_model: Message) -> Tensor:
    """In closed form where there is one, and from the draw otherwise."""
    q = cast(Distribution, in_guide["fn"])
    p = cast(Distribution, in_model["fn"])
    if not q.has_rsample:
        raise ValueError(
            f"The guide's distribution for {in_guide['name']} has no rsample, so fit cannot train it. "
            "Choose one that has, or train with pyro.infer.SVI and Trace_ELBO."
        )
    try:
        return site_kl(q, p)
    except NotImplementedError:
        return _log_density(in_guide) - _log_density(in_model)


def site_kl(q: Distribution, p: Distribution) -> Tensor:
    """KL(q ‖ p) in closed form. For a point estimate it is −log p, the penalty of MAP estimation."""
    if isinstance(q, Delta):  # an autoguide keeps the Jacobian of its transform there
        return (q.log_density - p.log_prob(q.v)).sum()
    return kl_divergence(q, p).sum()


def has_other_effects(work: Callable[[], object]) -> bool:
    """Whether `work` has Pyro sites of its own, or runs inside a handler such as `poutine.scale`."""
    with HANDLERS:
        if am_i_wrapped():
            return True
        nodes = poutine.trace(work).get_trace().nodes.values()
    return any(site["type"] in ("sample", "param") for site in nodes)


def _expected_log_density(site: Message) -> Tensor:
    """Of an autoguide's latent. Under an ill-conditioned covariance, a draw's density can be far off."""
    try:
        return -cast(Distribution, site["fn"]).entropy().sum()
    except NotImplementedError:
        return _log_density(site)


def _log_density(site: Message) -> Tensor:
    return cast(Distribution, site["fn"]).log_prob(cast(Tensor, site["value"])).sum() * site["scale"]


class SingleOptim(PyroOptim):
    """Lets SVI call one update for all parameters, where `PyroOptim` builds an optimiser for each."""

    def __init__(self, update: Callable[[], None]) -> None:
        self.update = update

    def __call__(self, params: object, *args: object, **kwargs: object) -> None:
        self.update()
