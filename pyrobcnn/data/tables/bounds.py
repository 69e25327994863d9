"""Censored measurements, such as <0.52 for a value below the limit of detection."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from pyrobcnn.data.tables.sheet import Cells, matching

SIGNS = {"<": "<=?|≤", ">": ">=?|≥"}  # the two kinds of bound, and the spellings of each
_NUMBER_START = r"[-+−]?\p{Sc}?[.,]?\d"


def is_bound(cells: Cells, sign: str) -> np.ndarray:
    """Which cells hold a bound of the kind `sign`, one of `SIGNS`. The result is bool [N]."""
    if not cells.is_text:
        return np.zeros(len(cells.values), dtype=bool)
    return matching(cells.text, f"(?:{SIGNS[sign]}) *{_NUMBER_START}.*")


def bound_signs(cells: Cells) -> list[str]:
    """The kinds of bound that the cells hold, as keys of `SIGNS`."""
    return [sign for sign in SIGNS if is_bound(cells, sign).any()]


def without_signs(cells: Cells) -> Cells:
    """The same cells with each bound replaced by its number."""
    if not bound_signs(cells):
        return cells
    any_sign = "|".join(SIGNS.values())
    numbers = pc.replace_substring_regex(cells.text, f"^(?:{any_sign}) *({_NUMBER_START})", r"\1")
    return replace(cells, values=numbers)
