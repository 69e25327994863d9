"""Deciding what the columns of a training table hold."""

from collections import Counter, defaultdict
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from pyrobcnn.data.names import fold, quote
from pyrobcnn.data.tables.bounds import bound_signs, is_bound, without_signs
from pyrobcnn.data.tables.columns import Category, Column, Level, Quantity
from pyrobcnn.data.tables.dates import is_date, read_dates
from pyrobcnn.data.tables.free_text import Prose, is_free_text
from pyrobcnn.data.tables.infer_dates import check_short_years, holds_dates_like_numbers, holds_seasons
from pyrobcnn.data.tables.not_available import NA_WORDS, with_words
from pyrobcnn.data.tables.numbers import find_unit, is_number, read_numbers
from pyrobcnn.data.tables.sheet import Cells, matching
from pyrobcnn.messages import option, warn

FEW = 20  # distinct values, up to which a column can be a short list of codes
MOST_CATEGORIES = 32  # that each get an input. A column with more is read as levels

_MEASURE = r"\p{Sc}[\d.,]+\pL?|[-+]?[\d.,]+ ?[\pL%\p{Sc}]{1,3}"  # $5, 5k, 900 g
_MOST_UNITS = 3  # with more, the letters are parts of codes, such as the seat 12A
_LEAST_REPEATED = 0.2  # of the cells, that must share their value, or the column only names the rows
_DECLARE = "name the column in " + option("categorical") + "."


def infer_column(cells: Cells) -> Column | None:
    """How to encode an input column, or None to leave it out. A warning then says why."""
    if cells.no_quantity.all():
        warn(f"Column {quote(cells.name)} is left out: it is empty.")
        return None
    bounds = _bounds_among_numbers(cells)
    plain = without_signs(cells) if bounds else cells
    kind, unit = infer_kind(plain)
    if kind == "category":
        return Prose.of(cells) if is_free_text(cells) else _infer_category(cells)
    if kind == "date":
        values = read_dates(cells)
        check_short_years(cells, values)
    else:
        values = read_numbers(plain, unit)
    median = float(np.nanmedian(values))
    has_empty = bool(np.isnan(values).any())
    return Quantity(cells.name, kind, median, has_empty, unit, bounds)


def as_levels(cells: Cells) -> Level:
    """The encoding of a column by the positions of its values, however few they are."""
    cells = with_words(cells)
    levels = [spellings[0] for spellings in group_spellings(cells)]
    return Level(cells.name, "level", levels + [""] * bool(cells.no_word.any()))


def _infer_category(cells: Cells) -> Category | Level | None:
    cells = with_words(cells)
    categories = [spellings[0] for spellings in group_spellings(cells)]
    if is_identifier(cells, len(categories)):
        _refuse_mixed_units(cells)
        _refuse_notes_among_values(cells)
        if not repeats_values(cells):
            why = f"it looks like an identifier or a name ({len(categories):,} different values)"
            warn(f"Column {quote(cells.name)} is left out: {why}. To use it, " + _DECLARE)
            return None
    doubtful = cells.no_word & matching(cells.text, NA_WORDS)
    cells.warn(doubtful, "is read as an empty cell. If it is a category, " + _DECLARE)
    if len(categories) > MOST_CATEGORIES:
        return as_levels(cells)
    return Category(cells.name, "category", categories, bool(cells.no_word.any()))


def repeats_values(cells: Cells) -> bool:
    """Whether enough rows share a value with another for the column to name things that come back."""
    _, positions = cells.where(~cells.no_word).distinct
    return bool(np.mean(np.bincount(positions)[positions] > 1) >= _LEAST_REPEATED)


def _refuse_mixed_units(cells: Cells) -> None:
    """Measurements such as 5 kg and 900 g must not be left out as if they were identifiers."""
    filled = cells.where(~cells.no_quantity)
    measured = matching(filled.text, _MEASURE)
    if not measured.any() or not (measured | is_number(filled)).all():
        return
    units = pc.replace_substring_regex(filled.text, r"[-+\d., ]", "")
    counts = Counter(units.to_pylist())
    if 1 < len(counts) <= _MOST_UNITS:
        usual, _ = counts.most_common(1)[0]
        problem = "is in another unit than most of the column. Write all in one unit, or remove the column."
        filled.refuse(np.asarray(pc.not_equal(units, usual)), problem)


def _refuse_notes_among_values(cells: Cells) -> None:
    """Nor must a column that is nearly all numbers, or nearly all dates."""
    filled = cells.where(~cells.no_quantity)
    numbers = is_number(without_signs(filled), find_unit(filled))
    for things, fits in (("numbers", numbers), ("dates", is_date(filled))):
        if fits.mean() >= 0.9:
            found = f"is one of {(~fits).sum():,} cells of text among {things}."
            filled.refuse(
                ~fits, f"{found} Correct or empty them or, if this is an identifier, remove the column."
            )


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
    if cells.categorical:
        return "category", ""
    if holds_dates_like_numbers(cells):
        return "date", ""
    if is_codes(cells):
        return "category", ""
    unit = find_unit(cells)
    if _holds(cells, is_number(cells, unit), "numbers"):
        return "number", unit
    if not holds_seasons(cells) and _holds(cells, is_date(cells), "dates"):
        return "date", ""
    return "category", ""


def is_codes(cells: Cells) -> bool:
    """Whether cells are digits with leading zeros, or digits of one length that were stored as text."""
    if not cells.is_text or not (matching(cells.text, r"\d+") | cells.no_quantity).all():
        return False
    if matching(cells.text, r"0\d+").any():
        return True
    if not cells.sheet.typed:
        return False
    texts, _ = cells.where(~cells.no_quantity).distinct
    lengths = set(map(len, texts))
    return len(lengths) == 1 and min(lengths) > 3


def _holds(cells: Cells, fits: np.ndarray, things: str) -> bool:
    """Whether a column holds numbers, or dates, given which cells are such `things`."""
    stray = ~fits & ~cells.no_quantity
    if not stray.any():
        return True
    _, positions = cells.distinct
    distinct_fitting = len(np.unique(positions[fits]))
    distinct_stray = len(np.unique(positions[stray]))
    num_cells = fits.sum() + stray.sum()
    has_few_values = distinct_fitting + distinct_stray <= min(FEW, num_cells / 2)
    is_short_list = has_few_values and stray.sum() >= max(2, num_cells / 50)  # such as 1, 2, 3+
    is_words = fits.sum() < stray.sum() and distinct_fitting <= distinct_stray
    if not (is_words or is_short_list) and distinct_stray <= FEW:
        return True
    if not is_words or (things == "numbers" and matching(cells.text, _MEASURE)[stray].all()):
        found = f"is one of {stray.sum():,} cells of text among {things}, so the column is read as text"
        cells.warn(stray, f"{found}. To have {things}, write them all alike; to keep text, " + _DECLARE)
    return False


def group_spellings(cells: Cells) -> list[list[str]]:
    """The spellings of each distinct value, the commonest first, in an order that ignores the rows'."""
    texts, positions = cells.where(~cells.no_word).distinct
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(texts, np.bincount(positions).tolist(), strict=True):
        groups[fold(text)][text] = count
    return [_commonest_first(groups[key]) for key in sorted(groups)]


def _commonest_first(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))


def is_identifier(cells: Cells, num_distinct: int) -> bool:
    """Whether a column with `num_distinct` values repeats them too seldom to be categories."""
    if cells.categorical:
        return False
    num_filled = int((~cells.no_word).sum())
    never_repeats = num_distinct == num_filled and num_filled >= 8
    return never_repeats or num_distinct > max(FEW, num_filled / 2)
