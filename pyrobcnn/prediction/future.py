"""The rows that follow each series' last one, for a model that forecasts from time alone."""

from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pyrobcnn import checks
from pyrobcnn.data.names import listing
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.data.tables.columns import Key, Quantity
from pyrobcnn.data.tables.local_time import DAY, as_timestamps, from_instants
from pyrobcnn.messages import Message, warn
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.series.structure import Clock
from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.posterior import Posterior

_ASKING = Message("future()", "--horizon")
_GIVING = Message("Pass predict a frame of your own", "Give a file, in place of --horizon,")


class Future(NamedTuple):
    """The next H rows of each of G series, a series at a time."""

    x: NDArray  # [G × H, Q], encoded
    series: NDArray  # [G × H], in the order of their keys' codes
    time: pa.Array  # timestamps, with the zone if it is known, or numbers
    time_name: str

    def time_texts(self) -> list[str]:
        """As a file would have them. Dates are in ISO 8601, on the local clock."""
        if not pa.types.is_timestamp(self.time.type):
            return [f"{value:.12g}" for value in self.time.to_pylist()]
        local = pc.local_timestamp(self.time).to_numpy()
        unit = next(unit for unit in ("D", "s", "ms") if (local == local.astype(f"datetime64[{unit}]")).all())
        return [text.replace("T", " ") for text in np.datetime_as_string(local, unit).tolist()]  # type: ignore[call-overload]

    def texts(self, encoder: TableEncoder) -> dict[str, list[str]]:
        """The cells of each column, by its name."""
        found = {}
        for start, column in encoder.placed:
            if isinstance(column, Key):
                found[column.name] = [column.levels[code] for code in self.x[:, start].astype(int).tolist()]
            else:
                found[column.name] = self.time_texts()
        return found


def future(predictor: Posterior | Ensemble, horizon: int, *, together: bool = False) -> Future:
    """The periods to come. Raises unless time and the keys are the only inputs.

    Args:
        predictor: A model of series.
        horizon: How many periods.
        together: Have every series start after the table's last time, and not after its own.
    """
    checks.count("horizon", horizon)
    posterior = predictor
    while isinstance(posterior, Ensemble):
        posterior = posterior.members[0]
    model = posterior.model
    encoder = predictor.encoder
    if not isinstance(model, SeriesGP) or not isinstance(encoder, TableEncoder):
        raise ValueError(
            _ASKING
            + " is for a model of series from time alone, and this is a table's model, which needs the "
            "values of all its inputs. " + _GIVING + " that holds them."
        )
    if encoder.width != model.num_inputs:
        raise ValueError(_ASKING + " needs members that were fitted on one table. Ask one of them.")
    placed = dict(encoder.placed)
    column = cast(Quantity, placed[model.columns.time])
    others = [own.name for start, own in placed.items() if start in model.columns.others]
    if others:
        raise ValueError(
            f"The model also takes {listing(others)}, and needs their future values. "
            + _GIVING
            + " that holds those beside the dates."
        )

    panel = model.space.panel
    count = len(panel.lengths) - bool(model.columns.keys)
    times = panel.x[: panel.starts[count], model.columns.time]
    if posterior.units is not None:
        times = (times * posterior.units.x_scale.item() + posterior.units.x_mean.item()).round(8)
    clock = Clock.of(times, panel.owners[: len(times)], is_date=column.kind == "date")
    lasts = times[panel.lasts[:count]]
    if together and np.ptp(lasts) > 0:
        warn(
            "Some series end before the others. So that a total is of one period, all are forecast from the "
            "table's last time on. To leave out those that have stopped, predict on a file of the other rows."
        )
        lasts = np.full_like(lasts, lasts.max())
    if column.kind == "date":
        time = _dates_after(lasts, horizon, clock, np.unique(times), column.zone)
        values = from_instants(time)
    else:
        step = round(clock.step) if (times % 1 == 0).all() else clock.step
        values = (lasts[:, None] + step * np.arange(1, horizon + 1)).ravel()
        time = pa.array(values)
    x = panel.x[panel.lasts[:count]].repeat(horizon, 0)
    x[:, model.columns.time] = values
    return Future(x, np.arange(count).repeat(horizon), time, column.name)


def _dates_after(lasts: NDArray, horizon: int, clock: Clock, known: NDArray, zone: str) -> pa.Array:
    """The dates that follow each of `lasts`, [G], in the manner of the `known` ones. All are local days."""
    distinct, positions = np.unique(lasts, return_inverse=True)
    if clock.in_months:
        days = _months_after(distinct, horizon, int(clock.step), known)
        return _localised(days[positions].ravel(), zone)

    seconds = round(clock.step * DAY, 0 if clock.step * DAY > 1 else 3)
    step = (
        round(clock.step) * DAY if clock.step > 0.99 and abs(clock.step % 1 - 0.5) > 0.49 else seconds
    ) / DAY
    rows = []
    for last in distinct:
        count = horizon
        while True:
            turns = step * np.arange(1, count + 1)
            dates = _localised(last + turns, zone)
            if zone and step < 1:  # hours keep their length when the clocks change
                start = _localised(last[None], zone).cast(pa.int64()).to_numpy() / (1000 * DAY)
                dates = as_timestamps(start + turns).cast(dates.type)
            dates = dates.filter(_is_open(from_instants(dates), known, step) | (count > 1000 * horizon))
            if len(dates) >= horizon:
                break
            count *= 4
        rows.append(dates[:horizon])
    return pa.concat_arrays(rows).take((positions[:, None] * horizon + np.arange(horizon)).ravel())


def _months_after(lasts: NDArray, horizon: int, step: int, known: NDArray) -> NDArray:
    """On the usual day of the month, or on its last, [G, H]."""
    dates = np.floor(known).astype("datetime64[D]")
    day = np.median((dates - dates.astype("datetime64[M]")).astype(int)).astype(int)
    if ((dates + 1).astype("datetime64[M]") > dates.astype("datetime64[M]")).mean() > 0.6:
        day = 30
    last_months = np.floor(lasts).astype("datetime64[D]").astype("datetime64[M]")
    months = last_months[:, None] + step * np.arange(1, horizon + 1)
    days = np.minimum(months.astype("datetime64[D]") + day, (months + 1).astype("datetime64[D]") - 1)
    return days.astype(float) + lasts[:, None] % 1


def _is_open(days: NDArray, known: NDArray, step: float) -> NDArray:
    """Whether the known times ever have those weekdays and times of day. Shops and markets close."""
    is_open = np.ones(len(days), bool)
    span = np.ptp(known)
    if step <= 1 and span >= 18:
        is_open &= np.isin(np.floor(days + 1e-7) % 7, np.floor(known + 1e-7) % 7)
    slots = round(1 / step)
    if step < 1 and span >= 4 and abs(slots * step - 1) < 1e-6:
        taken, counts = np.unique(np.floor(known * slots + 0.25) % slots, return_counts=True)
        is_open &= np.isin(np.floor(days * slots + 0.25) % slots, taken) | (np.median(counts) < 4)
    return is_open


def _localised(days: NDArray, zone: str) -> pa.Array:
    timestamps = as_timestamps(days)
    return (
        pc.assume_timezone(timestamps, zone, ambiguous="latest", nonexistent="latest") if zone else timestamps
    )
