"""Random numbers that are the same on every device, because the CPU makes them."""

from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pyrobcnn.passes.modes import Function, Interceptor
from pyrobcnn.passes.own_dropout import KERNELS

Tree = TypeVar("Tree")
_FILLS = frozenset(
    getattr(Tensor, name + "_")
    for name in ("normal", "uniform", "bernoulli", "exponential", "cauchy", "log_normal", "random")
)
_DRAWS = frozenset(
    getattr(torch, name)
    for name in (
        *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"),
        *("bernoulli", "binomial", "multinomial", "poisson", "_standard_gamma", "_sample_dirichlet"),
    )
)


class DrawingOnCpu(Interceptor):
    """Runs each of torch's random functions on the CPU, and moves its result to where it was wanted."""

    functions = _FILLS | _DRAWS | KERNELS

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if function in _FILLS:
            drawn = function(torch.empty_like(tensors[0], device="cpu"), *_on_cpu(args[1:]), **kwargs)
            return tensors[0].copy_(cast(Tensor, drawn))
        device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        placement = {"device": "cpu"} if "device" in kwargs else {}
        result = function(*_on_cpu(args), **_on_cpu(dict(kwargs)) | placement)
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)


def _on_cpu(values: Tree) -> Tree:
    return tree_map_only(Tensor, Tensor.cpu, values)
