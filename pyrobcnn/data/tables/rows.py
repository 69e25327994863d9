"""From rows of text, with whatever stands above and among them, to named columns."""

from itertools import chain, islice

import numpy as np
import pyarrow as pa

from pyrobcnn.data.names import listing
from pyrobcnn.data.tables.layout import SAMPLE_ROWS, NumberedRows, Row, find_header, looks_like_data
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.sheet import Sheet
from pyrobcnn.messages import Message, option, warn

_HEADER_FIX = Message(
    "Pass header=False to name the columns 1, 2, 3..., or header=True if those are their names.",
    "Pass --no-header to name the columns 1, 2, 3..., or --header if those are their names.",
)


def sheet_of_rows(
    origin: str, rows: NumberedRows, delimiter: str, options: ReadOptions, keep_empty: bool
) -> Sheet:
    """Find the header, and gather the data below it into columns.

    Args:
        origin: What messages call the file.
        rows: All of its rows.
        delimiter: What stood between their cells. It is "" for a workbook, whose rows may end early.
        options: What the file does not show about how it is written.
        keep_empty: Keep the rows among the data that hold nothing.
    """
    names, rows = _split_header(origin, rows, options.header)
    if options.header is not False:
        rows = _without_headers(origin, rows, names)
    rows = _data_rows(origin, rows, len(names), keep_empty)
    lines = list[int]()
    parts = [pa.array([], pa.large_string())]
    while block := list(islice(rows, 1000)):
        lines += [line for line, _ in block]
        texts = [cell for line, row in block for cell in _fit(origin, line, row, names, delimiter)]
        parts.append(pa.array(texts, pa.large_string()))
    cells = pa.concat_arrays(parts)  # row after row
    starts = np.arange(len(lines)) * len(names)
    expects_point = delimiter == "" or (delimiter == "," and len(names) > 1)
    return Sheet(
        origin,
        names,
        lambda at: cells.take(starts + at),
        np.array(lines),
        options,
        expects_point=expects_point,
    )


def _split_header(origin: str, rows: NumberedRows, header: bool | None) -> tuple[Row, NumberedRows]:
    """The columns' names, and the rows below them."""
    first = list(islice(rows, SAMPLE_ROWS))
    sample = [[cell.strip() for cell in row] for _, row in first]
    top = find_header(sample)
    if top is None:
        raise ValueError(f"{origin} is empty. It needs a row of column names, and rows of data below.")
    if header is False:
        width = max(map(len, sample[top:]))
        return [str(at + 1) for at in range(width)], chain(first[top:], rows)
    if header is None and looks_like_data(sample[top], sample[top + 1 :]):
        values = listing(sample[top], 4)
        raise ValueError(f"{origin} seems to have no header: its first row holds {values}. " + _HEADER_FIX)
    return sample[top], chain(first[top + 1 :], rows)


def _without_headers(origin: str, rows: NumberedRows, names: Row) -> NumberedRows:
    """Files that were joined repeat their header."""
    header = [name.lower() for name in names if name]
    repeats = []
    for line, row in rows:
        first_cell = next(filter(None, row), "").strip().lower()
        if len(header) < 2 or first_cell not in header:  # a quick test
            yield line, row
            continue
        words = [cell.strip().lower() for cell in row if cell.strip()]
        if set(words) != set(header):
            yield line, row
        elif words == header:
            repeats.append(line)
        else:
            raise ValueError(f"{origin}, line {line} is the header in another order. Put all parts in one.")
    if repeats:
        warn(f"{origin} repeats its header, first on line {repeats[0]}. Such lines are left out.")


def _data_rows(origin: str, rows: NumberedRows, width: int, keep_empty: bool) -> NumberedRows:
    """Empty rows wait for more data, as spreadsheets end with spare ones."""
    waiting = list[int]()
    for line, row in rows:
        if "".join(row).strip() or (keep_empty and len(row) == width == 1):  # a quoted "" is meant
            yield from ((empty, [""] * width) for empty in waiting)
            waiting = []
            yield line, row
        elif keep_empty and (len(row) > 1 or width == 1):  # a blank line is a row only in one column
            waiting.append(line)
    if waiting and width > 1:
        warn(f"{origin}: the empty rows below the data, from line {waiting[0]} on, are left out.")


def _fit(origin: str, line: int, row: Row, names: Row, delimiter: str) -> Row:
    """A row may differ from the header only by empty cells at the end."""
    width = len(names)
    if len(row) == width:
        return row
    is_short = delimiter and any(names[len(row) :])
    is_long = "".join(row[width:]).strip()
    if is_short or is_long:
        fix = f", put quotes around cells that hold {delimiter!r}, or pass " + option("delimiter")
        found = f"{origin}, line {line} has {len(row)} cell(s), but the header has {width}: {listing(row, 6)}"
        raise ValueError(f"{found}. Correct or remove the line" + (fix if delimiter else "") + ".")
    return row[:width] + [""] * (width - len(row))
