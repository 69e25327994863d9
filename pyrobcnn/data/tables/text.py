"""The rows of a delimited text file."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice

import chardet

from pyrobcnn.data.names import quote
from pyrobcnn.data.tables.layout import SAMPLE_ROWS, NumberedRows, find_delimiter
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.messages import option, warn

# With more code pages to choose from, Western text is misread.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()  # noqa: SIM905
_FIX = "Save it as CSV in UTF-8, or name its encoding with " + option("encoding") + "."


def text_rows(origin: str, data: bytes, options: ReadOptions) -> tuple[NumberedRows, str]:
    """The rows in the bytes of a file, and the delimiter between their cells. Messages call it `origin`."""
    lines = _lines(origin, data, options.encoding or _encoding(origin, data))
    sample = list(islice(lines, SAMPLE_ROWS))
    delimiter = options.delimiter or find_delimiter(sample)
    has_spaced_quotes = any(re.search(re.escape(delimiter) + ' +"', line) for line in sample)
    padded = has_spaced_quotes or delimiter == " "
    return _csv_rows(origin, chain(sample, lines), delimiter, padded), delimiter


def _encoding(origin: str, data: bytes) -> str:
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(f"{origin} is not text in a known encoding. " + _FIX)
    odd = re.search(rb"[\x80-\xff]", data) if encoding == "Windows-1252" else None
    if odd:
        words = data[max(0, odd.start() - 10) : odd.end() + 10].decode(encoding, "replace")
        warn(f"{origin} was read as cp1252. Does {quote(words)} look wrong? " + _FIX)
    return encoding


def _lines(origin: str, data: bytes, encoding: str) -> Iterator[str]:
    try:  # each of several joined files may start with a byte-order mark
        for line in io.TextIOWrapper(io.BytesIO(data), encoding, newline=""):
            yield line.lstrip("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"{origin} is not {encoding} text ({error}). " + _FIX) from None


def _csv_rows(origin: str, lines: Iterator[str], delimiter: str, padded: bool) -> NumberedRows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{origin}, line {line} is not valid CSV ({error}). Look for a quote that is never "
            'closed; a quote inside a quoted cell is written twice, as "".'
        ) from None
