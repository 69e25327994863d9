"""Columns of dates: which cells are dates, and in which order they have the day and the month."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parserinfo

from pyrobcnn.data.tables.days import COMPACT_DATE, MONTH_NAME, parse_day
from pyrobcnn.data.tables.sheet import Cells, matching
from pyrobcnn.data.tables.times import read_times, without_times
from pyrobcnn.messages import Message

# The parser finds a date in nearly any digits, so it is given only texts of these shapes.
_YEAR = r"(?:1[6-9]|20)\d\d"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_YEAR_LAST = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d-\d\d-\d\d|\d\d\.\d\d\.\d\d"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_PERIOD = rf"(?i:{_YEAR}(?:[-/.m]{_MONTH}|[- ]?q[1-4]|-?w\d\d(?:-?\d)?)|(?:{_MONTH}[-/.]|q[1-4][-/ ]){_YEAR})"
_FLOAT_MONTH = rf"{_MONTH}\.(?:19|20)\d"
_NAMED_MONTH = rf"(?i:(?:[-\d ./]|st|nd|rd|th|of)*(?:{MONTH_NAME})(?:[-\d ./,']|st|nd|rd|th)*)"
_WEEKDAY = "|".join(name for names in parserinfo.WEEKDAYS for name in names)

_ABOVE_12 = r"(?:1[3-9]|2\d|3[01])"
_PROOFS = {"day first": _ABOVE_12 + r"[-/.].*", "month first": rf"\d\d?[-/.]{_ABOVE_12}[-/.].*"}
_ORDER = Message("day_first=True or day_first=False", "--day-first or --month-first")
_EPOCH = date(1970, 1, 1)


def is_date(cells: Cells) -> np.ndarray:
    """Which cells are written as dates, whether or not such a day exists. The result is bool [N]."""
    days = _day_texts(cells.text)
    dated = matching(days, f"{_YEAR_LAST}|{_YEAR_FIRST}|{_PERIOD}")
    if cells.is_numeric:
        dated = dated | matching(days, _FLOAT_MONTH)
    # A month's name makes a date only beside a year: not in May, 5 May or the code MAR5012.
    named = matching(days, _NAMED_MONTH)
    has_full_year = matching(days, rf"(?:.*\D)?{_YEAR}(?:\D.*)?")
    has_short_number = matching(days, r"(?:.*\D)?\d\d?(?:\D.*)?")
    parsed = _parse_all(days, named & ~has_full_year & has_short_number, day_first=True)
    return dated | (named & has_full_year) | ~np.isnan(parsed)


def read_dates(cells: Cells) -> np.ndarray:
    """The cells as days since 1970 in UTC, float64 [N], with NaN for the empty ones.

    A week, a month or a quarter is its first day. Anything that is not a date is an error.
    """
    fix = "Write it like 2024-01-31, empty the cell, or remove the line if it is not data."
    filled = ~cells.no_quantity
    is_dated = is_date(cells) | matching(cells.text, COMPACT_DATE)
    cells.refuse(filled & ~is_dated, f"is not a date. {fix}")
    texts = _day_texts(cells.text)
    day_first = "month first" not in _conventions(cells, texts)
    order = "day first" if day_first else "month first"
    other_order = "month first" if day_first else "day first"
    problem = f"is not a date with the {order}, which is how the column is read."
    cells.refuse(
        matching(texts, _YEAR_LAST) & matching(texts, _PROOFS[other_order]),
        f"{problem} Write all its dates in one order, and check any " + _ORDER + ".",
    )
    days = _parse_all(texts, filled, day_first)
    cells.refuse(filled & np.isnan(days), f"is not a date that exists. {fix}")
    return (86_400 * days + read_times(cells)) / 86_400


def date_conventions(cells: Cells) -> set[str]:
    """What a model remembers of a column of dates.

    That is "day first" or "month first" where the order matters, and "year last" if 01-02-03 has it so. An
    order that neither the options, the table nor the training data settles is an error.
    """
    return _conventions(cells, _day_texts(cells.text))


def _conventions(cells: Cells, days: pa.Array) -> set[str]:
    sheet = cells.sheet
    year_last = matching(days, _YEAR_LAST)
    if not year_last.any():
        return set()
    unclear = matching(days, r"\d\d-\d\d-\d\d")
    year = {"year last"} if unclear.any() else set()
    if sheet.options.day_first is not None:
        return {"day first" if sheet.options.day_first else "month first", *year}
    problem = "could have the year first or last. Write the year in full, or pass " + _ORDER + "."
    cells.refuse(unclear & ("year last" not in sheet.remembered), problem)
    own = _orders_shown(days)
    if own:
        return {min(own), *year}
    elsewhere = sheet.shown(_orders_shown) or _PROOFS.keys() & sheet.remembered
    if len(elsewhere) == 1:
        return elsewhere | year
    same = matching(days, "|".join(rf"0?{number}[-/.]0?{number}[-/.].*" for number in range(1, 13)))
    doubt = "could have the day or the month first, and the table does not settle which. Pass "
    cells.refuse(year_last & ~same, doubt + _ORDER + ", or write dates like 2024-01-31.")
    return set()


def _orders_shown(text: pa.Array) -> set[str]:
    days = _day_texts(text)
    days = days.filter(matching(days, _YEAR_LAST))
    return {order for order, proof in _PROOFS.items() if matching(days, proof).any()}


def _day_texts(text: pa.Array) -> pa.Array:
    """Each text without its weekday, its time and its zone."""
    return pc.replace_substring_regex(without_times(text), rf"^(?i:{_WEEKDAY}|Tues|Thurs?)\.?,? +", "")


def _parse_all(texts: pa.Array, wanted: np.ndarray, day_first: bool) -> np.ndarray:
    """Days since 1970, or NaN. Each distinct text is parsed once."""
    distinct = texts.filter(wanted).dictionary_encode()
    parsed = [parse_day(text, day_first) for text in distinct.dictionary.to_pylist()]
    numbers = np.array([np.nan if day is None else (day - _EPOCH).days for day in parsed])
    days = np.full(len(texts), np.nan)
    days[wanted] = numbers[distinct.indices.to_numpy()]
    return days
