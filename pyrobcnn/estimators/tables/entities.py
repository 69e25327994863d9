"""Which rows of a table belong to one entity, such as a customer, and so are held out together."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.data.tables.columns import Level
from pyrobcnn.estimators.tables.task import TableTask
from pyrobcnn.seeding import Stream, derive

_WHOLE = 0.4  # of an unnamed entity's levels, that are held out whole
_MOST_SHARE = 0.05  # of the rows, that such a level may have


class Entities(NamedTuple):
    """The things that a table's rows are about.

    Attributes:
        name: Of the column that has most of them.
        position: That column's, among the columns of levels.
        groups: The entity of each row, [N], or −1 if its rows are dealt one by one.
    """

    name: str
    position: int
    groups: Tensor


def entities_of(task: TableTask) -> Entities | None:
    """Those of the named group, or else of the column with the most levels. None if there are under two.

    Unless the user named it, only some of a column's levels are held out whole. The folds then show both how
    the model does on new levels, and how it does on those that it has trained on.
    """
    placed = zip(task.encoder.starts, task.encoder.columns, strict=True)
    codes = {column.name: task.x[:, start].long() for start, column in placed if isinstance(column, Level)}
    named = [name for name in codes if name in task.group_names]
    if not codes:
        return None
    name = max(named or codes, key=lambda own: len(codes[own].unique()))
    columns = torch.stack([codes[own] for own in named or [name]], 1)
    _, groups, sizes = columns.unique(dim=0, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return None
    if not named:
        with Stream(derive(task.seed, "entities")):
            is_whole = (torch.rand(len(sizes)) < _WHOLE) & (sizes <= _MOST_SHARE * len(groups))
        groups = torch.where(is_whole[groups], groups, -1)
    return Entities(name, [*codes].index(name), groups)
