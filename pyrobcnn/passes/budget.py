"""Refusing to build a network that is too large, before its memory is taken."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from pyrobcnn.passes.modes import Function, Interceptor

_SQUARES = (torch.eye, torch.diag_embed)
_LEAST = 100  # what any tensor counts as, so that a million small layers are refused too


class Budget(Interceptor):
    """Within it, new tensors may hold `most` values between them. The next one raises `message`."""

    functions = frozenset(
        [
            *(torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, *_SQUARES),
            *(Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.clone),
        ]
    )

    def __init__(self, most: int, message: str) -> None:
        super().__init__()
        self.left = most
        self.message = message

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        self.left -= max(_size(function, args), _LEAST)
        if self.left < 0:
            raise ValueError(self.message)
        return function(*args, **kwargs)


def _size(function: Function, args: Sequence[object]) -> int:
    first = args[0] if args else None
    if function is torch.eye:
        return cast(int, first) ** 2
    if isinstance(first, Tensor) and function in (torch.diag_embed, Tensor.clone):
        return first.numel() * (first.shape[-1] if function is torch.diag_embed else 1)
    sizes = [arg for arg in args if not isinstance(arg, Tensor)]
    return math.prod(sizes[0] if sizes and isinstance(sizes[0], Sequence) else cast(list[int], sizes))
