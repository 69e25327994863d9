"""Faster pooling on a CPU."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.passes.modes import Function, Interceptor
from pyrobcnn.torch_internals import DisableTorchFunction, beneath_vmap

_TWO = (2, (2, 2), [2, 2])


class PoolingWithoutIndices(Interceptor):
    """Torch's max-pooling always records where each maximum was, which only a backward pass needs.

    For the usual 2 × 2 window, two element-wise maxima give the same values in a third of the time.
    """

    functions = frozenset([F.max_pool2d])

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        with DisableTorchFunction():  # other modes would only slow these calls
            if _halves(args, kwargs):
                return beneath_vmap(_halved, cast(Tensor, args[0]))
        return function(*args, **kwargs)


def _halves(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a call of `max_pool2d` takes the maxima of 2 × 2 windows that tile the images."""
    return (
        args[1] in _TWO
        and (kwargs["stride"] or 2) in _TWO
        and (kwargs["padding"], kwargs["dilation"]) == (0, 1)
        and not any(size % 2 for size in cast(Tensor, args[0]).shape[-2:])
    )


def _halved(images: Tensor) -> Tensor:
    of_row_pairs = torch.maximum(images[..., ::2, :], images[..., 1::2, :])
    return torch.maximum(of_row_pairs[..., ::2], of_row_pairs[..., 1::2])
