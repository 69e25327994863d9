"""Spellings that are dates or not by the company they keep, such as 03.2021, 2010/11 and Mar-21."""

import numpy as np
from dateutil.parser import parserinfo

from pyrobcnn.data.tables.days import COMPACT_DATE, DOTTED_MONTH, MONTH_AND_SHORT_YEAR, MONTH_NAME
from pyrobcnn.data.tables.sheet import Cells, matching

_FEWEST_MONTHS = 4


def holds_dotted_months(cells: Cells) -> bool:
    """Whether a column such as 03.2021 or 2021.03 holds months, and not decimals.

    Every decimal in it must be a valid month. A leading zero then settles it, and so do four different
    months of the year, which measurements would not hit by chance. With less, the cells are numbers.
    """
    shapes = DOTTED_MONTH
    if not matching(cells.head(100).text, shapes).any():
        return False
    numbers = cells.where(matching(cells.text, r"[-+]?[\d.,]+"))
    if cells.is_numeric:
        shapes += r"|\d\d?\.(?:19|20)\d"  # a float has lost the last digit of 3.2020
    if not matching(numbers.text, shapes).all():
        return False
    if matching(numbers.text, r"0.*").any():
        return True
    texts, _ = numbers.distinct
    months = {min(text.split("."), key=len) for text in texts}
    is_padded_decimal = matching(numbers.text, r".*00").all()  # 1.2000, 2.2000
    if len(months) >= _FEWEST_MONTHS and not is_padded_decimal:
        return True
    if cells.is_text and len(texts) > 1:
        doubt = "could be a month, but is read as a number. If it is a month, write it like 2021-03."
        numbers.warn(np.ones(len(numbers.values), dtype=bool), doubt)
    return False


def holds_dates_like_numbers(cells: Cells) -> bool:
    """Whether a column that could pass for numbers holds dates, as with 03.2021, 202103 and 2021 Mar."""
    return holds_dotted_months(cells) or _holds_compact_dates(cells) or _holds_years_and_months(cells)


def _holds_compact_dates(cells: Cells) -> bool:
    """Every cell must be a valid date, over several months, which serial numbers would not be."""
    if not matching(cells.head(100).text, COMPACT_DATE).any():
        return False
    filled = cells.where(~cells.no_quantity)
    if not matching(filled.text, COMPACT_DATE).all():
        return False
    texts, _ = filled.distinct
    lengths = set(map(len, texts))
    if lengths == {8}:
        return len({text[:6] for text in texts}) > 1 and len(texts) >= _FEWEST_MONTHS
    years = {text[:4] for text in texts}
    return lengths == {6} and len(years) > 1 and len({text[4:] for text in texts}) >= _FEWEST_MONTHS


def _holds_years_and_months(cells: Cells) -> bool:
    """In 2021 Mar, the month would pass for a unit."""
    shape = rf"\d{{4}} ?(?i:{MONTH_NAME})"
    return bool(
        matching(cells.head(100).text, shape).any()
        and (matching(cells.text, shape) | cells.no_quantity).all()
    )


def holds_seasons(cells: Cells) -> bool:
    """Whether every cell is a year and the next, as in 2010/11, 2011/12 and 2012/13."""
    filled = cells.where(~cells.no_quantity)
    if not matching(filled.text, r"\d{4}[-/]\d\d").all():
        return False
    texts, _ = filled.distinct
    return len(texts) > 1 and all(int(text[5:]) == (int(text[:4]) + 1) % 100 for text in texts)


def check_short_years(cells: Cells, days: np.ndarray) -> None:
    """Refuse two-digit years that the column shows to be misread. `days` [N] is what was read."""
    short = ~matching(cells.text, r".*\d{4}.*") & ~np.isnan(days)
    if not short.any():
        return
    years = 1970 + days / 365.25
    if years[short].min() < 1975:
        problem = "would be in the 2060s, beside dates around 1970. Write the years in full."
        cells.refuse(short & (years > 2063), problem)
    if matching(cells.text, MONTH_AND_SHORT_YEAR)[short].all() and _runs_by_day(cells.where(short)):
        cells.refuse(short, "seems to be a month and a day, with no year. Write it like 2021-03-21.")


def _runs_by_day(cells: Cells) -> bool:
    """Whether cells such as Mar-30, Mar-31 and Apr-01 are in order as days, and not as years."""
    texts, _ = cells.distinct
    names = parserinfo()
    as_days = [(names.month(text[:3]) or 0, int(text[-2:])) for text in texts]
    as_years = [(number, month) for month, number in as_days]
    numbers = {number for _, number in as_days}
    could_be_days = min(numbers) >= 1 and 28 <= max(numbers) <= 31
    return could_be_days and as_days == sorted(as_days) and as_years != sorted(as_years)
