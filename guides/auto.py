"""Pyro's autoguides, made to keep the life cycle of ours."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import cast

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer import autoguide
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from pyro.poutine import Trace
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.bound import averaged, check_is_density, log_likelihoods
from pyrobcnn.guides.prior_checks import refuse_learned
from pyrobcnn.guides.sampled import SiteGuide
from pyrobcnn.latent import Group
from pyrobcnn.models.base import Model
from pyrobcnn.models.networks.stated import elementwise
from pyrobcnn.passes.wrappers import forget_pass
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream
from pyrobcnn.sites import HANDLERS, expose
from pyrobcnn.torch_internals import with_children

AnyGuide = Guide | AutoGuide | AutoMessenger

# Those that a file can describe, with the attributes that decide their shapes.
_ARGUMENTS: dict[type, tuple[str, ...]] = {
    autoguide.AutoDelta: (),
    autoguide.AutoNormal: (),
    autoguide.AutoDiagonalNormal: (),
    autoguide.AutoMultivariateNormal: (),
    autoguide.AutoLowRankMultivariateNormal: ("rank",),
    autoguide.AutoNormalMessenger: (),
}
_MEAN_DRAWS = 200


class PyroGuide(SiteGuide):
    """Runs an autoguide with a parameter store of its own, so that two of a kind cannot share values."""

    def __init__(self, model: Model, auto: AutoGuide | AutoMessenger) -> None:
        super().__init__(model)
        if isinstance(auto, autoguide.AutoLaplaceApproximation):
            raise ValueError(
                "AutoLaplaceApproximation is a point estimate until it is converted. Train it with "
                "pyro.infer.SVI, then pass guide.laplace_approximation(x, y) to Posterior."
            )
        if any(isinstance(part, autoguide.AutoDelta) for part in auto.modules()):
            refuse_learned(model, "AutoDelta")
        self.auto = auto
        self.started = bool(auto.state_dict())
        self._claim = vars(auto).setdefault("_pyrobcnn_claim", self._claim)

    @staticmethod
    def maker(name: str, options: Mapping[str, object]) -> Callable[[Model], AnyGuide] | None:
        """What rebuilds the autoguide that `settings` described, if that needs no code of the user's."""
        for kind in _ARGUMENTS:
            if kind.__name__ == name:
                return partial(kind, **options)
        return None

    def build(self) -> None:
        if not self.auto.state_dict():
            with _apart(), torch.no_grad():
                self.auto(None)

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> Iterator[int]:
        self.model.start(x, y, weights)
        self.started = True
        yield 1

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        self.take_model(trains=y is not None and torch.is_grad_enabled())
        expose("guide", self.named_parameters())
        with HANDLERS, poutine.block(hide_types=["param"]), pyro.get_param_store().scope():
            self.auto(None)

    def values(self, group: Group) -> dict[str, Tensor]:
        count = len(group.indices)
        with _apart(), torch.no_grad(), pyro.plate("draws", count, dim=-1):
            drawn = self.auto(None)
        return {
            site: value.reshape(-1, *shape).expand(count, *shape)
            for site, (value, shape) in self._with_shapes(drawn).items()
        }

    def means(self) -> dict[str, Tensor]:
        """The median, which for a Gaussian is the mean, or else the mean of some draws."""
        try:
            with _apart(), torch.no_grad():
                medians = self._with_shapes(self.auto.median(None))
            return {site: value.reshape(shape) for site, (value, shape) in medians.items()}
        except (NotImplementedError, AttributeError):
            with Stream(0):
                drawn = self.values(Group(range(_MEAN_DRAWS), _MEAN_DRAWS, joint=True))
            return {site: values.mean(0) for site, values in drawn.items()}

    def log_evidence(self, x: Inputs, y: Tensor) -> Tensor:
        """The ELBO, as the mean of log p(y, w) − log q(w). That has no variance where q is exact."""
        check_is_density(self.model.likelihood)
        footprint = self.footprint(x, joint=True)

        def estimates(num_draws: int) -> Tensor:
            size = footprint.draws_at_once(num_draws, self.anchor, joint=True)
            groups = rows.slices(num_draws, size)
            most_rows = footprint.rows_at_once(size, self.anchor)
            return torch.cat([self._log_ratios(x, y, some.stop - some.start, most_rows) for some in groups])

        return averaged(estimates, len(y))

    def unwrapped(self) -> nn.Module:
        return self.auto

    def settings(self) -> dict[str, object]:
        kind = type(self.auto)
        if kind not in _ARGUMENTS:
            return {"name": f"custom:{kind.__name__}", "options": {}}
        options = {name: getattr(self.auto, name) for name in _ARGUMENTS[kind]}
        return {"name": kind.__name__, "options": options}

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> object:
        """Pyro's Laplace approximation has buffers where a new guide of its class has parameters."""
        saved_as_buffers = [name for name in self.auto._pyro_params if f"auto.{name}" in state_dict]
        for name in saved_as_buffers:
            with _apart():
                delattr(self.auto, name)
            self.auto.register_buffer(name, state_dict[f"auto.{name}"].clone())
        return super().load_state_dict(state_dict, strict, assign)

    def __getstate__(self) -> dict[str, object]:
        """Copying an autoguide makes the original forget its model. So a twin is copied in its place."""
        forget_pass(self.auto)
        twin = _twin(self.auto)
        return with_children(self, {"auto": twin}) | {"_arguments": ((self.model, twin), {})}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        for part in self.auto.modules():
            if isinstance(part, AutoGuide):
                part._model = (self.model,)

    def _log_ratios(self, x: Inputs, y: Tensor, count: int, most_rows: int) -> Tensor:
        """log p(y, w) − log q(w) for that many draws of w."""
        with _apart(), pyro.plate("draws", count, dim=-1):
            guide_trace = poutine.trace(self.auto).get_trace(None)
            model_trace = poutine.trace(poutine.replay(self.model, guide_trace)).get_trace(None)
        if _num_random(guide_trace) < _num_random(model_trace):
            raise ValueError(
                f"This {type(self.auto).__name__} gives some sites a single value, so its KL to the prior is "
                "infinite, and its loss is no bound on the evidence. Use AutoNormal, or compare scores on "
                "held-out rows."
            )
        values = {
            site: cast(Tensor, model_trace.nodes[site]["value"]).reshape(count, *shape)
            for site, shape in self.model.latents().items()
        }
        total = _log_density(model_trace) - _log_density(guide_trace)
        for some in rows.slices(len(y), most_rows):
            f = self.model.outputs(rows.take(x, some), values)
            total = total + log_likelihoods(self.model.likelihood, f, y[some])
        return total

    def _with_shapes(self, drawn: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, torch.Size]]:
        shapes = self.model.latents()
        for site in shapes:
            if site not in drawn:
                raise ValueError(
                    f"The guide does not cover the site {site!r}. Give it a part for every site."
                )
        return {site: (drawn[site], shape) for site, shape in shapes.items()}


