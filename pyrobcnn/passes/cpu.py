"""Faster pooling on a CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.passes.bits import one_of_sixteen
from pyrobcnn.passes.modes import Function, Interceptor

_TWO = (2, (2, 2), [2, 2])
_DROPPED_OR_KEPT = torch.tensor([0, 2], device="cpu", dtype=torch.uint8).view(2, 1, 1, 1, 1)


@dataclass(frozen=True)
class Pooled:
    """Stands for images that only `halves` will read, and holds its result."""

    values: Tensor


class PoolingWithoutIndices(Interceptor):
    """Torch's max-pooling always records where each maximum was, which only a backward pass needs.

    For the usual 2 × 2 window, two element-wise maxima give the same values in a third of the time.
    """

    functions = frozenset([F.max_pool2d])

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if isinstance(args[0], Pooled):
            return args[0].values
        with torch._C.DisableTorchFunction():  # other modes would only slow these calls
            if halves(function, args, kwargs):
                h = cast(Tensor, args[0])
                h = torch.maximum(h[..., ::2, :], h[..., 1::2, :])
                return torch.maximum(h[..., ::2], h[..., 1::2])
        return function(*args, **kwargs)


def halves(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether this call takes the maxima of 2 × 2 windows that tile the images."""
    return (
        function is F.max_pool2d
        and args[1] in _TWO
        and (kwargs["stride"] or 2) in _TWO
        and (kwargs["padding"], kwargs["dilation"]) == (0, 1)
        and not any(size % 2 for size in cast(Tensor, args[0]).shape[-2:])
    )


def masked_and_pooled(h: Tensor) -> Pooled:
    """A mask at rate ½, and then `halves`, on images [N, C, H, W] that all draws share.

    A window has sixteen masks, which are equally likely. So a draw only has to choose among their maxima.
    """
    with torch._C.DisableTorchFunction():
        offers = h.permute(0, 2, 3, 1) * _DROPPED_OR_KEPT
        pairs = torch.maximum(offers[:, None, :, ::2], offers[None, :, :, 1::2]).flatten(0, 1)
        maxima = torch.maximum(pairs[:, None, ..., ::2, :], pairs[None, ..., 1::2, :]).flatten(0, 1)
        return Pooled(one_of_sixteen(maxima).permute(0, 3, 1, 2))
