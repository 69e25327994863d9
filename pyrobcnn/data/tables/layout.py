"""Finding the delimiter and the header among the first lines of a text table."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

Row = list[str]

_DELIMITERS = "\t;|,"  # the comma loses ties, because it is also a decimal mark
_VALUE = re.compile(r"[-+.]?\d[-\d.,:/ T]*([eE][-+]?\d+)?")


def find_delimiter(lines: Sequence[str]) -> str:
    """The delimiter that splits the most lines into the same number of cells."""
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', lines[0], re.IGNORECASE)):
        return declared[1]
    filled = [line.strip() for line in lines if line.strip()]
    if _is_one_column(filled):
        return ";" if any("," in line for line in filled) else ","  # any commas are inside its numbers
    agreement = {delimiter: _agreement(split(filled, delimiter)) for delimiter in _DELIMITERS}
    return max(agreement, key=agreement.__getitem__) if any(agreement.values()) else ","


def _is_one_column(lines: Sequence[str]) -> bool:
    """Whether delimiters turn up only in lines that are one value, so that no line can be a wider header."""
    delimited = [line for line in lines if any(delimiter in line for delimiter in _DELIMITERS)]
    return delimited[:1] != lines[:1] and all(map(_VALUE.fullmatch, delimited))


def split(lines: Sequence[str], delimiter: str) -> list[Row]:
    rows = []
    with suppress(csv.Error):  # reported with its line when the table itself is read
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            rows.append([cell.strip() for cell in row])
    return rows


def _agreement(rows: Sequence[Row]) -> int:
    widths = Counter(map(len, rows))
    most = max((count for width, count in widths.items() if width > 1), default=0)
    return most if most >= min(widths[1], len(rows) / 4) else 0


def find_header(rows: Sequence[Row]) -> int | None:
    """The position of the header, below any title or export details. None if every row is empty."""
    filled = [position for position, row in enumerate(rows) if any(row)]
    if not filled:
        return None
    extents = Counter(_extent(rows[position]) for position in filled[len(filled) // 2 :])
    width = max(extents, key=lambda extent: (extents[extent], extent > 1, -extent))
    candidates = [
        position for position in filled if not _is_title(rows[position], width, len(rows[filled[-1]]))
    ]
    first = candidates[0] if candidates else filled[0]
    return _below_details(rows, first) if width == 2 else first


def _extent(row: Row) -> int:
    return max(position for position, cell in enumerate(row) if cell) + 1


def _is_title(row: Row, width: int, num_cells: int) -> bool:
    if row[0].lower().startswith("sep=") or (row[0].startswith("#") and len(row) != num_cells):
        return True
    count = sum(map(bool, row)) + (not row[0])  # an index column has no name
    return count < width and count <= max(2, width / 2)


def _below_details(rows: Sequence[Row], first: int) -> int:
    """Details such as "Author,Ada" are as wide as a two-column table; a blank row sets them apart."""
    for position in range(first + 2, min(first + 20, len(rows) - 1)):
        row, below = rows[position], rows[position + 1]
        if not any(rows[position - 1]) and sum(map(bool, row)) == 2 and row != rows[first]:
            above = rows[first : position - 1]
            is_header = not any(map(_VALUE.fullmatch, row)) and any(map(_VALUE.fullmatch, below))
            return position if is_header and not any(r and _VALUE.fullmatch(r[0]) for r in above) else first
    return first


def looks_like_data(header: Row, below: Sequence[Row]) -> bool:
    """Whether a supposed header holds only numbers, and words that come again in their columns."""
    numbers = [cell for cell in header if _VALUE.fullmatch(cell)]
    if not numbers or numbers == [str(position) for position in range(max(2, len(numbers)))]:
        return False  # 0, 1, 2… are the names that pandas gives
    words = [(position, cell) for position, cell in enumerate(header) if cell and not _VALUE.fullmatch(cell)]
    return all(any(row[position : position + 1] == [word] for row in below) for position, word in words)
