"""The dense layers of M networks, under D masks each that all N rows share.

A mask on a layer's output passes through any activation that keeps 0 at 0, so it can fall on the next layer's
weights instead. The first layer and its activation then run once for each network. So does the second layer's
product, from which each draw takes away the few units that it drops.

Each layer takes and gives [..., N, units], but with the rows last in memory, so that a unit's are together.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


class Dense(NamedTuple):
    """One layer of every network.

    Attributes:
        weight: [M, outputs, inputs].
        bias: [M, outputs].
        drop_prob: Of its outputs.
        is_dropped: Which of them each draw drops, as zeros and ones on the CPU, [M, D, outputs].
    """

    weight: Tensor
    bias: Tensor
    drop_prob: float
    is_dropped: Tensor

    def of(self, networks: slice) -> "Dense":
        """The layer of only some of the networks."""
        return Dense(self.weight[networks], self.bias[networks], self.drop_prob, self.is_dropped[networks])


def masked_layers(layers: Sequence[Dense], *, balanced: bool) -> list[Layer]:
    """The layers as functions. The first gives [M, N, outputs], and the others [M · D, N, outputs].

    Args:
        layers: In the order in which they run. The last has no mask.
        balanced: Shift and stretch each network's masks, so that their mean is exact and their variance is
            right on average. The mean of f then has no Monte Carlo error of the first order.
    """
    functions: list[Layer] = []
    for depth, layer in enumerate(layers):
        weight = layer.weight / (1 - layer.drop_prob)
        bias = layer.bias[..., None] / (1 - layer.drop_prob)
        if depth == 0:
            functions.append(partial(_affine, weight, bias))
            continue
        common, lost = _mask_parts(layers[depth - 1], balanced)
        if depth == 1:
            functions.append(_LessDropped(weight, bias, common, lost))
        else:
            masked = weight[:, None] * (common - lost).to(weight)[:, :, None]
            functions.append(partial(_affine, masked.flatten(0, 1), bias.repeat_interleave(lost.shape[1], 0)))
    return functions


def _affine(weight: Tensor, bias: Tensor, h: Tensor) -> Tensor:
    return torch.baddbmm(bias, weight, h.mT).mT


def _mask_parts(layer: Dense, balanced: bool) -> tuple[Tensor, Tensor]:
    """A mask is what a network's draws have in common, [M, 1, H], less what each has lost, [M, D, H]."""
    num_draws = layer.is_dropped.shape[1]
    if not balanced or num_draws == 1:
        return torch.ones_like(layer.is_dropped[:, :1]), layer.is_dropped
    lost = layer.is_dropped * math.sqrt(num_draws / (num_draws - 1))
    return 1 - layer.drop_prob + lost.mean(1, keepdim=True), lost


class _LessDropped:
    """A layer whose input is the same in all D draws, but for the masks."""

    def __init__(self, weight: Tensor, bias: Tensor, common: Tensor, lost: Tensor) -> None:
        num_networks, self.num_draws, width = lost.shape
        most_lost = max(1, int(lost.count_nonzero(2).max()))
        amounts, units = lost.topk(most_lost)
        self.units = (units + width * torch.arange(num_networks)[:, None, None]).flatten().to(weight.device)
        self.columns = (self._of_units(weight.mT) * amounts.flatten(0, 1).to(weight)[..., None]).mT
        self.weight = weight * common.to(weight)
        self.bias = bias

    def __call__(self, h: Tensor) -> Tensor:
        whole = torch.baddbmm(self.bias, self.weight, h.mT)
        each = whole[:, None].expand(-1, self.num_draws, -1, -1).clone().flatten(0, 1)
        return each.baddbmm_(self.columns, self._of_units(h.mT), alpha=-1).mT

    def _of_units(self, values: Tensor) -> Tensor:
        """From [M, H, K] to those of each draw's lost units, [M · D, lost, K]."""
        chosen = values.flatten(0, 1).index_select(0, self.units)
        return chosen.view(len(values) * self.num_draws, -1, values.shape[2])
