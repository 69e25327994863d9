"""CSV and TSV files."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from pyrobcnn.data.names import listing
from pyrobcnn.data.tables.encoding import detect_encoding
from pyrobcnn.data.tables.layout import Row, find_delimiter, find_header, looks_like_data, split
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.sheet import Block, Sheet
from pyrobcnn.messages import option

_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 250_000
_TOTALS = re.compile(r"((grand )?totals?|sum|average):?", re.IGNORECASE)


class TextSheet(Sheet):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self._encoding = options.encoding or detect_encoding(path)
        lines = self._sample()
        self._delimiter = options.delimiter or find_delimiter(lines)
        rows = split(lines, self._delimiter)
        header = find_header(rows)
        if header is None:
            raise ValueError(f"{path} is empty. It needs a row of column names, and rows of data below.")
        if looks_like_data(rows[header], rows[header + 1 :]):
            raise ValueError(
                f"{path} has no header: its first row holds values ({listing(rows[header], 4)}). "
                "Add a row that names each column."
            )
        self._first_row = header + 1
        super().__init__(path, rows[header], options, expects_point=self._delimiter == ",")

    def blocks(self, positions: Sequence[int], num_rows: int, *, keep_empty: bool) -> Iterator[Block]:
        rows = self._rows(keep_empty)
        while block := list(islice(rows, num_rows)):
            lines, cells = zip(*block, strict=True)
            columns = list(zip(*cells, strict=True))
            yield [pa.array(columns[position], pa.large_string()) for position in positions], np.array(lines)

    def _rows(self, keep_empty: bool) -> Iterator[tuple[int, Row]]:
        """Rows as wide as the header. Empty ones wait for more data, as spreadsheets end with spare ones."""
        width = len(self.names)
        waiting = range(0)  # their lines
        last: Row = []
        for line, row in islice(self._records(), self._first_row, None):
            if "".join(row).strip() or (keep_empty and len(row) == width == 1):  # a quoted "" is meant
                if waiting:
                    yield from ((empty, [""] * width) for empty in waiting)
                    waiting = range(0)
                last = row if len(row) == width else self._fit(line, row)
                yield line, last
            elif keep_empty and (len(row) > 1 or width == 1):  # a blank line is a row only in one column
                waiting = range(waiting.start, waiting.stop + 1) if waiting else range(line, line + 1)
        if waiting and width > 1:
            message = f"{self.path}: the empty rows below the data, from line {waiting[0]} on, are left out."
            self.warn("empty rows at the end", message)
        self._check_for_totals(last)

    def _check_for_totals(self, last: Row) -> None:
        if _TOTALS.fullmatch(word := next(filter(None, last), "").strip()):
            message = f"The last row of {self.path} starts with {word!r}. If it is not data, remove it."
            self.warn("totals", message)

    def _fit(self, line: int, row: Row) -> Row:
        """A row may differ from the header only by empty cells at the end."""
        width = len(self.names)
        if any(self.names[len(row) :]) or "".join(row[width:]).strip():
            raise ValueError(
                f"{self.path}, line {line} has {len(row)} cell(s), but the header has {width}: "
                f"{listing(row, 6)}. Complete or remove the line, put quotes around cells that hold "
                f"{self._delimiter!r}, or pass " + option("delimiter") + " if that is the wrong one."
            )
        return row[:width] + [""] * (width - len(row))

    def _records(self) -> Iterator[tuple[int, Row]]:
        reader = csv.reader(self._lines(), delimiter=self._delimiter, skipinitialspace=True, strict=True)
        line = 1
        try:
            for row in reader:
                yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{self.path}, line {line} is not valid CSV ({error}). Look for a quote that is never "
                'closed; a quote inside a quoted cell is written twice, as "".'
            ) from None

    def _sample(self) -> list[str]:
        """The first lines, and fewer of them when they are very long."""
        lines, size = [], 0
        for line in islice(self._lines(), _SAMPLE_LINES):
            lines.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS and len(lines) >= 10:
                break
        return lines

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._encoding, newline="") as file:
                yield file.readline().lstrip("\ufeff")
                yield from file
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} is not {self._encoding} text ({error}). "
                "Pass the right " + option("encoding") + ", or save it as UTF-8."
            ) from None
