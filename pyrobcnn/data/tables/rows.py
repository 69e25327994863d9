"""From rows of text, with whatever stands above and among them, to named columns."""

import re
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from pyrobcnn.data.names import listing
from pyrobcnn.data.tables.layout import Row, Rows, find_header, looks_like_data
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.sheet import Sheet
from pyrobcnn.messages import Message, option, warn

_TOTALS = re.compile(r"((grand )?totals?|sum|average):?", re.IGNORECASE)
_HEADER_FIX = Message(
    "Pass header=False to name the columns 1, 2, 3..., or header=True if those are their names.",
    "Pass --no-header to name the columns 1, 2, 3..., or --header if those are their names.",
)


def sheet_of_rows(origin: str, rows: Rows, delimiter: str, options: ReadOptions, keep_empty: bool) -> Sheet:
    """Rows with no `delimiter` are a workbook's, which leave out the empty cells at their ends."""
    names, rows = _split_header(origin, rows, options.header)
    rows = rows if options.header is False else _without_headers(origin, rows, names)
    rows = _data_rows(origin, rows, len(names), keep_empty)
    lines, parts = list[int](), [pa.array([], pa.large_string())]
    while block := list(islice(rows, 1000)):
        lines += [line for line, _ in block]
        texts = [cell for line, row in block for cell in _fit(origin, line, row, names, delimiter)]
        parts.append(pa.array(texts, pa.large_string()))
    cells, starts = pa.concat_arrays(parts), np.arange(len(lines)) * len(names)
    point = delimiter == "" or (delimiter == "," and len(names) > 1)
    return Sheet(origin, names, lambda at: cells.take(starts + at), np.array(lines), options, False, point)


def _split_header(origin: str, rows: Rows, header: bool | None) -> tuple[Row, Rows]:
    first = list(islice(rows, 200))
    sample = [[cell.strip() for cell in row] for _, row in first]
    if (top := find_header(sample)) is None:
        raise ValueError(f"{origin} is empty. It needs a row of column names, and rows of data below.")
    if header is False:
        return [str(at + 1) for at in range(max(map(len, sample[top:])))], chain(first[top:], rows)
    if header is None and looks_like_data(sample[top], sample[top + 1 :]):
        values = listing(sample[top], 4)
        raise ValueError(f"{origin} seems to have no header: its first row holds {values}. " + _HEADER_FIX)
    return sample[top], chain(first[top + 1 :], rows)


def _without_headers(origin: str, rows: Rows, names: Row) -> Rows:
    """Files that were joined repeat their header."""
    header, repeats = [name.lower() for name in names if name], []
    for line, row in rows:
        may_be = len(header) > 1 and next(filter(None, row), "").strip().lower() in header  # a quick test
        words = [cell.strip().lower() for cell in row if cell.strip()] if may_be else None
        if words is None or set(words) != set(header):
            yield line, row
        elif words == header:
            repeats.append(line)
        else:
            raise ValueError(f"{origin}, line {line} is the header in another order. Put all parts in one.")
    if repeats:
        warn(f"{origin} repeats its header, first on line {repeats[0]}. Such lines are left out.")


def _data_rows(origin: str, rows: Rows, width: int, keep_empty: bool) -> Rows:
    """Empty rows wait for more data, as spreadsheets end with spare ones."""
    waiting, last = list[int](), list[str]()
    for line, row in rows:
        if "".join(row).strip() or (keep_empty and len(row) == width == 1):  # a quoted "" is meant
            yield from ((empty, [""] * width) for empty in waiting)
            waiting, last = [], row
            yield line, row
        elif keep_empty and (len(row) > 1 or width == 1):  # a blank line is a row only in one column
            waiting.append(line)
    if waiting and width > 1:
        warn(f"{origin}: the empty rows below the data, from line {waiting[0]} on, are left out.")
    if _TOTALS.fullmatch(word := next(filter(None, last), "").strip()):
        warn(f"{origin}: the last row starts with {word!r}. Remove it unless it is data.")


def _fit(origin: str, line: int, row: Row, names: Row, delimiter: str) -> Row:
    """A row may differ from the header only by empty cells at the end."""
    width = len(names)
    if (delimiter and any(names[len(row) :])) or "".join(row[width:]).strip():
        fix = f", put quotes around cells that hold {delimiter!r}, or pass " + option("delimiter")
        found = f"{origin}, line {line} has {len(row)} cell(s), but the header has {width}: {listing(row, 6)}"
        raise ValueError(f"{found}. Correct or remove the line" + (fix if delimiter else "") + ".")
    return row[:width] + [""] * (width - len(row))
