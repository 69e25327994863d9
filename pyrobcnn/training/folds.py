"""Dealing a table into folds, so that a row and its copies are held out together."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NUM_FOLDS = 5
_FEW_ROWS = 50


class Folds(NamedTuple):
    """The distinct rows that have any weight, in an order that does not depend on the table's."""

    x: Tensor
    y: Tensor
    weights: Tensor  # [M], with a sum of `size`
    held: Tensor  # [M, folds], the share of each row that each fold holds out
    size: int  # the number of independent rows

    def held_out(self, fold: int, most: int) -> Tensor:
        """The positions of that fold's rows, thinned to at most `most`."""
        rows = self.held[:, fold].nonzero()[:, 0]
        return rows[:: 1 + (len(rows) - 1) // most] if len(rows) else rows


def deal(x: Tensor, y: Tensor, weights: Tensor | None, seed: int, *, stratify: bool) -> Folds:
    """With `stratify`, each class is spread over the folds, and a class of one row is never held out."""
    weights = x.new_ones(len(x)) if weights is None else weights
    x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
    first, groups = distinct_rows(x, y)
    x, y, weights = x[first], y[first], groups.bincount(weights)
    copies = weights.round().clamp_min(1).long() if repeats_by_chance(x, y) else torch.ones_like(first)
    if (size := int(copies.sum())) < 2:
        raise ValueError("Training needs at least two different rows with a weight above 0.")

    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    order = order[y[order].argsort(stable=True)] if stratify else order
    starts = torch.empty_like(copies).scatter_(0, order, copies[order].cumsum(0) - copies[order])
    count = min(NUM_FOLDS, size)
    turns = (torch.arange(count) - starts[:, None]) % count  # copies are dealt round the folds in turn
    held = (copies[:, None] - turns + count - 1).div(count, rounding_mode="floor").double() / copies[:, None]
    if stratify:
        held[y.bincount(copies.double())[y] == 1] = 0
    return Folds(x, y, weights * size / weights.sum(), held, size)


def distinct_rows(*columns: Tensor) -> tuple[Tensor, Tensor]:
    """The position of the first of each distinct row, in sorted order, and which of those each row is."""
    table = torch.cat([part.reshape(len(part), -1).double() for part in columns], 1).numpy() + 0.0
    _, first, groups = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(groups).flatten()


def repeats_by_chance(x: Tensor, y: Tensor) -> bool:
    """Whether these distinct rows are so coarse that equal ones would be separate observations."""
    if (y == y.double().round()).all() and len(distinct_rows(x)[0]) < 0.8 * len(x):
        return True
    return len(x) < _FEW_ROWS and max(len(column.unique()) for column in x.T) <= max(2, len(x) // 2)


def fold_of_each_row(x: Tensor | None, y: Tensor, num_folds: int, seed: int, *, stratify: bool) -> Tensor:
    """One fold for each row of the table. Given `x`, copies share theirs. A lone row of a class gets −1."""
    groups = torch.arange(len(y))
    if x is not None:
        first, same = distinct_rows(x, y)
        if not repeats_by_chance(x[first], y[first]):
            groups = first[same].unique(return_inverse=True)[1]
            y = y[first.sort().values]
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    if stratify:
        order = order[y[order].argsort(stable=True)]
    folds = torch.empty_like(order).scatter_(0, order, torch.arange(len(y)) % num_folds)
    return (folds.masked_fill(y.bincount()[y] == 1, -1) if stratify else folds)[groups]


def hold_out(x: Tensor | None, y: Tensor, seed: int, *, stratify: bool) -> tuple[Tensor, Tensor]:
    """The rows to train on and those held out: a fifth from 100 rows, and a tenth or less from 2,000."""
    if len(y) < 100:
        return torch.arange(len(y)), torch.arange(0)
    every = 5 if len(y) < 2000 else max(10, len(y) // 3000)
    held = fold_of_each_row(x, y, every, seed, stratify=stratify) == 0
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]
