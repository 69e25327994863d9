"""Opening a table, and the rows of text files and workbooks."""

import csv
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from os import PathLike
from pathlib import Path

import charset_normalizer

from pyrobcnn.data.names import quote
from pyrobcnn.data.parquet import is_parquet
from pyrobcnn.data.tables.layout import Rows, find_delimiter
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.rows import sheet_of_rows
from pyrobcnn.data.tables.sheet import Sheet
from pyrobcnn.data.tables.typed import Frame, frame_sheet, parquet_sheet
from pyrobcnn.messages import option, warn

Table = str | PathLike[str] | Frame  # the path "-" is standard input
# With more code pages to choose from, Western text is misread.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_FIX = "Save it as CSV in UTF-8, or name its encoding with " + option("encoding") + "."


def open_sheet(table: Table, options: ReadOptions, *, keep_empty: bool) -> Sheet:
    """`keep_empty` keeps the rows of a text file or a workbook that hold nothing."""
    if not isinstance(table, str | PathLike):
        return frame_sheet(table, options)
    if is_parquet(path := Path(table)):
        return parquet_sheet(path, options)
    piped = str(path) == "-"
    if not (piped or path.exists()):
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    origin = "standard input" if piped else str(path)
    data = _unpack(origin, sys.stdin.buffer.read() if piped else path.read_bytes())
    if data.startswith((b"\xd0\xcf\x11\xe0", b"PAR1\x15")):
        raise ValueError(f"{origin} is an old or locked Excel workbook, or packed Parquet. Save it as CSV.")
    if data.startswith(b"PK\x03\x04"):
        return sheet_of_rows(origin, _excel_rows(origin, data, options), "", options, keep_empty)
    return sheet_of_rows(origin, *_text_rows(origin, data, options), options, keep_empty)


def _unpack(origin: str, data: bytes) -> bytes:
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{origin} is a damaged gzip file ({error}). Compress or copy it again.") from None


def _text_rows(origin: str, data: bytes, options: ReadOptions) -> tuple[Rows, str]:
    """The rows, and the delimiter between their cells."""
    lines = _lines(origin, data, options.encoding or _encoding(origin, data))
    sample = list(islice(lines, 200))
    delimiter = options.delimiter or find_delimiter(sample)
    padded = any(re.search(re.escape(delimiter) + ' +"', line) for line in sample) or delimiter == " "
    return _csv_rows(origin, chain(sample, lines), delimiter, padded), delimiter


def _encoding(origin: str, data: bytes) -> str:
    # The library scores prose. A table is messier than that, and one with a real minus scores best as cp1252.
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0)
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None:
        raise ValueError(f"{origin} is not text in a known encoding. " + _FIX)
    if match.encoding == "cp1252" and (odd := re.search(r"[^\x00-\x7f]", text := str(match))):
        words = quote(text[max(0, odd.start() - 10) : odd.end() + 10])
        warn(f"{origin} was read as cp1252. Does {words} look wrong? " + _FIX)
    return match.encoding


def _lines(origin: str, data: bytes, encoding: str) -> Iterator[str]:
    try:  # each of several joined files may start with a byte-order mark
        for line in io.TextIOWrapper(io.BytesIO(data), encoding, newline=""):
            yield line.lstrip("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"{origin} is not {encoding} text ({error}). " + _FIX) from None


def _csv_rows(origin: str, lines: Iterator[str], delimiter: str, padded: bool) -> Rows:
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True), 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{origin}, line {line} is not valid CSV ({error}). Look for a quote that is never "
            'closed; a quote inside a quoted cell is written twice, as "".'
        ) from None


def _excel_rows(origin: str, data: bytes, options: ReadOptions) -> Rows:
    """Of the first visible sheet that holds anything."""
    import openpyxl  # slow to import, and seldom needed

    try:
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        for sheet in book:
            sheet.reset_dimensions()  # some programs state the size wrongly
        filled = [sheet for sheet in book if sheet.sheet_state == "visible" and any(map(any, sheet.values))]
        for line, row in enumerate(filled[0].iter_rows() if filled else [], 1):
            yield line, [_excel_text(cell.value, cell.number_format, options.decimal or ".") for cell in row]
    except Exception as error:  # damage shows as errors of zip, of XML or of look-up
        raise ValueError(f"{origin} cannot be read as an Excel workbook ({error}). Save it as CSV.") from None
    if len(filled) > 1:
        warn(f"{origin} has {len(filled)} sheets. Only {filled[0].title!r} is read.")


def _excel_text(value: object, number_format: str, mark: str) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).removesuffix(" 00:00:00")
    if number_format.endswith("%"):  # as it is shown, and as it would be exported
        return f"{value * 100:.15g}%".replace(".", mark)
    digits = len(number_format) if re.fullmatch("0+", number_format) else 0  # 00000 shows 2134 as 02134
    return str(value).zfill(digits).replace(".", mark)
