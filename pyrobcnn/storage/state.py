"""A model and its guide as plain values and tensors, and back. Only listed classes are ever built."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pyrobcnn import guides, models
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.bernoulli import AdoptedDropoutGuide
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.models.likelihoods import Likelihood

_BUILT_IN: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(getattr(models, name) for name in models.__all__),
        *(getattr(guides, name) for name in guides.__all__),
        AdoptedDropoutGuide,
    )
}


def describe(module: nn.Module) -> dict[str, Any]:
    """A module's class and its constructor's arguments."""
    cls = type(module)
    name = cls.__name__ if _BUILT_IN.get(cls.__name__) is cls else f"custom:{cls.__name__}"
    is_ours = isinstance(module, (*_BUILT_IN.values(), Guide, Likelihood))
    settings = module.settings() if is_ours else {}  # type: ignore[operator]
    return {
        "class": name,
        "settings": {key: value for key, value in settings.items() if not isinstance(value, nn.Module)},
        "parts": {key: describe(value) for key, value in settings.items() if isinstance(value, nn.Module)},
    }


def state(guide: Guide) -> dict[str, dict[str, Any]]:
    """Everything learned. The model's own copies of the weights that the guide holds are left out."""
    held = {id(p) for p in _replaced_weights(guide)}
    model_state = guide.model.state_dict(keep_vars=True)
    return {
        "model": {key: _copy(value) for key, value in model_state.items() if id(value) not in held},
        "guide": {key: _copy(value) for key, value in guide.state_dict().items()},
    }


def restore(guide: Guide, saved: dict[str, Any]) -> None:
    """Load what `state` returned."""
    expected = state(guide)["model"].keys()
    if different := sorted(expected ^ saved["model"].keys()):
        raise ValueError(f"it differs in {', '.join(different[:5])}")
    guide.model.load_state_dict(guide.model.state_dict() | saved["model"])
    guide.load_state_dict(saved["guide"])


def pack(guide: Guide) -> dict[str, Any]:
    return {
        "description": {"model": describe(guide.model), "guide": describe(guide)},
        "precision": guide.model.anchor,
        "frozen": [name for name, p in guide.model.named_parameters() if not p.requires_grad],
        **state(guide),
    }


def unpack(saved: dict[str, Any], net: nn.Module | None, classes: Iterable[type]) -> Guide:
    known = _BUILT_IN | {f"custom:{cls.__name__}": cls for cls in classes}
    with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
        model = _build(saved["description"]["model"], known, net).to(saved["precision"].dtype)
        guide = _build(saved["description"]["guide"], known, None, model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in saved["frozen"])
    restore(guide, saved)
    if isinstance(guide, NetworkGuide):  # so that a new guide on this model starts from trained weights
        for weight, mean in zip(_replaced_weights(guide), guide.mean_weights().values(), strict=True):
            weight.detach().copy_(mean.detach())
    return guide


class UnknownClassError(ValueError):
    """The file names a class that the caller has to supply."""


def _build(description: dict[str, Any], known: dict[str, Any], net: nn.Module | None, *args: Any) -> Any:
    parts = {}
    for key, part in description["parts"].items():
        if key == "net" and net is None and part["class"].startswith("custom:"):
            raise UnknownClassError(
                f"The file holds the weights of your own network, a {part['class'].removeprefix('custom:')}, "
                "but not its code. Pass an instance: load(path, net=MyNet())."
            )
        parts[key] = net if key == "net" and net is not None else _build(part, known, None)
    if description["class"] not in known:
        name = description["class"].removeprefix("custom:")
        raise UnknownClassError(
            f"The file needs a class {name}. If it is yours, pass load(path, classes=[{name}]); "
            "if not, upgrade pyrobcnn."
        )
    return known[description["class"]](*args, **description["settings"], **parts)


def _replaced_weights(guide: Guide) -> list[Tensor]:
    names = guide.mean_weights() if isinstance(guide, NetworkGuide) else ()
    return [guide.model.net.get_parameter(name) for name in names]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
