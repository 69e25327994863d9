"""Writing CSV that a spreadsheet can open safely."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]], kept: int = 0) -> None:
    """Text that a spreadsheet would run gets a leading apostrophe, except in the last `kept` columns."""
    line, own = io.StringIO(), len(header) - kept
    writer = csv.writer(line)  # only with its own line end, "\r\n", does it quote cells that hold either
    for row in chain([header], rows):
        writer.writerow([*map(_as_text, row[:own]), *row[own:]])
        file.write(line.getvalue()[:-2] + "\n")
        line.seek(0)
        line.truncate()


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell
