"""The time of day and the time zone that may follow a date."""

import zoneinfo
from collections import defaultdict
from datetime import datetime
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from pyrobcnn.data.tables.sheet import Cells

_TIME = (
    r"(?:T|:|,? +(?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"(?: ?(?P<half>[AaPp])\.?[Mm]\.?)?"
    r"(?: ?(?P<zone>[A-Z]{1,5}))?(?: ?(?P<offset>[-+]\d\d?(?::?\d\d)?))?(?: \(.*\))?"
)
_ZONE_ALONE = r"^([^:]*\d) (UTC|[A-Z]{1,2}[DEMS]T)$"
_AMERICAN_ZONES = ("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles")


class Zones(NamedTuple):
    """Of N cells."""

    offsets: np.ndarray  # the seconds by which each is ahead of UTC
    is_given: np.ndarray  # whether the cell has a zone at all
    is_utc: np.ndarray  # by name, as no local clock is


def without_times(text: pa.Array) -> pa.Array:
    """Each text without its time of day and its zone."""
    return pc.replace_substring_regex(_with_midnight(text), _TIME, "", max_replacements=1)


def read_times(cells: Cells) -> np.ndarray:
    """The seconds [N] from the midnight in UTC that begins each cell's date. With no zone, a time is UTC."""
    parts = pc.extract_regex(_with_midnight(cells.text), _TIME)
    hour, minute, second, half, _, _ = (part.fill_null("") for part in parts.flatten())
    hours = _floats(hour)
    minutes = _floats(minute)
    seconds = _floats(second)
    has_half = np.asarray(pc.not_equal(half, ""))
    is_afternoon = np.asarray(pc.equal(pc.ascii_lower(half), "p"))
    cells.refuse(
        (hours > 23) | (minutes > 59) | (seconds > 60), "has a time that does not exist. Correct it."
    )
    hours = np.where(has_half & (hours <= 12), hours % 12 + 12 * is_afternoon, hours)

    return 3600 * hours + 60 * minutes + seconds - read_zones(cells).offsets


def read_zones(cells: Cells) -> Zones:
    """The time zone that each cell is written in."""
    *_, zone, offset = (
        part.fill_null("") for part in pc.extract_regex(_with_midnight(cells.text), _TIME).flatten()
    )
    zones = pc.if_else(pc.equal(offset, ""), zone, offset).dictionary_encode()
    names = np.array(zones.dictionary.to_pylist())
    positions = zones.indices.to_numpy()
    offsets = np.array([_offset(str(name)) for name in names])[positions]
    problem = "has a time zone that is unknown or has several meanings. Write its offset, such as +05:30."
    cells.refuse(np.isnan(offsets), problem)
    return Zones(offsets, (names != "")[positions], np.isin(names, ("Z", "UT", "UTC"))[positions])


def _with_midnight(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, _ZONE_ALONE, r"\1 00:00 \2")


def _floats(text: pa.Array) -> np.ndarray:
    """An empty text is 0."""
    return np.asarray(pc.replace_substring(pc.ascii_lpad(text, 1, "0"), ",", ".").cast(pa.float64()))


def _offset(zone: str) -> float:
    """The seconds by which a zone, such as CEST or +02:00, is ahead of UTC. NaN if that is not known."""
    if zone in ("", "Z", "UT", "UTC", "GMT"):
        return 0.0
    if zone.isalpha():
        return _abbreviations().get(zone, np.nan)
    try:
        ahead = parser.parse(f"00:00 {zone}").utcoffset()
    except ValueError:
        return np.nan
    return np.nan if ahead is None else ahead.total_seconds()


@cache
def _abbreviations() -> dict[str, float]:
    """Those of the tz database that have one meaning, and the American ones, as in e-mail headers."""
    meanings = defaultdict[str, set[float]](set)
    american = dict[str, float]()
    for key in zoneinfo.available_timezones():
        for month in (1, 7):
            moment = datetime(2024, month, 1, tzinfo=zoneinfo.ZoneInfo(key))
            name = moment.strftime("%Z")
            ahead = (moment.replace(tzinfo=zoneinfo.ZoneInfo("UTC")) - moment).total_seconds()
            meanings[name].add(ahead)
            if key in _AMERICAN_ZONES:
                american[name] = ahead
    return {name: min(offsets) for name, offsets in meanings.items() if len(offsets) == 1} | american
