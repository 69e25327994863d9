"""Bernoulli masks from as few random bits as their rate needs.

On a CPU, torch's dropout costs more than the convolutions around it, because it draws a whole
random number for each element. Here rate ½ takes one bit an element, and other rates sixteen.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_LEVELS = 2**16


def scaled_mask(shape: Sequence[int], drop_prob: float, like: Tensor) -> Tensor:
    """Independent entries that are 0 with probability `drop_prob`, scaled to have mean 1."""
    size = math.prod(shape)
    dropped = round(drop_prob * _LEVELS)
    # Sixteen bits hold a rate to 8e-6, which is too coarse only at the very ends of the range.
    if like.device.type != "cpu" or not 64 <= dropped <= _LEVELS - 64:
        kept = torch.rand(tuple(shape), device=like.device) >= drop_prob
        return kept.to(like.dtype) / (1 - drop_prob)
    if 2 * dropped == _LEVELS:
        # As a float32, bit 30 alone is 2.0. Each of a word's 31 lower bits is shifted there in turn.
        words = _random_words(32 * -(-size // 31)).view(torch.int32)
        shifted = words << torch.arange(31, dtype=torch.int32, device="cpu")[:, None]
        mask = shifted.bitwise_and_(1 << 30).view(torch.float32).to(like.dtype)
    else:
        kept = _random_words(16 * size).view(torch.int16) >= dropped - _LEVELS // 2
        mask = kept.view(torch.uint8).to(like.dtype).mul_(_LEVELS / (_LEVELS - dropped))
    return mask.view(-1).narrow(0, 0, size).view(tuple(shape))


def random_signs(shape: Sequence[int], like: Tensor) -> Tensor:
    """Independent entries of −1 and 1."""
    return scaled_mask(shape, 0.5, like) - 1


def _random_words(num_bits: int) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (-(-num_bits // 64),), device="cpu")
