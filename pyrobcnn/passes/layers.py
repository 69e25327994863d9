"""What can be said of a network's layers without running it."""

import inspect
from collections.abc import Iterable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, fx, nn

from pyrobcnn.passes.wrappers import plain_copy
from pyrobcnn.seeding import DROPOUT_FUNCTIONS
from pyrobcnn.torch_internals import RunningNorm

AFFINE = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
NORMS = (RunningNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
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
    """The network's operations in order, or none if it cannot run on symbolic inputs.

    `torch.fx.Tracer` would patch `nn.Module` for the whole process. This patches a copy of the network.
    """
    twin = plain_copy(net).train(training)
    tracer = _Tracer(fx.Graph())
    for name, module in twin.named_modules():
        if name and type(module).__module__.startswith("torch.nn") and not isinstance(module, nn.Sequential):
            vars(module)["forward"] = partial(tracer.note_call, name)
    try:
        needed = [p.name for p in inspect.signature(twin.forward).parameters.values() if _is_needed(p)]
        twin.forward(*(tracer.create_proxy("placeholder", name, (), {}) for name in needed))
    except Exception:  # the user's code can fail on stand-ins in any way
        return []
    return list(tracer.graph.nodes)


class _Symbol(fx.Proxy):
    def __float__(self) -> float:
        """As in `math.sqrt(x.size(-1))`, whose value cannot change the order of the layers."""
        return 1.0


class _Tracer(fx.proxy.GraphAppendingTracer):
    def note_call(self, name: str, /, *args: object, **kwargs: object) -> fx.Proxy:
        return self.create_proxy("call_module", name, args, kwargs)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Symbol(node, self)

    def create_arg(self, a: object) -> fx.node.Argument:
        return None if isinstance(a, Tensor) else super().create_arg(a)


def _is_needed(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL


def running_order(net: nn.Module) -> list[str | float]:
    """The names of conv and dense layers and the rates of dropouts, in the order that they run.

    A network that cannot be traced is taken in the order of definition.
    """
    modules = dict(net.named_modules())
    affine = affine_layers(net)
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
    affine = affine_layers(net)
    heads = set(layer_order(net)[-1:])
    feeds_one: set[fx.Node] = set()
    for node in reversed(traced(net)):
        is_layer = node.op == "call_module" and node.target in affine
        if is_layer and node not in feeds_one:
            heads.add(str(node.target))
        if is_layer or node in feeds_one:
            feeds_one.update(node.all_input_nodes)
    return heads


def is_frozen_norm(module: nn.Module) -> bool:
    """Whether it is a norm layer with running statistics, none of whose parameters is trained."""
    if not isinstance(module, RunningNorm) or not module.affine:
        return False
    return not any(p.requires_grad for p in module.parameters())
