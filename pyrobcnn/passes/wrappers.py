"""A user's network, as it was wrapped, rounded or reparameterised, made into a plain copy of our own."""

import copy

import torch
from torch import Tensor, nn

from pyrobcnn.precision import HALF
from pyrobcnn.torch_internals import BatchNorm, first_draw, uncompiled


def private_copy(net: nn.Module) -> nn.Module:
    """Unwrapped, and in float32 at least. Raises if the network cannot be made Bayesian."""
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be an instance of torch.nn.Module, but is {net!r}.")
    net = _inside(net)
    for name, module in net.named_modules():
        if fault := _fault(module):
            raise ValueError(f"The network's layer {name} {fault}" if name else f"The network {fault}")
    net = plain_copy(net)
    for parent in list(net.modules()):
        for name, child in parent.named_children():
            if (inner := _inside(child)) is not child:
                parent.register_module(name, inner)
    if not any(p.requires_grad for p in net.parameters()):  # frozen whole, as for deployment
        for parameter in filter(torch.is_floating_point, net.parameters()):
            parameter.requires_grad_(True)
    return net.float() if any(p.dtype in HALF for p in net.parameters()) else net


def plain_copy(net: nn.Module) -> nn.Module:
    """A deep copy, even of a network whose `weight_norm` or pruning has left a graph in its attributes."""
    return copy.deepcopy(net, {id(t): t.detach().clone() for t in _attributes(net) if not t.is_leaf})


def forget_pass(net: nn.Module) -> None:
    """Cut the tensors that a pass left in attributes from their graph and from `vmap`, so that they copy."""
    for module in net.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                vars(module)[name] = _outside_pass(value)
            elif type(value) in (list, tuple) and any(isinstance(item, Tensor) for item in value):
                vars(module)[name] = type(value)(
                    _outside_pass(v) if isinstance(v, Tensor) else v for v in value
                )


def _outside_pass(tensor: Tensor) -> Tensor:
    tensor = first_draw(tensor)
    return tensor if tensor.is_leaf else tensor.detach()


def _attributes(net: nn.Module) -> list[Tensor]:
    values = [value for module in net.modules() for value in vars(module).values()]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, Tensor)]


def _inside(module: nn.Module) -> nn.Module:
    """The module within DataParallel, DistributedDataParallel or `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _inside(module.module)
    original = uncompiled(module)
    return module if original is None else _inside(original)


def _fault(module: nn.Module) -> str | None:
    parameters = list(module.parameters(recurse=False))
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript, which takes neither masks nor sampled weights. Pass the Python module."
    if any(map(nn.parameter.is_lazy, parameters)):
        return "is lazy. Run the network once on a batch, so that it has weights."
    if any(p.is_complex() for p in parameters):
        return "has complex weights. Store them as real pairs, and use torch.view_as_complex in forward."
    if isinstance(module, BatchNorm) and not module.track_running_stats:
        return (
            "normalises by its batch even in prediction, so a row's answer would depend on its neighbours. "
            "Build it with track_running_stats=True, or use GroupNorm or LayerNorm."
        )
    return None
