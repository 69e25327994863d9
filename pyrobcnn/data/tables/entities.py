"""Columns that name things, and so are read as levels although they hold numbers or only a few values."""

import re
from collections.abc import Mapping

import numpy as np

from pyrobcnn.data.tables.columns import Category, Column
from pyrobcnn.data.tables.infer_columns import repeats_values
from pyrobcnn.data.tables.sheet import Cells, matching

_FEWEST_VALUES = 8
_ENDINGS = "id|key|code|zip|zipcode|postcode|sku"
_THINGS = "subject|participant|patient|customer|client|user|account|store|shop|school|hospital|site|firm"
_NAMED_AS_ID = re.compile(
    rf"(?i:(.*[\W_])?({_ENDINGS})\.?|id[\W_].*|.*nr\.?|.+[\W_]no\.?|({_THINGS})[\W_]?(id|no|num|number)?)|.*[a-z](Id|ID|Code)"
)


def numbered_entities(inputs: Mapping[int, Cells]) -> list[int]:
    """The positions of the columns that hold whole numbers which repeat, under a name like an id's.

    A name such as "customer_id" is enough. "unitid" could be a word, as "paid" is, so it must also decide
    another column, as a college decides its state.
    """
    found = []
    for position, cells in inputs.items():
        is_plainly_named = bool(_NAMED_AS_ID.fullmatch(cells.name))
        if not (is_plainly_named or cells.name.lower().endswith("id")):
            continue
        is_whole = (matching(cells.text, r"\d+(\.0+)?") | cells.no_word).all()
        texts, codes = cells.distinct
        if not is_whole or len(texts) < _FEWEST_VALUES or not repeats_values(cells):
            continue
        others = (other.unique()[1] for other in inputs.values() if other is not cells)
        if is_plainly_named or any(other.any() and is_constant_within(codes, other) for other in others):
            found.append(position)
    return found


def described_entities(columns: Mapping[int, Column], values: Mapping[int, np.ndarray]) -> list[int]:
    """The positions of the categories that a column of numbers tells apart, as an age tells a few patients.

    A model could then know one by that number alone, so they must be held out whole, as levels are.

    Args:
        columns: A table's columns, by position.
        values: What each has read.
    """
    numbers = [np.nan_to_num(values[at][:, 0]) for at, column in columns.items() if column.kind == "number"]
    found = []
    for position, column in columns.items():
        if isinstance(column, Category) and len(column.categories) >= _FEWEST_VALUES:
            groups = np.nan_to_num(values[position], nan=len(column.categories)).astype(int)
            constant = (own for own in numbers if is_constant_within(groups, own))
            if len(groups) >= 2 * len(column.categories) and any(
                2 * len(np.unique(own)) >= len(column.categories) for own in constant
            ):
                found.append(position)
    return found


def is_constant_within(groups: np.ndarray, values: np.ndarray) -> bool:
    """Whether the rows that share one of the `groups`, [N], always have the same of the `values`, [N]."""
    one_of_each = np.empty(groups.max() + 1, values.dtype)
    one_of_each[groups] = values
    return bool((one_of_each[groups] == values).all())
