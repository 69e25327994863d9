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

from pyrobcnn.passes.vectorised import beneath_vmap

_LEVELS = 2**16
_POWERS = 1 << torch.arange(31, dtype=torch.int32, device="cpu")[:, None]


def scaled_mask(shape: Sequence[int], drop_prob: float, like: Tensor) -> Tensor:
    """Independent entries that are 0 with probability `drop_prob`, scaled to have mean 1."""
    size = math.prod(shape)
    dropped = round(drop_prob * _LEVELS)
    # Sixteen bits hold a rate to 8e-6, which is too coarse only at the very ends of the range.
    if like.device.type != "cpu" or not 64 <= dropped <= _LEVELS - 64:
        dropped_here = torch.rand(tuple(shape), device=like.device) < drop_prob
        return torch.where(
            dropped_here, 0, torch.full((), 1 / (1 - drop_prob), dtype=like.dtype, device=like.device)
        )
    num_bits = 32 * -(-size // 31) if 2 * dropped == _LEVELS else 16 * size
    # Before torch 2.13, `vmap` has no `.view(dtype)`.
    return beneath_vmap(partial(_unpacked, dropped=dropped, shape=shape, dtype=like.dtype), _words(num_bits))


def random_signs(shape: Sequence[int], like: Tensor) -> Tensor:
    """Independent entries of −1 and 1."""
    return scaled_mask(shape, 0.5, like) - 1


def one_of_sixteen(options: Tensor) -> Tensor:
    """From [16, ...] on a CPU, an independent choice for each entry."""
    table = options.reshape(16, -1)

    def chosen(words: Tensor) -> Tensor:
        # Made before the larger indices, so that the heap stays too small for glibc to trim.
        result = table.new_empty(words.shape[:-1].numel(), table.shape[1])
        halves = torch.cat([words, words >> 4], -1).view(torch.uint8).bitwise_and_(15)  # of each byte
        picks = halves[..., : table.shape[1]].long().view(result.shape)
        return torch.gather(table, 0, picks, out=result).view(*words.shape[:-1], *options.shape[1:])

    return beneath_vmap(chosen, _words(4 * table.shape[1]))


def _words(num_bits: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (-(-num_bits // 64),), device="cpu")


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
