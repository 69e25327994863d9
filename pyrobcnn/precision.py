"""Keeping what is learned out of half precision."""

import torch
from torch import Tensor

from pyrobcnn.torch_internals import Conversion, Converting

HALF = (torch.float16, torch.bfloat16)


class FullPrecision(Converting):
    """A module that `.half()` and `.bfloat16()` leave in its own precision.

    In half precision a scale's steps round to nothing, and the draws' disagreement drowns in
    rounding. For speed, `fit` has `mixed_precision`.
    """

    def conversion(self, convert: Conversion) -> Conversion:
        def keeping_precision(tensor: Tensor) -> Tensor:
            converted = convert(tensor)
            return tensor.to(converted.device) if converted.dtype in HALF else converted

        return keeping_precision
