"""Opening a table, whatever it is stored in."""

import gzip
import sys
import zlib
from os import PathLike
from pathlib import Path

from pyrobcnn.data.parquet import is_parquet
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.rows import sheet_of_rows
from pyrobcnn.data.tables.sheet import Sheet
from pyrobcnn.data.tables.text import text_rows
from pyrobcnn.data.tables.totals import without_totals
from pyrobcnn.data.tables.typed import Frame, frame_sheet, parquet_sheet
from pyrobcnn.data.tables.workbook import workbook_rows

Table = str | PathLike[str] | Frame  # the path "-" is standard input


def open_sheet(table: Table, options: ReadOptions, *, keep_empty: bool) -> Sheet:
    """Read a table into named columns. Of a file, the rows of totals are left out.

    Args:
        table: A DataFrame, or the path of a text file, a workbook or a Parquet file.
        options: What the file does not show about how it is written.
        keep_empty: Keep empty rows and subtotals among the data, so that every row keeps its position.
    """
    if not isinstance(table, str | PathLike):
        return frame_sheet(table, options)
    sheet = _file_sheet(Path(table), options, keep_empty)
    return without_totals(sheet, keep_subtotals=keep_empty)


def _file_sheet(path: Path, options: ReadOptions, keep_empty: bool) -> Sheet:
    if is_parquet(path):
        return parquet_sheet(path, options)
    piped = str(path) == "-"
    if not (piped or path.exists()):
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    origin = "standard input" if piped else str(path)
    data = _unpack(origin, sys.stdin.buffer.read() if piped else path.read_bytes())
    if data.startswith((b"\xd0\xcf\x11\xe0", b"PAR1\x15")):
        raise ValueError(f"{origin} is an old or locked Excel workbook, or packed Parquet. Save it as CSV.")
    if data.startswith(b"PK\x03\x04"):
        rows = workbook_rows(origin, data, options.decimal or ".")
        return sheet_of_rows(origin, rows, "", options, keep_empty)
    rows, delimiter = text_rows(origin, data, options)
    return sheet_of_rows(origin, rows, delimiter, options, keep_empty)


def _unpack(origin: str, data: bytes) -> bytes:
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{origin} is a damaged gzip file ({error}). Compress or copy it again.") from None
