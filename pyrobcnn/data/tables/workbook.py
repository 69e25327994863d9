"""The rows of an Excel workbook, as a spreadsheet shows them."""

import io
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

from pyrobcnn.data.names import listing, quote
from pyrobcnn.data.tables.layout import SAMPLE_ROWS, NumberedRows, Row, find_header, has_values
from pyrobcnn.messages import warn

if TYPE_CHECKING:
    from openpyxl.worksheet.cell_range import CellRange
    from openpyxl.worksheet.worksheet import Worksheet

# openpyxl's streaming mode gives neither of these, and its other mode holds every cell in memory.
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_UNCALCULATED = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>')
_FORMAT_LITERAL = re.compile(r'"[^"]*"|\\.')
_FORMAT_LAYOUT = re.compile(r"[_*].|\[[^]]*]")  # padding, colours and conditions
_MOST_COVER_ROWS = 10


class _Refusal(ValueError):
    """The workbook is whole, but cannot be read rightly."""


def workbook_rows(origin: str, data: bytes, mark: str) -> NumberedRows:
    """The rows of the sheet that holds the table. They lack the empty cells at their ends.

    Args:
        origin: What messages call the file.
        data: The bytes of an .xlsx file.
        mark: The decimal mark with which to write its numbers.
    """
    from openpyxl.reader.excel import ExcelReader  # slow to import, and seldom needed
    from openpyxl.worksheet.cell_range import CellRange

    try:
        reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True)
        reader.read()
        sheets = [sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible"]
        samples = {sheet.title: _sample(sheet) for sheet in sheets}
        samples = {title: sample for title, sample in samples.items() if sample}
        if not samples:
            return
        title = _choose_sheet(origin, samples)
        parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
        xml = reader.archive.read(parts[title])
        formula = _UNCALCULATED.search(xml)
        if formula:
            raise _Refusal(
                f"{origin}, cell {formula[1].decode()} has a formula whose value was never saved. "
                "Open the workbook in a spreadsheet program, and save it again."
            )
        merged = [CellRange(cells.decode()) for cells in _MERGED.findall(xml)]
        yield from _fill_merged(_rows(reader.wb[title], mark), merged, samples[title])
    except _Refusal:
        raise
    except Exception as error:  # damage shows as errors of zip, of XML or of look-up
        raise ValueError(f"{origin} cannot be read as an Excel workbook ({error}). Save it as CSV.") from None


def _rows(sheet: "Worksheet", mark: str) -> NumberedRows:
    sheet.reset_dimensions()  # some programs state the size wrongly
    for line, row in enumerate(sheet.iter_rows(), 1):
        yield line, [_shown(cell.value, cell.number_format, mark) for cell in row]


def _sample(sheet: "Worksheet") -> dict[int, Row]:
    """The first rows from the header on, by line. It is empty for an empty sheet."""
    first = [[cell.strip() for cell in row] for _, row in islice(_rows(sheet, "."), SAMPLE_ROWS)]
    top = find_header(first)
    if top is None:
        return {}
    return {line: row for line, row in enumerate(first[top:], top + 1) if any(row)}


def _choose_sheet(origin: str, samples: dict[str, dict[int, Row]]) -> str:
    """The first sheet with a column of numbers or dates, passing over a short one such as a cover."""
    rows = {title: list(sample.values()) for title, sample in samples.items()}
    tables = [title for title in rows if has_values(rows[title][1:])]
    tables = tables or list(rows)
    enough_rows = min(_MOST_COVER_ROWS + 1, max(len(rows[title]) for title in tables))
    chosen = next(title for title in tables if len(rows[title]) >= enough_rows)
    alike = [title for title in rows if rows[title][0] == rows[chosen][0] and rows[title][1:]]
    if len(alike) > 1:
        raise _Refusal(
            f"{origin} has tables with the same columns on the sheets {listing(alike)}. "
            "Join them on one sheet, or hide those that you do not want."
        )
    others = [title for title in rows if title != chosen]
    if others:
        found = f"{origin} has {len(rows)} sheets. Only {quote(chosen)} is read, and not {listing(others)}."
        warn(f"{found} To read another, hide the rest.")
    return chosen


def _fill_merged(rows: NumberedRows, merged: Sequence["CellRange"], sample: dict[int, Row]) -> NumberedRows:
    """Give every cell of a merged range its value. Headings and notes across the table are not spread."""
    header_line = min(sample)
    width = sum(map(bool, sample[header_line]))
    starting = defaultdict(list)
    for cells in merged:
        starting[cells.min_row].append(cells)
    active: list[tuple[CellRange, str]] = []
    for line, row in rows:
        active = [(cells, value) for cells, value in active if cells.max_row >= line]
        active += [(cells, row[cells.min_col - 1]) for cells in starting[line] if cells.min_col <= len(row)]
        for cells, value in active:
            is_heading = cells.min_row <= header_line or cells.size["columns"] >= width
            last = cells.min_col if is_heading else cells.max_col
            row += [""] * (last - len(row))
            row[cells.min_col - 1 : last] = [value] * (last - cells.min_col + 1)
        yield line, row


def _shown(value: object, number_format: str, mark: str) -> str:
    """A cell's text. A number keeps all its digits, and takes its format's percent sign or leading zeros."""
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value).removesuffix(" 00:00:00")
    placeholders, literals = _split_format(number_format)
    if "%" in placeholders:
        text = f"{value * 100:.15g}%"
    elif "%" in literals:
        text = f"{value}%"
    elif re.fullmatch("0+", placeholders) and not literals:
        text = str(value).zfill(len(placeholders))
    else:
        text = str(value)
    return text.replace(".", mark)


@cache
def _split_format(number_format: str) -> tuple[str, str]:
    """The placeholders of a format's first section, and the literal text, whose % does not scale."""
    literals = "".join(_FORMAT_LITERAL.findall(number_format))
    placeholders = _FORMAT_LAYOUT.sub("", _FORMAT_LITERAL.sub("", number_format))
    return placeholders.partition(";")[0], literals
