"""Bernoulli masks from as few random bits as their rate needs.

On a CPU, torch's dropout costs more than the convolutions around it, because it draws a whole
random number for each element. Here rate ½ takes one bit an element, and other rates sixteen. A GPU
draws fast, and is better off with fewer operations.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from pyrobcnn.torch_internals import DisableTorchFunction, beneath_vmap

_LEVELS = 2**16
_POWERS = 1 << torch.arange(31, dtype=torch.int32, device="cpu")[:, None]


def scaled_mask(shape: Sequence[int], drop_prob: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Independent entries that are 0 with probability `drop_prob`, scaled to have mean 1."""
    size = math.prod(shape)
    dropped = round(drop_prob * _LEVELS)
    # Sixteen bits hold a rate to 8e-6, which is too coarse only at the very ends of the range.
    if device.type != "cpu" or not 64 <= dropped <= _LEVELS - 64:
        is_dropped = torch.rand(tuple(shape), device=device) < drop_prob
        return torch.where(is_dropped, 0, torch.full((), 1 / (1 - drop_prob), dtype=dtype, device=device))
    num_bits = 32 * math.ceil(size / 31) if 2 * dropped == _LEVELS else 16 * size
    words = torch.randint(-(2**63), 2**63 - 1, (math.ceil(num_bits / 64),), device=device)
    with DisableTorchFunction():  # no mode has work to do here, and each would slow every call
        # Before torch 2.13, `vmap` has no `.view(dtype)`.
        return beneath_vmap(partial(_unpacked, dropped=dropped, shape=shape, dtype=dtype), words)


def random_signs(shape: Sequence[int], like: Tensor) -> Tensor:
    """Independent entries of −1 and 1."""
    return scaled_mask(shape, 0.5, like.dtype, like.device) - 1


def _unpacked(words: Tensor, dropped: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """From random words [..., W] to masks [..., *shape]."""
    if 2 * dropped == _LEVELS:
        # As a float32, bit 30 alone is 2.0. Each of a word's 31 lower bits is moved there in turn,
        # by multiplying, since torch shifts one value at a time.
        moved = words.view(torch.int32).unsqueeze(-2) * _POWERS
        mask = moved.bitwise_and_(1 << 30).view(torch.float32).flatten(-2).to(dtype)
    else:
        kept = words.view(torch.int16) >= dropped - _LEVELS // 2
        mask = kept.view(torch.uint8).to(dtype).mul_(_LEVELS / (_LEVELS - dropped))
    return mask.narrow(-1, 0, math.prod(shape)).view((*words.shape[:-1], *shape))
