"""Dates as they are written in tables."""

import re
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
from dateutil import parser

from pyrobcnn.data.tables.sheet import Cells, matching
from pyrobcnn.messages import Message

_MONTH = (
    r"(?i:jan|january|feb|february|mar|march|apr|april|may|june?|july?|aug|august"
    r"|sept?|september|oct|october|nov|november|dec|december)\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_TIME = r"(?:(?:T|,? +)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])? ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)?)?"
_YEAR_LAST = r"(?:\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d-\d\d-\d\d|\d\d\.\d\d\.\d\d)" + _TIME
_DATE = "|".join(
    [
        _YEAR_LAST,
        r"\d{4}[-/.]\d\d?[-/.]\d\d?" + _TIME,
        r"(?:19|20)\d\d-(?:0[1-9]|1[0-2])",
        rf"(?:{_DAY}[- /]{_MONTH}[- /](?:\d\d)?\d\d|{_MONTH}[- ](?:{_DAY},? )?\d{{4}})" + _TIME,
    ]
)
_ABOVE_12 = r"(?:1[3-9]|2\d|3[01])"
_PROOFS = {"day": _ABOVE_12 + r"[-/.].*", "month": rf"\d\d?[-/.]{_ABOVE_12}[-/.].*"}
_ORDER = Message("day_first=True or day_first=False", "--day-first or --month-first")
_EPOCH = datetime(1970, 1, 1)


def is_date(cells: Cells) -> np.ndarray:
    """Which cells have the shape of a date."""
    return matching(cells.text, _DATE)


def read_dates(cells: Cells) -> np.ndarray:
    """The cells as days since 1970 in UTC, with NaN for the empty ones. Anything else is an error."""
    cells.refuse(
        ~is_date(cells) & ~cells.no_quantity,
        "is not a date. Write it like 2024-01-31, empty the cell, or remove the line if it is not data.",
    )
    year_last = matching(cells.text, _YEAR_LAST)
    day_first = bool(year_last.any()) and _day_first(cells, year_last)
    cells.refuse(
        year_last & matching(cells.text, _PROOFS["month" if day_first else "day"]),
        f"is not a date with the {'day' if day_first else 'month'} first, which is how the column is read. "
        "Write all its dates in one order, and check any " + _ORDER + ".",
    )
    texts, positions = cells.distinct
    days = np.array([_days(text, day_first) for text in texts])[positions]
    cells.refuse(
        np.isnan(days) & ~cells.no_quantity, "is not a date that exists. Correct it, or empty the cell."
    )
    return np.where(cells.no_quantity, np.nan, days)


def _day_first(cells: Cells, year_last: np.ndarray) -> bool:
    if cells.sheet.options.day_first is not None:
        return cells.sheet.options.day_first
    cells.refuse(
        matching(cells.text, r"\d\d-\d\d-\d\d" + _TIME),
        "could have the year first or last. Write the year in full, or pass " + _ORDER + ".",
    )
    own, anywhere = cells.sheet.conventions(_orders_shown, cells.position)
    if own or len(anywhere) == 1:
        return "day" in (own or anywhere)
    same = "|".join(rf"0?{number}[-/.]0?{number}[-/.].*" for number in range(1, 13))
    cells.refuse(
        year_last & ~matching(cells.text, same),
        "could have the day or the month first, and the file does not settle which. "
        "Pass " + _ORDER + ", or write dates like 2024-01-31.",
    )
    return True


def _orders_shown(text: pa.Array) -> set[str]:
    dates = text.filter(matching(text, _YEAR_LAST))
    return {order for order, proof in _PROOFS.items() if matching(dates, proof).any()}


def _days(text: str, day_first: bool) -> float:
    try:
        moment = _parse(text, day_first)
        if moment.tzinfo:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
    except (ValueError, OverflowError):
        return np.nan
    return (moment - _EPOCH).total_seconds() / 86_400


def _parse(text: str, day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        pass
    # Left to itself, dateutil rescues 2024-13-01 by swapping, and takes the century from today's date.
    if re.match(r"\d{4}\D(1[3-9]|[2-9]\d)|(3[2-9]|[4-9]\d)\D", text):
        raise ValueError(text)
    text = re.sub(r"^(\d\d?\W+\w+\W+)(\d\d)(?=$|[ ,T])", lambda m: m[1] + _century(m[2]) + m[2], text)
    return parser.parse(text, dayfirst=day_first and not text[:4].isdigit(), default=_EPOCH)


def _century(year: str) -> str:
    return "19" if year >= "69" else "20"
