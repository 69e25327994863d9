"""Rows of totals, subtotals and averages, which sum up a table's data and are not part of it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import numpy as np

from pyrobcnn.data.tables.numbers import find_unit, parse_numbers
from pyrobcnn.data.tables.sheet import Sheet, matching
from pyrobcnn.messages import warn

_LABEL = r"(?i:(?:.*\PL)?(?:(?:sub)?totals?|sum|average|avg|mean|(?:zwischen)?summe|gesamt)(?:\PL.*)?)"
_BARE_LABEL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
_LABEL_COLUMNS = 5  # a label is looked for only in the first few
_CLOSING_ROWS = 3  # the most that follow the data, such as a total and an average
_MOST_GROUPS = 50  # that a subtotal may span
_MOST_LABELS = 2_000  # with more, the words are part of a column of free text

# How a number relates to those above it. A "clear sum" has three parts or more, each smaller than itself.
_Relation = Literal["clear sum", "sum", "mean", "constant", "none"]


def without_totals(sheet: Sheet, *, keep_subtotals: bool) -> Sheet:
    """The sheet without the rows that sum up the rows above them. A warning names those rows.

    Args:
        sheet: A whole table.
        keep_subtotals: Leave out only the rows at the end, so that every other row keeps its position.
    """
    totals = find_totals(sheet)
    closing = np.logical_and.accumulate(totals[::-1])[::-1]
    if keep_subtotals:
        _report(sheet, totals & ~closing, "Ignore the predictions for such rows.")
        totals = closing
    _report(sheet, totals, "Such rows are left out.")
    return sheet.where(~totals)


def refuse_totals(sheet: Sheet) -> None:
    """Raise a ValueError if there is a row of totals. A DataFrame's rows are never left out."""
    totals = find_totals(sheet)
    if totals.any():
        raise ValueError(_describe(sheet, totals) + "Remove such rows.")


def find_totals(sheet: Sheet) -> np.ndarray:
    """Which rows are totals, subtotals or averages of the rows above them. The result is bool [N].

    The numbers decide. A label such as "Total" only lowers how much they must show, and counts only if every
    row that has it adds up. With no label, only one of the last rows can be a total.
    """
    labels = _labels(sheet)
    labelled = np.zeros(len(sheet.lines), dtype=bool)
    for rows in labels.values():
        labelled[rows] = True
    sums = _Sums(sheet, np.flatnonzero(~labelled))
    totals = np.zeros_like(labelled)
    for label, rows in labels.items():
        if all(sums.closes_a_group(row) for row in rows):
            totals[rows] = True
        elif rows[0] == len(labelled) - 1 and _BARE_LABEL.fullmatch(label):
            found = f"{sheet.origin}: the last row starts with {label!r}, but does not sum up the rows above"
            warn(f"{found}, so it is read as data. If it is not, remove it.")
    for row in range(max(0, len(totals) - _CLOSING_ROWS), len(totals)):
        if not labelled[row] and sums.is_plainly_a_total(row, np.flatnonzero(~totals[:row])):
            totals[row] = True
    return totals


class _Sums:
    """Compares rows with the rows above them. A column's numbers are parsed only once they are needed."""

    def __init__(self, sheet: Sheet, data_rows: np.ndarray) -> None:
        self._sheet = sheet
        self._data_rows = data_rows
        self._group_starts = np.flatnonzero(np.diff(data_rows) > 1) + 1  # as positions in `data_rows`
        self._columns: dict[int, np.ndarray] = {}

    def closes_a_group(self, row: int) -> bool:
        """Whether a labelled row sums up the data since an earlier such row, or all the data above it."""
        end = np.searchsorted(self._data_rows, row)
        starts = self._group_starts[self._group_starts < end]
        is_closing = row >= len(self._sheet.lines) - _CLOSING_ROWS
        fewest_means = 1 if is_closing else 2  # among the data, one number may be near the mean by chance
        for start in [*starts[::-1][:_MOST_GROUPS], 0]:
            relations = list(self._relations(row, self._data_rows[start:end]))
            if "clear sum" in relations:
                return True
            if "none" not in relations and ("sum" in relations or relations.count("mean") >= fewest_means):
                return True
        return False

    def is_plainly_a_total(self, row: int, above: np.ndarray) -> bool:
        """Whether every number of a row sums up its column, in a way that chance cannot explain."""
        num_sums = 0
        for relation in self._relations(row, above):
            if relation == "none":
                return False
            num_sums += relation == "clear sum"
        return num_sums > 1 or (num_sums == 1 and len(above) >= 10)

    def _relations(self, row: int, above: np.ndarray) -> Iterator[_Relation]:
        """One for each number in the row."""
        for position in range(len(self._sheet.names)):
            numbers = self._numbers(position)
            if np.isfinite(numbers[row]):
                yield _relation(float(numbers[row]), numbers[above])

    def _numbers(self, position: int) -> np.ndarray:
        if position not in self._columns:
            cells = self._sheet.cells(position)
            numbers = np.full(len(cells.values), np.nan)
            if cells.is_text or cells.is_numeric:
                with suppress(ValueError):  # an unclear decimal mark is reported if the column is used
                    numbers = parse_numbers(cells, find_unit(cells))
            self._columns[position] = numbers
        return self._columns[position]


def _relation(number: float, above: np.ndarray) -> _Relation:
    parts = above[np.isfinite(above)]
    if not len(parts) or np.abs(parts).max() > 1e290:  # their sum would overflow
        return "none"
    if len(parts) > 1 and (parts == number).all():
        return "constant"
    # The cells may show rounded values, while the spreadsheet added the exact ones.
    rounding = _last_digit(number) / 2
    sum_rounding = min(rounding * (1 + np.sqrt(len(parts))), abs(number) / 200)
    if abs(parts.sum() - number) <= max(sum_rounding, abs(number) * 1e-9):
        is_clear = np.count_nonzero(parts) >= 3 and np.abs(parts).max() < 0.95 * abs(number)
        return "clear sum" if is_clear else "sum"
    return "mean" if abs(parts.mean() - number) <= max(rounding, abs(number) * 1e-9) else "none"


def _last_digit(number: float) -> float:
    """The place value of the last decimal, such as 0.01 for 3.25."""
    decimals = np.format_float_positional(number, trim="-").partition(".")[2]
    return 10.0 ** -len(decimals)


def _labels(sheet: Sheet) -> dict[str, list[int]]:
    """Each text such as "Total" or "Oslo subtotal", and the rows that have it."""
    labels: dict[str, list[int]] = {}
    for position in range(min(_LABEL_COLUMNS, len(sheet.names))):
        cells = sheet.cells(position)
        if cells.is_text:
            rows = np.flatnonzero(matching(cells.text, _LABEL))
            for row, label in zip(rows.tolist(), cells.text.take(rows).to_pylist(), strict=True):
                labels.setdefault(label, []).append(row)
    return labels if len(labels) <= _MOST_LABELS else {}


def _report(sheet: Sheet, rows: np.ndarray, outcome: str) -> None:
    if rows.any():
        warn(_describe(sheet, rows) + outcome)


def _describe(sheet: Sheet, rows: np.ndarray) -> str:
    first = sheet.place(sheet.lines[rows][0])
    more = f", as are {rows.sum() - 1:,} more" if rows.sum() > 1 else ""
    return f"{sheet.origin}, {first} is a total or an average of the rows above it{more}. "
