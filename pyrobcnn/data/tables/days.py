"""The day that a text names. dateutil reads it, and is held to what is written."""

import re
from datetime import date, datetime
from functools import lru_cache

from dateutil import parser

MONTH_NAME = "|".join(name for names in parser.parserinfo.MONTHS for name in names)
MONTH_AND_SHORT_YEAR = rf"(?i:{MONTH_NAME})(?:[-/']| ')?\d\d"  # Mar-21
DOTTED_MONTH = r"(?:0?[1-9]|1[0-2])\.(?:19|20)\d\d|(?:19|20)\d\d\.(?:0[1-9]|1[0-2])"  # 03.2021, 2021.03
COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])?"  # 202103, 20210321

_FIRST_OF_MONTH = datetime(2000, 1, 1)


class _Vocabulary(parser.parserinfo):
    HMS = ()  # so that the M of 2021M03 is not minutes

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Two-digit years are 1969–2068, where dateutil would go by today's date."""
        if century_specified or year > 99:
            return year
        return year + (1900 if year >= 69 else 2000)


_PARSER = parser.parser(_Vocabulary())


@lru_cache(maxsize=100_000)
def parse_day(text: str, day_first: bool) -> date | None:
    """The day that `text` names, or the first day of its week, month or quarter.

    Args:
        text: A date with no time and no weekday.
        day_first: The order in a date such as 01/02/2024.

    Returns:
        None if there is no such day, or if the text has no year.
    """
    try:
        if re.fullmatch(r"\d{4}-\d\d-\d\d|\d{4}-?[Ww].*", text):  # dateutil's parser has no ISO weeks
            return date.fromisoformat(text.upper())
        return _parse_strictly(_for_dateutil(text), day_first)
    except (ValueError, OverflowError):
        return None


def _for_dateutil(text: str) -> str:
    """Respell what dateutil would refuse, or take for a day or a decimal."""
    quarter = re.search(r"[Qq](\d)", text)
    if quarter:
        year = text.replace(quarter[0], "").strip("-/ ")
        return f"{year}/{3 * int(quarter[1]) - 2}"
    if re.fullmatch(COMPACT_DATE, text):
        return f"{text[:4]}/{text[4:6]}/{text[6:] or '01'}"
    if re.fullmatch(MONTH_AND_SHORT_YEAR, text):
        month = text[:-2].strip("-/' ")
        return f"1 {month} {text[-2:]}"
    if re.fullmatch(r"\d\d?\.\d{3}", text):  # 3.2020, stored as a float
        text += "0"
    return re.sub(r"(?<=\d)\.(?=\d)", "/", text)


def _parse_strictly(text: str, day_first: bool) -> date | None:
    """dateutil swaps fields to rescue 2024-13-01 and fills in a missing year, so its answer is checked."""
    numbers = re.findall(r"\d+", text)
    fields = ["day", "month"] if day_first else ["month", "day"]
    if re.search(MONTH_NAME, text, re.IGNORECASE):
        fields = ["day"][: len(numbers) - 1]
    elif len(numbers) == 2 or len(numbers[0]) == 4:
        fields = ["month", "day"][: len(numbers) - 1]
    fields = ["year", *fields] if len(numbers[0]) == 4 else [*fields, "year"]
    year = numbers[fields.index("year")]
    if len(year) != 4 and (len(year) != 2 or "day" not in fields):
        return None
    day = _PARSER.parse(text, default=_FIRST_OF_MONTH, dayfirst=fields[0] == "day").date()
    written = dict(zip(fields, map(int, numbers), strict=True))
    is_as_written = all(getattr(day, field) % 100 == number % 100 for field, number in written.items())
    return day if is_as_written else None
