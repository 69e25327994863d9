"""Faster pooling on a CPU."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.passes.modes import Function, Interceptor

_TWO = (2, (2, 2), [2, 2])


class PoolingWithoutIndices(Interceptor):
    """Torch's max-pooling always records where each maximum was, which only a backward pass needs.

    For the usual 2 × 2 window, two element-wise maxima give the same values in a third of the time.
    """

    functions = frozenset([F.max_pool2d])

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        h = cast(Tensor, args[0])
        if not _halves(*args[1:], **kwargs) or any(size % 2 for size in h.shape[-2:]):
            return function(*args, **kwargs)
        h = torch.maximum(h[..., ::2, :], h[..., 1::2, :])
        return torch.maximum(h[..., ::2], h[..., 1::2])


def _halves(kernel_size: object, *, stride: object, padding: object, dilation: object, **_: object) -> bool:
    return kernel_size in _TWO and (stride or 2) in _TWO and padding == 0 and dilation == 1
