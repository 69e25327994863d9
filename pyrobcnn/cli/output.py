"""Writing CSV that a spreadsheet can open safely."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_CURRENCY = r"[A-Z]{0,2}[$¢-¥₠-₿] ?"
_DIGITS = r"[.,]?[0-9][0-9.,'’ \xa0\u202f]*([eE][-+]?[0-9]+)?"
_UNIT = r" ?([%‰$¢-¥₠-₿]|°?[^\W\d_]{0,3})"
_NUMBER = re.compile(f"[-+]({_CURRENCY})?{_DIGITS}{_UNIT}")  # with no operator, call or reference


def write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write the header and then each row as it comes.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. A signed number, such as -1,5 or
    -$5, stays as it is.
    """
    line = io.StringIO()
    writer = csv.writer(line)  # only with its own line end, "\r\n", does it quote cells that hold either
    for row in chain([header], rows):
        writer.writerow(map(_as_text, row))
        file.write(line.getvalue().removesuffix("\r\n") + "\n")
        line.seek(0)
        line.truncate()


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell
