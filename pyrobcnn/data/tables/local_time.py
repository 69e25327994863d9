"""A series keeps the time on the local clock, which its daily and weekly patterns follow."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyrobcnn.data.tables.sheet import Cells
from pyrobcnn.data.tables.times import read_zones

DAY = 86_400  # seconds
_CHANGE = 3600  # seconds, by which a clock goes forward or back


def local_clock(cells: Cells, series: np.ndarray) -> tuple[list[float], str]:
    """The clock that a column of dates is written in.

    Args:
        cells: The dates.
        series: Which series each belongs to, [N]. They may be in different zones.

    Returns:
        Its offsets from UTC, with that of the last cell at the end, and the zone's name if the type has it.
        There are no offsets if the dates are in UTC, or if one series' zones are too far apart for one clock.
    """
    distinct, positions = cells.unique()
    offsets, is_given, is_utc = read_zones(distinct)
    if not (is_given & ~is_utc).any():
        return [], ""
    has_zone = is_given[positions]
    offsets = offsets[positions][has_zone]
    series = series[has_zone]
    one_of_each = np.empty(series.max() + 1)
    one_of_each[series] = offsets
    if np.abs(offsets - one_of_each[series]).max() > _CHANGE:
        return [], ""
    latest = float(offsets[-1])
    return [*sorted(set(np.unique(offsets).tolist()) - {latest}), latest], getattr(
        cells.values.type, "tz", ""
    ) or ""


def on_local_clock(cells: Cells, days: np.ndarray, offsets: Sequence[float], zone: str) -> np.ndarray:
    """Move dates from UTC to the clock that `local_clock` described. One with no zone is on it already."""
    own, is_given, is_utc = read_zones(cells)
    if zone:
        return np.where(is_given, from_instants(as_timestamps(days).cast(pa.timestamp("ms", zone))), days)
    gaps = np.abs(own[:, None] - np.array(offsets)).min(1)
    is_foreign = is_given & (gaps > np.where(is_utc, 0, _CHANGE))
    cells.warn(
        is_foreign,
        f"is in another zone than the training data. It is moved to UTC{offsets[-1] / 3600:+g}, which is "
        "an hour out if the clocks have changed since. To be sure, write it in local time.",
    )
    return (DAY * days + np.where(is_foreign, offsets[-1], own)).round(3) / DAY


def as_timestamps(days: np.ndarray) -> pa.Array:
    """Days since 1970 as timestamps with no zone."""
    return pa.array((1000 * DAY * days).round().astype("datetime64[ms]"), from_pandas=True)


def from_instants(instants: pa.Array) -> np.ndarray:
    """Timestamps as days since 1970, on the clock of their zone."""
    local = pc.local_timestamp(instants).cast(pa.int64())
    return local.to_numpy(zero_copy_only=False) / (1000 * DAY)
