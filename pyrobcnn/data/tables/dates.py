"""Dates as they are written in tables."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
from dateutil import parser

from pyrobcnn.data.tables.sheet import Cells, matching
from pyrobcnn.messages import Message

_MONTH = rf"(?i:{'|'.join(name for names in parser.parserinfo.MONTHS for name in names)})\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_TIME = r"(?:(?:T|,? +)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?)?"
_YEAR_LAST = r"(?:\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d-\d\d-\d\d|\d\d\.\d\d\.\d\d)" + _TIME
_YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}|(?:19|20)\d\d-(?:0[1-9]|1[0-2])"
_NAMED_MONTH = rf"(?:{_DAY}[- /]{_MONTH}[- /](?:\d\d)?\d\d|{_MONTH}[- ](?:{_DAY},? )?\d{{4}}){_TIME}"
_QUARTER = r"(?:19|20)\d\d[- ]?Q[1-4]|Q[1-4][- ](?:19|20)\d\d"
_YEAR_UNCLEAR = r"\d\d-\d\d-\d\d" + _TIME
_ABOVE_12 = r"(?:1[3-9]|2\d|3[01])"
_PROOFS = {"day first": _ABOVE_12 + r"[-/.].*", "month first": rf"\d\d?[-/.]{_ABOVE_12}[-/.].*"}
_ORDER = Message("day_first=True or day_first=False", "--day-first or --month-first")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def is_date(cells: Cells) -> np.ndarray:
    """Which cells have the shape of a date."""
    return matching(cells.text, f"{_YEAR_LAST}|{_YEAR_FIRST}|{_NAMED_MONTH}|{_QUARTER}")


def read_dates(cells: Cells) -> np.ndarray:
    """The cells as days since 1970 in UTC, with NaN for the empty ones. Anything else is an error."""
    fix = "Write it like 2024-01-31, empty the cell, or remove the line if it is not data."
    cells.refuse(~is_date(cells) & ~cells.no_quantity, f"is not a date. {fix}")
    order = "month first" if "month first" in date_conventions(cells) else "day first"
    other = matching(cells.text, _YEAR_LAST) & matching(cells.text, _PROOFS[min(_PROOFS.keys() - {order})])
    problem = f"is not a date with the {order}, which is how the column is read."
    cells.refuse(other, f"{problem} Write all its dates in one order, and check any " + _ORDER + ".")
    texts, positions = cells.distinct
    days = np.array([_days(text, order == "day first") for text in texts])[positions]
    cells.refuse(np.isnan(days) & ~cells.no_quantity, f"is not a date that exists. {fix}")
    return np.where(cells.no_quantity, np.nan, days)


def date_conventions(cells: Cells) -> set[str]:
    """The order of the column's day and month, where it matters; and "year last" if 01-02-03 has it so."""
    sheet, year_last = cells.sheet, matching(cells.text, _YEAR_LAST)
    if not year_last.any():
        return set()
    unclear = matching(cells.text, _YEAR_UNCLEAR)
    year = {"year last"} if unclear.any() else set()
    if sheet.options.day_first is not None:
        return {"day first" if sheet.options.day_first else "month first", *year}
    problem = "could have the year first or last. Write the year in full, or pass " + _ORDER + "."
    cells.refuse(unclear & ("year last" not in sheet.remembered), problem)
    own = _orders_shown(cells.text)
    shown = own or sheet.shown(_orders_shown) or _PROOFS.keys() & sheet.remembered
    if own or len(shown) == 1:
        return {min(shown), *year}
    same = matching(cells.text, "|".join(rf"0?{number}[-/.]0?{number}[-/.].*" for number in range(1, 13)))
    doubt = "could have the day or the month first, and the table does not settle which. Pass "
    cells.refuse(year_last & ~same, doubt + _ORDER + ", or write dates like 2024-01-31.")
    return set()


def _orders_shown(text: pa.Array) -> set[str]:
    dates = text.filter(matching(text, _YEAR_LAST))
    return {order for order, proof in _PROOFS.items() if matching(dates, proof).any()}


def _days(text: str, day_first: bool) -> float:
    try:
        moment = _parse(text, day_first)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds() / 86_400
    except (ValueError, OverflowError):
        return np.nan


def _parse(text: str, day_first: bool) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if re.fullmatch(_QUARTER, text):
        year = re.sub(r"Q\d|\W", "", text)
        return datetime(int(year), 3 * int(text[text.index("Q") + 1]) - 2, 1, tzinfo=UTC)
    # Left to itself, dateutil rescues 2024-13-01 by swapping, and takes the century from today's date.
    if re.match(r"\d{4}\D(1[3-9]|[2-9]\d)|(3[2-9]|[4-9]\d)\D", text):
        raise ValueError(text)
    text = re.sub(r"^(\d\d?\W+\w+\W+)(\d\d)(?=$|[ ,T])", lambda m: f"{m[1]}{19 + (m[2] < '69')}{m[2]}", text)
    return parser.parse(text, dayfirst=day_first and not text[:4].isdigit(), default=_EPOCH)
