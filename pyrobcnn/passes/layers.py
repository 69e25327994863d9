"""What can be said of a network's layers without running it."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import fx, nn

from pyrobcnn.passes.wrappers import plain_copy
from pyrobcnn.seeding import TURN

AFFINE = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
RUNNING_NORMS = (nn.modules.batchnorm._NormBase,)
NORMS = (*RUNNING_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
DROPOUT_FUNCTIONS = frozenset([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d])
CONVOLUTIONS = frozenset([F.conv1d, F.conv2d, F.conv3d])


def affine_layers(net: nn.Module) -> dict[str, nn.Module]:
    """The conv and dense layers, by name. Attention reads its projection's weight without calling it."""
    uncalled = {id(m.out_proj) for m in net.modules() if isinstance(m, nn.MultiheadAttention)}
    return {name: m for name, m in net.named_modules() if isinstance(m, AFFINE) and id(m) not in uncalled}


def select(chosen: str | Iterable[str], names: Iterable[str], kind: str) -> list[str]:
    """Those of `names` that are one of `chosen` or lie inside one."""
    names = list(names)
    found = set()
    for parent in [chosen] if isinstance(chosen, str) else chosen:
        inside = {name for name in names if name == parent or name.startswith(f"{parent}.")}
        if not inside:
            listed = ", ".join(names[:30]) + (", …" if len(names) > 30 else "")
            raise ValueError(f"The network has no {kind} named {parent!r}. Choose from: {listed}.")
        found |= inside
    return [name for name in names if name in found]


def traced(net: nn.Module, *, training: bool = False) -> list[fx.Node]:
    """The network's operations in order, or none if `torch.fx` cannot trace it."""
    try:
        with TURN:  # tracing patches nn.Module for the whole process
            return list(fx.Tracer().trace(plain_copy(net).train(training)).nodes)
    except Exception:  # tracing runs the user's code on stand-ins, which can fail in any way
        return []


def running_order(net: nn.Module) -> list[str | float]:
    """The names of conv and dense layers and the rates of dropouts, in the order that they run.

    A network that `torch.fx` cannot trace is taken in the order of definition.
    """
    modules, affine = dict(net.named_modules()), affine_layers(net)
    calls: list[str | float] = []
    for node in traced(net):
        if node.op == "call_module":
            calls += [name for name, _ in modules[node.target].named_modules(prefix=node.target)]
        elif node.op == "call_function" and node.target in DROPOUT_FUNCTIONS:
            rate = node.kwargs["p"]
            calls += [float(rate)] if isinstance(rate, int | float) else []
    if not any(call in affine for call in calls):
        calls = [call for call in calls if isinstance(call, float)] + list(modules)
    order: list[str | float] = []
    for call in calls:
        if isinstance(call, float) or call in affine:
            order.append(call)
        elif isinstance(module := modules[call], DROPOUTS):
            order.append(float(module.p))
    return order


def layer_order(net: nn.Module) -> list[str]:
    """The conv and dense layers alone, each once, ordered by their last call."""
    names = [call for call in running_order(net) if isinstance(call, str)]
    return list(reversed(dict.fromkeys(reversed(names))))


def last_layers(net: nn.Module) -> set[str]:
    """The conv and dense layers that feed no other, which is one for each head."""
    affine, heads = affine_layers(net), set(layer_order(net)[-1:])
    feeds_one: set[fx.Node] = set()
    for node in reversed(traced(net)):
        is_layer = node.op == "call_module" and node.target in affine
        if is_layer and node not in feeds_one:
            heads.add(str(node.target))
        if is_layer or node in feeds_one:
            feeds_one.update(node.all_input_nodes)
    return heads


def is_frozen_norm(module: nn.Module) -> bool:
    if not isinstance(module, RUNNING_NORMS) or not module.affine:
        return False
    return not any(p.requires_grad for p in module.parameters())
