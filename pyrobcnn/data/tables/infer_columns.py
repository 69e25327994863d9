"""Deciding what the columns of a training table hold."""

from collections import Counter, defaultdict
from typing import Literal

import numpy as np

from pyrobcnn.data.limits import MAX_CATEGORIES, check_limit
from pyrobcnn.data.names import fold, quote
from pyrobcnn.data.tables.columns import Category, Column, Quantity
from pyrobcnn.data.tables.dates import is_date, read_dates
from pyrobcnn.data.tables.numbers import find_unit, is_number, read_numbers
from pyrobcnn.data.tables.sheet import Cells

FEW = 20  # distinct values, up to which a column can be a short list of codes


def infer_column(cells: Cells) -> Column | None:
    """How to encode an input column, or None to leave it out."""
    if cells.no_quantity.all():
        _leave_out(cells, "it is empty")
        return None
    kind, unit = infer_kind(cells)
    if kind != "category":
        values = read_dates(cells) if kind == "date" else read_numbers(cells, unit)
        return Quantity(cells.name, kind, float(np.nanmedian(values)), bool(np.isnan(values).any()), unit)
    categories = [spellings[0] for spellings in group_spellings(cells)]
    if is_identifier(len(categories), int((~cells.no_word).sum())):
        _leave_out(cells, f"it looks like an identifier or free text ({len(categories):,} different values)")
        return None
    subject = f"Column {quote(cells.name)} of {cells.sheet.path}"
    check_limit(len(categories), MAX_CATEGORIES, subject, "categories", "Merge the rare ones, or remove it.")
    warn_of_slips(cells, categories)
    return Category(cells.name, "category", categories, bool(cells.no_word.any()))


def infer_kind(cells: Cells) -> tuple[Literal["number", "date", "category"], str]:
    """The kind of a column and its unit. A few stray words leave it a number, to be refused when read."""
    unit = find_unit(cells)
    if _holds(cells, is_number(cells, unit), "numbers"):
        return "number", unit
    return "date" if _holds(cells, is_date(cells), "dates") else "category", ""


def _holds(cells: Cells, fits: np.ndarray, things: str) -> bool:
    stray = ~fits & ~cells.no_quantity
    if not fits.any() or not stray.any():
        return bool(fits.any())
    _, positions = cells.distinct
    num_fitting, num_stray = (len(np.unique(positions[mask])) for mask in (fits, stray))
    if fits.sum() < stray.sum() and num_fitting <= num_stray:
        return False
    num_cells = fits.sum() + stray.sum()
    is_codes = num_fitting + num_stray <= min(FEW, num_cells / 2) and stray.sum() >= max(2, num_cells / 50)
    if not is_codes and num_stray <= FEW:
        return True
    cells.sheet.warn(
        f"mixed {cells.name}",
        f"{cells.cite(stray)} is one of {stray.sum():,} cells of text among {things}, so the column is "
        f"read as text. To have it read as {things}, correct or empty those cells.",
    )
    return False


def group_spellings(cells: Cells) -> list[list[str]]:
    """The spellings of each distinct value, the commonest first, in an order that ignores the rows'."""
    texts, positions = cells.where(~cells.no_word).distinct
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(texts, np.bincount(positions).tolist(), strict=True):
        groups[fold(text)][text] = count
    return [sorted(sorted(group), key=group.__getitem__, reverse=True) for _, group in sorted(groups.items())]


def warn_of_slips(cells: Cells, values: list[str]) -> None:
    """Point out a value that is another with a full stop after it."""
    folded = set(map(fold, values))
    for value in values:
        if value.endswith(".") and fold(value[:-1]) in folded:
            cells.sheet.warn(
                f"slip in {cells.name}",
                f"Column {quote(cells.name)} has both {quote(value[:-1])} and {quote(value)}, which are kept "
                "apart. If they mean the same, spell them alike.",
            )


def is_identifier(num_distinct: int, num_cells: int) -> bool:
    return num_distinct > max(FEW, num_cells / 2) or num_distinct == num_cells >= 8


def _leave_out(cells: Cells, why: str) -> None:
    cells.sheet.warn(f"left out {cells.name}", f"Column {quote(cells.name)} is left out: {why}.")
