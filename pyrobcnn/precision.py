"""Keeping what is learned out of half precision."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

HALF = (torch.float16, torch.bfloat16)


class FullPrecision(nn.Module):
    """A module that `.half()` and `.bfloat16()` leave in its own precision.

    In half precision a scale's steps round to nothing, and the draws' disagreement drowns in
    rounding. For speed, `fit` has `mixed_precision`.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if converted.dtype in HALF else converted

        return super()._apply(convert, recurse)
