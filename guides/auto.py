"""Pyro's autoguides, made to keep the life cycle of ours."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import pyro
import torch
from pyro import poutine
from pyro.infer import autoguide
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from torch import Tensor, nn

from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.sampled import SiteGuide
from pyrobcnn.latent import Group
from pyrobcnn.models.base import Model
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


def _twin(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    parts = dict(module.named_children())
    for name, part in parts.items():
        if isinstance(part, AutoGuide):
            parts[name] = _twin(part)
    vars(twin).update(with_children(module, parts))
    return twin
