"""Dealing a table into folds, so that a row and its copies are held out together.

N counts the table's rows, and M the distinct ones. Wherever `groups`, [N], is given, the rows that share a
number in it are held out together too. A row with −1 belongs to no group.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_NUM_FOLDS = 5
_FEW_ROWS = 50
_USUAL = 5  # distinct rows that share a target, such as 0 or 4.5, which rows can then have by chance


class Folds(NamedTuple):
    """The distinct rows that have any weight, in an order that does not depend on the table's."""

    x: Tensor  # [M, Q]
    y: Tensor  # [M, D], or [M] for classes
    weights: Tensor  # [M], with a sum of `size`
    held: Tensor  # [M, folds], the share of each row that each fold holds out
    size: int  # the number of independent rows
    groups: Tensor | None = None  # [M]

    def held_out(self, fold: int, most: int) -> Tensor:
        """The positions of that fold's rows, thinned to at most `most`."""
        rows = self.held[:, fold].nonzero()[:, 0]
        if not len(rows):
            return rows
        return rows[:: math.ceil(len(rows) / most)]


def deal(
    x: Tensor, y: Tensor, weights: Tensor | None, seed: int, *, stratify: bool, groups: Tensor | None = None
) -> Folds:
    """Merge a table's equal rows, and deal them into five folds.

    Args:
        x: The inputs, [N, Q].
        y: The targets, [N, D], or the labels, [N].
        weights: Of the rows, [N].
        seed: Shuffles the rows.
        stratify: Spread each class over the folds, and never hold out a class of one row.
        groups: Of the rows. With under five groups, there may be as few folds.
    """
    if weights is None:
        weights = x.new_ones(len(x))
    has_weight = weights > 0
    first, same = _distinct_rows(x[has_weight], y[has_weight])
    x = x[has_weight][first]
    y = y[has_weight][first]
    weights = same.bincount(weights[has_weight])

    copies = torch.where(_repeats_by_chance(x, y), weights.round().clamp_min(1).long(), 1)
    size = int(copies.sum())
    if size < 2:
        raise ValueError("Training needs at least two different rows with a weight above 0.")

    groups = None if groups is None else groups[has_weight][first]
    num_folds = min(_NUM_FOLDS, size)
    if groups is not None and groups.min() >= 0:
        num_folds = min(num_folds, len(groups.unique()))
    turns = _first_turns(y, copies, seed, stratify)
    waits = (torch.arange(num_folds) - turns[:, None]) % num_folds  # until each fold gets a first copy
    dealt = (copies[:, None] - waits + num_folds - 1) // num_folds
    held = dealt.double() / copies[:, None]
    held[turns < 0] = 0
    if groups is not None:
        held[groups >= 0] = F.one_hot(_group_turns(groups, seed) % num_folds, num_folds).double()
    return Folds(x, y, weights * size / weights.sum(), held, size, groups)


def fold_of_each_row(
    x: Tensor | None, y: Tensor, num_folds: int, seed: int, *, stratify: bool, groups: Tensor | None = None
) -> Tensor:
    """The fold, [N], of each row. Given `x`, copies share theirs. The only row of a class gets −1."""
    originals = torch.arange(len(y))
    if x is not None:
        first, same = _distinct_rows(x, y)
        is_separate = _repeats_by_chance(x[first], y[first])[same]
        kept, originals = torch.where(is_separate, originals, first[same]).unique(return_inverse=True)
        y = y[kept]
    turns = _first_turns(y, torch.ones(len(y), dtype=torch.long), seed, stratify)
    folds = torch.where(turns < 0, -1, turns % num_folds)[originals]
    if groups is not None:
        folds[groups >= 0] = _group_turns(groups, seed) % num_folds
    return folds


def hold_out(
    x: Tensor | None, y: Tensor, seed: int, *, stratify: bool, groups: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The rows to train on and those held out: a fifth from 100 rows, and a tenth or less from 2,000."""
    if len(y) < 100:
        return torch.arange(len(y)), torch.arange(0)
    num_folds = 5 if len(y) < 2000 else max(10, len(y) // 3000)
    held = fold_of_each_row(x, y, num_folds, seed, stratify=stratify, groups=groups) == 0
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]


def _first_turns(y: Tensor, copies: Tensor, seed: int, stratify: bool) -> Tensor:
    """Shuffle the rows, and line up their `copies`, [M], to be dealt round the folds in turn.

    Returns:
        The turn of each row's first copy, [M]. With `stratify`, the rows of a class are next to each other,
        and a class that has only one copy gets −1.
    """
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    if stratify:
        order = order[y[order].argsort(stable=True)]
    turns = torch.empty_like(copies)
    turns[order] = copies[order].cumsum(0) - copies[order]
    if stratify:
        class_sizes = y.bincount(copies.double())
        turns[class_sizes[y] == 1] = -1
    return turns


def _group_turns(groups: Tensor, seed: int) -> Tensor:
    """For each row that has a group, that group's turn. The largest go first, which evens out the folds."""
    _, owners, sizes = groups[groups >= 0].unique(return_inverse=True, return_counts=True)
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(seed))
    order = order[sizes[order].argsort(descending=True, stable=True)]
    return order.argsort()[owners]


def _distinct_rows(*columns: Tensor) -> tuple[Tensor, Tensor]:
    """The position, [M], of the first of each distinct row in sorted order, and which each row is, [N]."""
    parts = [part.reshape(len(part), -1).double() for part in columns]
    table = torch.cat(parts, 1).numpy() + 0.0  # which turns −0 into 0
    _, first, groups = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(groups).flatten()


def _repeats_by_chance(x: Tensor, y: Tensor) -> Tensor:
    """For each of these distinct rows, whether equal ones would be separate observations, [M].

    They would in a coarse table. They also would where the same inputs, such as a stock phrase, occur with
    other targets too. Holding those out together would leave a model only the other targets to learn from.
    """
    _, same_x = _distinct_rows(x)
    _, same_y = _distinct_rows(y)
    is_whole = bool((y == y.double().round()).all())
    if _is_coarse(x, int(same_x.max()) + 1, is_whole):
        return torch.ones(len(x), dtype=torch.bool)
    is_usual_target = (same_y.bincount()[same_y] >= _USUAL) | is_whole
    return is_usual_target & (same_x.bincount()[same_x] > 1)


def _is_coarse(x: Tensor, num_different: int, is_whole: bool) -> bool:
    """Given how many different rows `x` has, and whether the targets are whole numbers."""
    if is_whole and num_different < 0.8 * len(x):
        return True
    if len(x) >= _FEW_ROWS:
        return False
    most_values = max(len(column.unique()) for column in x.T)
    return most_values <= max(2, len(x) // 2)
