"""Working out a text file's encoding."""

import codecs
import re
import warnings
from itertools import islice
from pathlib import Path

import charset_normalizer

from pyrobcnn.data.names import quote
from pyrobcnn.messages import option

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save the table as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the table as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
}
_WINDOWS_PAGES = [
    "cp1252",
    "cp1250",
    "cp1251",
    "cp1253",
    "cp1255",
    "cp1256",
    "cp932",
    "gbk",
    "cp949",
    "cp950",
]


def detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise ValueError(f"{path} is {what}.")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 8:  # in UTF-16, half of each ASCII character is a zero byte
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8" if _is_utf8(path) else _guess_code_page(path)


def _is_utf8(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            while file.read(1 << 20):
                pass
    except UnicodeDecodeError:
        return False
    return True


def _guess_code_page(path: Path) -> str:
    """No code page can be told for certain, so the warning shows a word for the user to check."""
    with path.open(encoding="latin-1") as file:
        sample = "".join(islice((line for line in file if not line.isascii()), 500)).encode("latin-1")
    encoding = _likeliest_page(sample)
    word = re.search(r"\w{0,20}[^\x00-\x7f]\w*", sample.decode(encoding or "ascii", errors="replace"))
    if encoding is None or word is None:
        raise ValueError(
            f"{path} is not text in a known encoding. Save it as CSV in UTF-8, or pass "
            + option("encoding")
            + "."
        )
    warnings.warn(
        f"{path} is not UTF-8, and was read as {encoding}. If {quote(word[0])} looks wrong, pass "
        + option("encoding")
        + ".",
        stacklevel=2,
    )
    return encoding


def _likeliest_page(sample: bytes) -> str | None:
    western = None if re.search(rb"[\x81\x8d\x8f\x90\x9d]", sample) else "cp1252"  # bytes it leaves undefined
    # Statistics fail on a few accented words, and those are far more often Western than anything else.
    if western and not re.search(rb"[\x80-\xff]{3}", sample):
        return western
    best = charset_normalizer.from_bytes(sample, cp_isolation=_WINDOWS_PAGES).best()
    return best.encoding if best else western
