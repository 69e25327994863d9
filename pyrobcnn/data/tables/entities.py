"""Columns of numbers that name things, such as a customer's id, and so are levels and not quantities."""

import re
from collections.abc import Mapping

import numpy as np

from pyrobcnn.data.tables.infer_columns import MOST_CATEGORIES, repeats_values
from pyrobcnn.data.tables.sheet import Cells, matching

_NAMED_AS_ID = re.compile(r"(?i:(^|.*[\W_])(id|code|zip|zipcode|postcode|sku)|id[\W_].*)|.*[a-z](Id|ID|Code)")


def numbered_entities(inputs: Mapping[int, Cells]) -> list[int]:
    """The positions of the columns that hold many whole numbers which repeat, under a name like an id's.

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
        if not is_whole or len(texts) <= MOST_CATEGORIES or not repeats_values(cells):
            continue
        others = (other for other in inputs.values() if other is not cells and other.unique()[1].any())
        if is_plainly_named or any(is_constant_within(codes, other) for other in others):
            found.append(position)
    return found


def is_constant_within(groups: np.ndarray, cells: Cells) -> bool:
    """Whether the rows that share one of the `groups`, [N], always have the same cell."""
    _, codes = cells.unique()
    one_of_each = np.empty(groups.max() + 1, codes.dtype)
    one_of_each[groups] = codes
    return bool((one_of_each[groups] == codes).all())
