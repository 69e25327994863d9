"""Setting rows aside, to stop training, to calibrate, and to choose a method."""

import torch
from torch import Tensor

_FEWEST_ROWS = 100  # below this, every row is needed for training
_MOST_HELD = 3000


def hold_out(y: Tensor, seed: int, *, stratify: bool) -> tuple[Tensor, Tensor]:
    """The rows to train on and those held out: a fifth of a small set, and a tenth of a large one."""
    if len(y) < _FEWEST_ROWS:
        return torch.arange(len(y)), torch.arange(0)
    every = 5 if len(y) < 2000 else max(10, len(y) // _MOST_HELD)
    held = fold_of_each_row(y, every, seed, stratify=stratify) == 0
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]


def fold_of_each_row(y: Tensor, num_folds: int, seed: int, *, stratify: bool) -> Tensor:
    """Deals shuffled rows into folds. With `stratify`, each class is spread evenly over them,
    and a class of a single row gets fold −1, so that training always sees it."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    if stratify:
        order = order[y[order].argsort(stable=True)]
    folds = torch.empty_like(order).scatter_(0, order, torch.arange(len(y)) % num_folds)
    return folds.masked_fill(y.bincount()[y] == 1, -1) if stratify else folds
