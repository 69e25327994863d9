"""Faster dense layers on a CPU."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from pyrobcnn.passes.modes import Function, Interceptor, is_recording
from pyrobcnn.passes.vectorised import beneath_vmap, is_plain

_LEAST_PRODUCTS = 2**23  # below this, preparing a kernel costs more than it saves


class DenseByOneDnn(Interceptor):
    """Torch gives float32 dense layers to MKL, which runs at half speed on AMD's processors.

    oneDNN, which it uses for convolutions, does not. This route has no gradient.
    """

    functions = frozenset([F.linear])

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        tensors = [cast(Tensor, arg) for arg in args if arg is not None]
        if kwargs or tensors[1].ndim != 2 or not all(map(is_plain, tensors[1:])):
            return function(*args, **kwargs)
        return beneath_vmap(lambda h: _dense(h, *tensors[1:]), tensors[0])


def _dense(h: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    if (
        h.numel() * weight.shape[0] >= _LEAST_PRODUCTS
        and all(map(_suits, (h, weight, *bias)))
        and h.ndim > 1
        and h.shape[-1] == weight.shape[1]
        and all(b.shape == weight.shape[:1] for b in bias)
        and _is_available()
    ):
        offset = bias[0].contiguous() if bias else None
        return torch.ops.mkldnn._linear_pointwise(h, weight.contiguous(), offset, "none", [], "")
    return F.linear(h, weight, *bias)


def _is_available() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or is_recording())
    )


def _suits(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
        and tensor.is_cpu
        and not tensor.is_nested
        and is_plain(tensor)
        and unpack_dual(tensor).tangent is None
    )
