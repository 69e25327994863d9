"""Finding the delimiter and the header among the first lines of a table."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest

import numpy as np

Row = list[str]
NumberedRows = Iterator[tuple[int, Row]]  # each with its line number

SAMPLE_ROWS = 200  # from which the layout is worked out

_DELIMITERS = "\t;|,"  # the comma loses ties, because it is also a decimal mark
_VALUE = re.compile(r"[-+.]?\d[-\d.,:/ T]*([eE][-+]?\d+)?")
_PERIOD = re.compile(r"(19|20)\d\d(-\d.*)?|\d+[-/.]\d+[-/.]\d+")


def find_delimiter(lines: Sequence[str]) -> str:
    """The delimiter that splits the most lines into the same number of cells."""
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', lines[0], re.IGNORECASE) if lines else None
    if declared:
        return declared[1]
    filled = [line.strip() for line in lines if line.strip()]
    if _is_one_column(filled):
        return ";" if any("," in line for line in filled) else ","  # any commas are inside its numbers
    agreement = {delimiter: _agreement(filled, delimiter) for delimiter in _DELIMITERS}
    return max(agreement, key=agreement.__getitem__) if any(agreement.values()) else ","


def _is_one_column(lines: Sequence[str]) -> bool:
    """Whether delimiters turn up only in lines that are one value, so that no line can be a wider header."""
    delimited = [line for line in lines if any(delimiter in line for delimiter in _DELIMITERS)]
    return delimited[:1] != lines[:1] and all(map(_VALUE.fullmatch, delimited))


def _agreement(lines: Sequence[str], delimiter: str) -> int:
    widths = Counter[int]()
    with suppress(csv.Error):  # reported with its line when the table itself is read
        widths.update(map(len, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    most = max((count for width, count in widths.items() if width > 1), default=0)
    return most if most >= min(widths[1], widths.total() / 4) else 0


def find_header(rows: Sequence[Row]) -> int | None:
    """The position of the header, below any title or export details. None if every row is empty."""
    filled = [position for position, row in enumerate(rows) if any(row)]
    if not filled:
        return None
    extents = Counter(_extent(rows[position]) for position in filled[len(filled) // 2 :])
    width = max(extents, key=lambda extent: (extents[extent], extent > 1, -extent))
    candidates = [at for at in filled if not _is_title(rows[at], width, len(rows[filled[-1]]))]
    first = candidates[0] if candidates else filled[0]
    return _below_details(rows, first) if width == 2 else first


def _extent(row: Row) -> int:
    """The number of cells up to the last that is filled."""
    return max(position for position, cell in enumerate(row) if cell) + 1


def _is_title(row: Row, width: int, num_cells: int) -> bool:
    if row[0].lower().startswith("sep=") or (row[0].startswith("#") and len(row) != num_cells):
        return True
    count = sum(map(bool, row))
    if not row[0]:  # an index column has no name
        count += 1
    return count < width and count <= max(2, width / 2)


def _below_details(rows: Sequence[Row], first: int) -> int:
    """Details such as "Author,Ada" are as wide as a two-column table; a blank row sets them apart."""
    for position in range(first + 2, min(first + 20, len(rows) - 1)):
        row = rows[position]
        follows_blank = not any(rows[position - 1])
        if follows_blank and sum(map(bool, row)) == 2 and row != rows[first]:
            is_header = not _any_value(row) and _any_value(rows[position + 1])
            keys_above = [above[0] for above in rows[first : position - 1] if above]
            return position if is_header and not _any_value(keys_above) else first
    return first


def has_values(rows: Sequence[Row]) -> bool:
    """Whether some column of `rows` holds mostly numbers or dates."""
    return any(_mostly(_VALUE, list(column)) for column in zip_longest(*rows, fillvalue=""))


def looks_like_data(header: Row, below: Sequence[Row]) -> bool:
    """Whether a supposed header is like the rows below it, with values above values and words above words."""
    values = [cell for cell in header if _VALUE.fullmatch(cell)]
    if values == [str(position) for position in range(max(2, len(values)))]:
        return False  # 0, 1, 2… are the names that pandas gives
    rows = [row for row in below if any(row) and row != header and len(row) >= len(header)]
    columns = [(cell, [row[at] for row in rows]) for at, cell in enumerate(header) if cell]
    words = [(cell, column) for cell, column in columns if not _VALUE.fullmatch(cell)]
    if (values or len(words) > 1) and all(word in column for word, column in words):
        return True
    if not rows or any(word not in column and _is_predictable(column) for word, column in words):
        return False
    # Numbers are names when they are years or dates above other values, or a series such as wavelengths.
    numbered = [(cell, column) for cell, column in columns if cell in values]
    are_periods = all(_PERIOD.fullmatch(cell) and not _mostly(_PERIOD, column) for cell, column in numbered)
    return not (are_periods or _is_progression(values))


def _is_progression(values: Row) -> bool:
    """Whether numbers rise in even steps, or for too long to be chance."""
    steps = np.diff([float(value) for value in values if re.fullmatch(r"\d+\.?\d*", value)])
    if len(steps) < 2 or min(steps) <= 0:
        return False
    return len(steps) > 6 or bool(np.ptp(steps) < 1e-9)


def _any_value(cells: Row) -> bool:
    return any(map(_VALUE.fullmatch, cells))


def _is_predictable(column: Row) -> bool:
    """Whether a new word would be a surprise: among values, or among words that all come several times."""
    return _mostly(_VALUE, column) or (len(column) >= 10 and min(Counter(column).values()) > 2)


def _mostly(pattern: re.Pattern[str], column: Row) -> bool:
    return sum(bool(pattern.fullmatch(cell)) for cell in column) > sum(map(bool, column)) / 2
