"""A model and its guide as plain values and tensors, and back. Only listed classes are ever built."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

from torch import Tensor, nn

from pyrobcnn import guides, models
from pyrobcnn.guides.auto import AnyGuide, PyroGuide, adapted
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.bernoulli import AdoptedDropoutGuide
from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.guides.sampled import SampledGuide
from pyrobcnn.guides.series import SeriesGuide
from pyrobcnn.likelihoods.censored import CensoredMixtureLikelihood
from pyrobcnn.models.base import Model
from pyrobcnn.models.gp.inducing import CompactSVGP
from pyrobcnn.models.gp.kernels import Kernel, structure
from pyrobcnn.models.ledger import copied
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.table import TableModel, TableNet
from pyrobcnn.passes.budget import Budget
from pyrobcnn.seeding import Stream
from pyrobcnn.storage.tree import Description, Learned, Packed

_BUILT_IN: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(getattr(models, name) for name in models.__all__),
        *(getattr(guides, name) for name in guides.__all__),
        *(AdoptedDropoutGuide, PyroGuide, SampledGuide, MembersGuide),
        *(TableModel, TableNet, CensoredMixtureLikelihood, SeriesGP, SeriesGuide, CompactSVGP),
    )
}


class Code(NamedTuple):
    """What the caller supplies, since a file holds none."""

    nets: Iterator[nn.Module | None]
    classes: tuple[type, ...]
    guide: Callable[[Model], AnyGuide] | None
    kernel: Kernel | None
    any_net: bool  # whether a given network stands in for a built-in one too


class MissingCodeError(ValueError):
    """The file names something that the caller has to supply."""


def describe(module: nn.Module) -> Description:
    """A module's class and its constructor's arguments, from which it can be built again."""
    cls = type(module)
    name = cls.__name__ if _BUILT_IN.get(cls.__name__) is cls else f"custom:{cls.__name__}"
    is_ours = isinstance(module, (*_BUILT_IN.values(), Guide))
    settings: dict[str, object] = module.settings() if is_ours else {}  # type: ignore[operator]
    if isinstance(module, Kernel):
        settings = {"structure": structure(module)}
    return {
        "class": name,
        "settings": {key: value for key, value in settings.items() if not isinstance(value, nn.Module)},
        "parts": {key: describe(value) for key, value in settings.items() if isinstance(value, nn.Module)},
    }


def state(guide: Guide) -> Learned:
    """A copy of everything learned."""
    with guide.model.lock:
        return {
            "model": {key: copied(value) for key, value in guide.model.own_state().items()},
            "guide": {key: copied(value) for key, value in guide.state_dict().items()},
        }


def restore(guide: Guide, saved: Learned) -> None:
    """Load what `state` returned."""
    different = sorted(guide.model.own_state().keys() ^ saved["model"].keys())
    if different:
        raise ValueError(f"it differs in {', '.join(different[:5])}")
    guide.model.load_learned_state(saved["model"])
    guide.load_state_dict(saved["guide"])


def pack(guide: Guide) -> Packed:
    """What a file holds of a guide and its model."""
    return {
        "description": {"model": describe(guide.model), "guide": describe(guide)},
        "precision": guide.model.anchor,
        "frozen": [name for name, p in guide.model.named_parameters() if not p.requires_grad],
        "counts_rows": guide.model.counts_rows,
        **state(guide),
    }


def unpack(saved: Packed, code: Code) -> Guide:
    """Build the guide and the model that `pack` described, and restore what they had learned."""
    values = [*saved["model"].values(), *saved["guide"].values()]
    held = sum(value.numel() for value in values if isinstance(value, Tensor))
    budget = Budget(20 * held + 1_000_000, "it describes a larger model than it holds")
    with Stream(0), budget:  # building a network draws its first weights
        model = cast(Model, _build(saved["description"]["model"], code)).to(saved["precision"].dtype)
        guide = _guide(saved["description"]["guide"], code, model)
        guide.build()
    model.counts_rows = saved["counts_rows"]
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in saved["frozen"])
    restore(guide, saved)
    guide.own_model()
    return guide


def _guide(description: Description, code: Code, model: Model) -> Guide:
    if description["class"] != PyroGuide.__name__:
        return cast(Guide, _build(description, code, model))
    name = str(description["settings"]["name"])
    options = description["settings"]["options"]
    make = PyroGuide.maker(name, cast(Mapping[str, object], options)) or code.guide
    if make is None:
        name = name.removeprefix("custom:")
        raise MissingCodeError(
            f"The file holds the values of an {name}, but not the code that built it. "
            f"Pass load(path, guide=lambda model: {name}(model, ...))."
        )
    return adapted(model, make(model))


def _build(description: Description, code: Code, *args: object) -> nn.Module:
    known = _BUILT_IN | {f"custom:{cls.__name__}": cls for cls in code.classes}
    makers: dict[str, Callable[[Description, Code], nn.Module]] = {"net": _network, "kernel": _kernel}
    parts = {key: makers.get(key, _build)(part, code) for key, part in description["parts"].items()}
    if description["class"] not in known:
        name = description["class"].removeprefix("custom:")
        raise MissingCodeError(
            f"The file needs a class {name}. If it is yours, pass load(path, classes=[{name}]); "
            "if not, upgrade pyrobcnn."
        )
    return known[description["class"]](*args, **description["settings"], **parts)


def _network(description: Description, code: Code) -> nn.Module:
    is_custom = description["class"].startswith("custom:")
    net = next(code.nets, None) if is_custom or code.any_net else None
    if net is not None:
        return net
    if is_custom:
        name = description["class"].removeprefix("custom:")
        raise MissingCodeError(
            f"The file holds the weights of your own network, a {name}, but not its code. "
            "Pass an instance: load(path, net=MyNet())."
        )
    return _build(description, code)


def _kernel(description: Description, code: Code) -> nn.Module:
    saved = description["settings"]["structure"]
    if code.kernel is None or structure(code.kernel) != saved:
        given = "" if code.kernel is None else f", and not of {structure(code.kernel)}"
        raise MissingCodeError(
            f"The file holds the values of your own kernel, made of {saved}{given}. "
            "Pass one that is built alike: load(path, kernel=...)."
        )
    return code.kernel
