"""One call of a user's network: its arguments, its mode, and the output that counts."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch.utils.checkpoint
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.passes.draws import Weights
from pyrobcnn.rows import Inputs


class WithCompanions(NamedTuple):
    """What a deeply supervised network returns in training. The likelihood scores every head."""

    scores: Tensor
    companions: tuple[Tensor, ...]


def call(net: nn.Module, weights: Weights, x: Inputs) -> object:
    """Run `net` on `weights`. A tuple is passed in order, and a dict as keywords."""
    with _without_recomputing(), _recurrence_without_cudnn(net, x), _lent(net, weights):
        return net(**x) if isinstance(x, dict) else net(*x) if isinstance(x, tuple) else net(x)


def heads(result: object, output: str | int | None) -> tuple[Tensor, ...]:
    """The chosen part of what a network returned, then any companions."""
    if isinstance(result, WithCompanions):
        return result.scores, *result.companions
    return (_chosen(result, output),)


def as_rows(output: Tensor, num_rows: int) -> Tensor:
    """With at least one dimension after the rows. [N] and [N, D, 1, 1] become [N, 1] and [N, D]."""
    if output.shape[:1] != (num_rows,):
        raise ValueError(
            f"The network returns shape {list(output.shape)} for {num_rows} rows. "
            "The rows must come first, as in [rows, outputs]."
        )
    return output.reshape(num_rows, -1) if output.shape[2:].numel() == 1 else output


@contextmanager
def in_modes(modes: Mapping[nn.Module, bool]) -> Iterator[None]:
    """Set each module's `training` flag for a while, and not its children's."""
    changed = [module for module, training in modes.items() if module.training != training]
    for module in changed:
        vars(module)["training"] = modes[module]
    try:
        yield
    finally:
        for module in changed:
            vars(module)["training"] = not modes[module]


@contextmanager
def _lent(net: nn.Module, weights: Weights) -> Iterator[None]:
    """What `torch.func.functional_call` does, in a fifth of the time. Tied weights stay tied."""
    stand_ins: dict[int, Tensor] = {}
    originals = []
    for prefix, module in net.named_modules():
        for store in (module._parameters, module._buffers):
            for key, own in store.items():
                if (name := f"{prefix}.{key}" if prefix else key) in weights:
                    stand_ins[id(own)] = weights[name]
                if id(own) in stand_ins:
                    originals.append((cast(dict[str, Tensor | None], store), key, own))
    try:
        for store, key, own in originals:
            store[key] = stand_ins[id(own)]
        yield
    finally:
        for store, key, own in originals:
            store[key] = own


def _chosen(result: object, key: str | int | None) -> Tensor:
    if isinstance(result, Tensor) and key is None:
        return result
    parts = {name: part for name, part in _parts(result).items() if isinstance(part, Tensor)}
    if key is None and len(parts) == 1:
        return next(iter(parts.values()))
    if key in parts:
        return parts[key]
    if isinstance(result, Tensor):
        raise ValueError(f"The network returns one tensor, which has no part {key!r}. Leave out `output`.")
    if not parts:
        raise ValueError(f"The network returns a {type(result).__name__} with no tensor in it. Return one.")
    raise ValueError(
        f"The network returns a {type(result).__name__} with the tensors {', '.join(map(repr, parts))}. "
        f"Name the one for the likelihood, as in BayesianNetwork(net, output={next(iter(parts))!r})."
    )


def _parts(result: object) -> Mapping[str | int, object]:
    if isinstance(result, Mapping):
        return result
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    return getattr(result, "__dict__", {})


_PLAIN_CHECKPOINTS = {
    "CheckpointFunction": SimpleNamespace(apply=lambda function, _, *args: function(*args)),
    "_checkpoint_hook": nullcontext,
}


@contextmanager
def _without_recomputing() -> Iterator[None]:
    """Make both kinds of `torch.utils.checkpoint` plain calls, which torch has no switch for.

    They would run their layers again in the backward pass, when the sampled weights and the masks are gone.
    """
    names = vars(torch.utils.checkpoint)
    originals = {name: names[name] for name in _PLAIN_CHECKPOINTS}
    names.update(_PLAIN_CHECKPOINTS)
    try:
        yield
    finally:
        names.update(originals)


@contextmanager
def _recurrence_without_cudnn(net: nn.Module, x: Inputs) -> Iterator[None]:
    """Off the CPU, have recurrent layers run on torch's own kernels, which behave as a CPU's do.

    cuDNN's refuse a backward pass in evaluation mode, keep their dropout's random state to themselves, and
    repack the sampled weights in place.
    """
    layers = [] if rows.device(x).type == "cpu" else [m for m in net.modules() if isinstance(m, nn.RNNBase)]
    was_enabled = torch.backends.cudnn.enabled

    def switch(enabled: bool, *_: object) -> None:
        torch.backends.cudnn.enabled = enabled

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(partial(switch, False)))
            stack.enter_context(layer.register_forward_hook(partial(switch, was_enabled), always_call=True))
        yield
