"""What can be said of a network's layers without running it."""

import copy
from collections.abc import Iterable

import torch.nn.functional as F
from torch import fx, nn

AFFINE = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
RUNNING_NORMS = (nn.modules.batchnorm._NormBase,)
NORMS = (*RUNNING_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
# Each dropout function, with whether it drops whole channels.
DROPOUT_FUNCTIONS = {F.dropout: False, F.dropout1d: True, F.dropout2d: True, F.dropout3d: True}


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


def running_order(net: nn.Module) -> list[str | float]:
    """The names of conv and dense layers and the rates of dropouts, in the order that they run.

    A network that `torch.fx` cannot trace is taken in the order of definition.
    """
    modules, affine = dict(net.named_modules()), affine_layers(net)
    try:
        nodes = fx.Tracer().trace(copy.deepcopy(net).eval()).nodes
    except Exception:  # tracing runs the user's code on stand-ins, which can fail in any way
        nodes = None
    calls: list[str | float] = []
    for node in nodes or ():
        if node.op == "call_module":
            calls += [name for name, _ in modules[node.target].named_modules(prefix=node.target)]
        elif node.op == "call_function" and node.target in DROPOUT_FUNCTIONS:
            calls.append(float(node.kwargs["p"]))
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
