"""Deciding what the columns of a training table hold."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Literal

import numpy as np

from pyrobcnn.data.limits import MAX_CATEGORIES, check_limit
from pyrobcnn.data.names import fold, quote
from pyrobcnn.data.tables.bounds import bound_signs, is_bound, without_signs
from pyrobcnn.data.tables.columns import Category, Column, Quantity
from pyrobcnn.data.tables.dates import is_date, read_dates
from pyrobcnn.data.tables.numbers import find_unit, is_number, read_numbers
from pyrobcnn.data.tables.sheet import Cells, matching
from pyrobcnn.messages import option, warn

FEW = 20  # distinct values, up to which a column can be a short list of codes

_MEASURE = r"\p{Sc}[\d.,]+\pL?|[-+]?[\d.,]+ ?[\pL%\p{Sc}]{1,3}"  # $5, 5k, 900 g
_DECLARE = "name the column in " + option("categorical") + "."


def infer_column(cells: Cells) -> Column | None:
    """How to encode an input column, or None to leave it out."""
    subject = f"Column {quote(cells.name)}"
    if cells.no_quantity.all():
        warn(f"{subject} is left out: it is empty.")
        return None
    bounds = _bounds_among_numbers(cells)
    plain = without_signs(cells) if bounds else cells
    kind, unit = infer_kind(plain)
    if kind != "category":
        values = read_dates(cells) if kind == "date" else read_numbers(plain, unit)
        median = float(np.nanmedian(values))
        return Quantity(cells.name, kind, median, bool(np.isnan(values).any()), unit, bounds)
    cells = with_words(cells)
    categories = [spellings[0] for spellings in group_spellings(cells)]
    if is_identifier(cells, len(categories)):
        why = f"it looks like an identifier or free text ({len(categories):,} different values)"
        warn(f"{subject} is left out: {why}. To use it, " + _DECLARE)
        return None
    check_limit(len(categories), MAX_CATEGORIES, subject, "categories", "Merge the rare ones, or remove it.")
    doubtful = cells.no_word & matching(cells.text, "(?i:na)|Nan|Nat|Null")
    cells.warn(doubtful, "is read as an empty cell. If it is a category, " + _DECLARE)
    return Category(cells.name, "category", categories, bool(cells.no_word.any()))


def _bounds_among_numbers(cells: Cells) -> list[str]:
    """The kinds of bound in a column. With no exact number beside them, as in <=50K and >50K, it has none."""
    signs = bound_signs(cells)
    if not signs:
        return []
    bounded = np.any([is_bound(cells, sign) for sign in signs], axis=0)
    others = cells.where(~bounded)
    return signs if is_number(others, find_unit(others)).any() else []


def infer_kind(cells: Cells) -> tuple[Literal["number", "date", "category"], str]:
    """The kind of a column and its unit. A few stray words leave it a number, to be refused when read."""
    if cells.categorical or is_codes(cells):
        return "category", ""
    unit = find_unit(cells)
    if _holds(cells, is_number(cells, unit), "numbers"):
        return "number", unit
    return "date" if _holds(cells, is_date(cells), "dates") else "category", ""


def is_codes(cells: Cells) -> bool:
    """Whether cells are digits with leading zeros, or digits of one length that were stored as text."""
    if not cells.is_text or not (matching(cells.text, r"\d+") | cells.no_quantity).all():
        return False
    lengths = set(map(len, cells.where(~cells.no_quantity).distinct[0])) if cells.sheet.typed else set()
    return bool(matching(cells.text, r"0\d+").any()) or (len(lengths) == 1 and min(lengths) > 3)


def _holds(cells: Cells, fits: np.ndarray, things: str) -> bool:
    stray = ~fits & ~cells.no_quantity
    if not stray.any():
        return True
    _, positions = cells.distinct
    num_fitting, num_stray = (len(np.unique(positions[mask])) for mask in (fits, stray))
    num_cells = fits.sum() + stray.sum()
    is_short = num_fitting + num_stray <= min(FEW, num_cells / 2) and stray.sum() >= max(2, num_cells / 50)
    is_words = fits.sum() < stray.sum() and num_fitting <= num_stray
    if not (is_words or is_short) and num_stray <= FEW:
        return True
    if not is_words or (things == "numbers" and matching(cells.text, _MEASURE)[stray].all()):
        found = f"is one of {stray.sum():,} cells of text among {things}, so the column is read as text"
        cells.warn(stray, f"{found}. To have {things}, write them all alike; to keep text, " + _DECLARE)
    return False


def with_words(cells: Cells) -> Cells:
    """NA is a value in a column declared categorical, and among codes of its shape, such as US and DE."""
    texts = cells.distinct[0] if cells.is_text else []
    words = [text for text in texts if text and cells.categorical]
    for word, shape in (("NA", "[A-Z]{2}"), ("Na", "[A-Z][a-z]"), ("na", "[a-z]{2}")):
        if word in texts and sum(bool(re.fullmatch(shape, text)) for text in texts) > 2:
            words.append(word)
    return replace(cells, words=words)


def group_spellings(cells: Cells) -> list[list[str]]:
    """The spellings of each distinct value, the commonest first, in an order that ignores the rows'."""
    texts, positions = cells.where(~cells.no_word).distinct
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(texts, np.bincount(positions).tolist(), strict=True):
        groups[fold(text)][text] = count
    if slip := next((text for text in texts if text.endswith(".") and fold(text[:-1]) in groups), None):
        found = f"Column {quote(cells.name)} has both {quote(slip[:-1])} and {quote(slip)}"
        warn(f"{found}, which are kept apart. If they are one, spell them alike.")
    return [sorted(sorted(group), key=group.__getitem__, reverse=True) for _, group in sorted(groups.items())]


def is_identifier(cells: Cells, num_distinct: int) -> bool:
    filled = int((~cells.no_word).sum())
    return not cells.categorical and (num_distinct > max(FEW, filled / 2) or num_distinct == filled >= 8)
