"""Which rows of a table belong to one entity, such as a customer, and so are held out together."""

from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.data.names import quote
from pyrobcnn.data.tables.columns import Level
from pyrobcnn.data.tables.series import is_evenly_spaced
from pyrobcnn.estimators.tables.task import TableTask
from pyrobcnn.seeding import Stream, derive

_WHOLE = 0.4  # of an unnamed entity's levels, that are held out whole
_MOST_SHARE = 0.15  # of the rows, that such a level may have
_FEWEST_VALUES = 8
_FEWEST_ROWS = 3  # of an entity that no column names, on average
_MOST_PAIRED = 12  # columns of numbers


class Entities(NamedTuple):
    """The things that a table's rows are about.

    Attributes:
        name: Of the column that has most of them, in quotes.
        position: That column's, among the columns of levels. None if no column names them, and two columns
            of numbers only show them. `name` then lists those.
        groups: The entity of each row, [N], or −1 if its rows are dealt one by one.
    """

    name: str
    position: int | None
    groups: Tensor


def entities_of(task: TableTask) -> Entities | None:
    """Those of the named group, or else of the column with the most levels. None if there are under two.

    Unless the user named it, only some of a column's levels are held out whole. The folds then show both how
    the model does on new levels, and how it does on those that it has trained on.
    """
    codes = {
        column.name: task.x[:, start].long()
        for start, column in task.encoder.placed
        if isinstance(column, Level)
    }
    named = [name for name in codes if name in task.group_names]
    if not codes:
        return _unnamed(task)
    name = max(named or codes, key=lambda own: len(codes[own].unique()))
    columns = torch.stack([codes[own] for own in named or [name]], 1)
    _, groups, sizes = columns.unique(dim=0, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return None
    if not named:
        with Stream(derive(task.seed, "entities")):
            is_whole = (torch.rand(len(sizes)) < _WHOLE) & (sizes <= _MOST_SHARE * len(groups))
        groups = torch.where(is_whole[groups], groups, -1)
    return Entities(quote(name), [*codes].index(name), groups)


def _unnamed(task: TableTask) -> Entities | None:
    """Entities whose id was dropped: the same age and weight, say, come back far more often than by chance.

    The model cannot say which of those it knows, so all are held out whole, and it is fitted for new ones.
    """
    if task.encoder.by_position:  # an array's rows are taken as they are
        return None
    columns = {}
    for start, column in task.encoder.placed:
        if column.kind == "number":
            values, codes = task.x[:, start].unique(return_inverse=True)
            if _FEWEST_VALUES <= len(values) <= len(codes) / _FEWEST_ROWS:
                columns[column.name] = (values, codes)
    finest = sorted(columns, key=lambda name: -len(columns[name][0]))[:_MOST_PAIRED]
    for first, second in combinations(finest, 2):
        values, codes = columns[first]
        _, others = columns[second]
        _, groups, sizes = (codes * len(codes) + others).unique(return_inverse=True, return_counts=True)
        shuffled = torch.randperm(len(codes), generator=torch.Generator().manual_seed(0))
        by_chance = len((codes * len(codes) + others[shuffled]).unique())
        repeats = _FEWEST_ROWS * len(sizes) <= min(len(codes), by_chance)
        is_unrelated = torch.stack([codes, others]).double().corrcoef()[0, 1].abs() < 0.9
        is_counter = len(sizes) == len(values) and is_evenly_spaced(values.numpy())  # such as the months
        if repeats and is_unrelated and not is_counter and sizes.max() <= _MOST_SHARE * len(codes):
            return Entities(f"{quote(first)} and {quote(second)}", None, groups)
    return None