def adapted(model: Model, guide: object) -> Guide:
    """Return a guide of ours as it is, or wrap an autoguide in a `PyroGuide`."""
    if not isinstance(guide, AnyGuide):
        raise TypeError(
            "Expected a guide from pyrobcnn.guides or pyro.infer.autoguide, such as BernoulliGuide(model), "
            f"but got {getattr(guide, '__name__', type(guide).__name__)}."
        )
    own = poutine.messenger.unwrap(guide.model)
    if own is not model and (isinstance(guide, Guide) or isinstance(own, nn.Module)):
        raise ValueError(f"This guide was built for another model. Pass {type(guide).__name__}(model).")
    return guide if isinstance(guide, Guide) else PyroGuide(model, guide)


@contextmanager
def _apart() -> Iterator[None]:
    """Hide a block from the caller's handlers and parameter store."""
    with HANDLERS, poutine.block(), pyro.get_param_store().scope():
        yield


def _sampled(trace: Trace) -> Iterator[tuple[Distribution, Tensor]]:
    for _, site in trace.iter_stochastic_nodes():
        if not poutine.util.site_is_subsample(site):
            yield cast(Distribution, site["fn"]), cast(Tensor, site["value"])


def _num_random(trace: Trace) -> int:
    """How many numbers a trace draws from densities."""
    return sum(value.numel() for d, value in _sampled(trace) if not isinstance(elementwise(d), Delta))


def _log_density(trace: Trace) -> Tensor:
    """Of each of the draws in a trace, [T]. A point mass holds the Jacobian of a transform."""
    return torch.stack([d.log_prob(value).double().flatten() for d, value in _sampled(trace)]).sum(0)


def _twin(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    parts = dict(module.named_children())
    for name, part in parts.items():
        if isinstance(part, AutoGuide):
            parts[name] = _twin(part)
    vars(twin).update(with_children(module, parts))
    return twin
