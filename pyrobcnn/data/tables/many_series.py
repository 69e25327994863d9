"""Finding the columns of a long table of series: the time, and the key that tells the series apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from math import prod

import numpy as np

from pyrobcnn.data.names import fold, quote
from pyrobcnn.data.tables.columns import Column, Key, Quantity
from pyrobcnn.data.tables.dates import is_date
from pyrobcnn.data.tables.entities import is_constant_within
from pyrobcnn.data.tables.infer_columns import infer_column
from pyrobcnn.data.tables.infer_dates import holds_dates_like_numbers, holds_seasons
from pyrobcnn.data.tables.numbers import is_number
from pyrobcnn.data.tables.series import mostly_one_step
from pyrobcnn.data.tables.sheet import Cells, matching
from pyrobcnn.messages import option

_LOOKED_AT = 1000  # cells, that show a column's kind
_FEWEST_TIMES = 8
_FEWEST_ROWS = 6  # in a series, on average
_MOST_REPEATS = 0.02  # of the rows, that may share their key and their time with another
_MOST_CANDIDATES = 8
_MOST_KEYS = 3
_TIME_NAMES = ("t", "ds", "time", "date", "step", "period", "year", "quarter", "month", "week", "day", "hour")


@dataclass(frozen=True)
class Roles:
    """What the inputs are, by their positions in the sheet. By default they are just inputs."""

    time: int | None = None
    keys: Sequence[int] = ()
    columns: Mapping[int, Column] = field(
        default_factory=dict
    )  # the time, and all that is constant in a series
    series: np.ndarray | None = None  # of each row
    is_regular: bool = False  # whether the rows come a step apart, as those of series do


def find_roles(inputs: Mapping[int, Cells], group: Sequence[int], time: int | None) -> Roles:
    """Take the columns that the user named, and find the others where the table shows them.

    Unaided, it finds a key if the dates repeat, if some columns of text or whole numbers make each row
    unique, and if the series that they give are long and regular enough. A lone series needs no roles.

    Args:
        inputs: The columns, by position.
        group: The positions of the key's columns, if they were named.
        time: That of the time, if it was named.
    """
    is_named = bool(group) or time is not None
    if time in group:
        raise ValueError(option("group") + " and " + option("time") + " name the same column. Give two.")
    names_time = time is not None
    if time is None:
        time = _find_time({position: cells for position, cells in inputs.items() if position not in group})
    if time is None:
        return Roles()
    distinct, positions = inputs[time].unique()
    others = {position: cells for position, cells in inputs.items() if position != time}
    times_repeat = len(distinct.values) <= (1 - _MOST_REPEATS) * len(positions)
    # Such as the rows of one item, out of a larger table.
    is_one_of_many = not times_repeat and all(len(cells.unique()[0].values) == 1 for cells in others.values())
    if not is_named and not (others and (times_repeat or is_one_of_many)):
        return Roles()
    clock = infer_column(replace(distinct, categorical=False))
    if not isinstance(clock, Quantity):
        if is_named:
            name = quote(inputs[time].name)
            raise ValueError(f"The time, {name}, must hold dates or numbers. Write it like 2024-01-31.")
        return Roles()

    times = _Times(clock.read(inputs[time])[:, 0])
    keys = list(group) or _find_keys(others, times)
    if not keys and is_one_of_many and len(times.distinct) >= _FEWEST_TIMES:
        keys = [*others] if times.are_steps_of(np.zeros(len(positions), int)) else []
    if not keys:
        is_regular = times.are_steps_of(np.zeros(len(positions), int))
        return Roles(time, (), {time: clock}, is_regular=is_regular) if is_named else Roles()
    coded = {position: _coded(others[position], times, identifies=True) for position in keys}
    series = _joined([codes for _, codes in coded.values()])
    is_regular = times.are_steps_of(series)
    if not (names_time or clock.kind == "date" or is_regular or fold(clock.name) in _TIME_NAMES):
        return Roles()  # the only other column holds a measurement, and no time
    columns: dict[int, Column] = {time: clock} | {position: key for position, (key, _) in coded.items()}
    for position, cells in others.items():
        if position not in keys and is_constant_within(series, cells.unique()[1]):
            columns[position], _ = _coded(cells, times, identifies=False)
    return Roles(time, keys, columns, series, is_regular)


class _Times:
    """The times of N rows, as ranks among the distinct ones. Rows with no time are not counted."""

    def __init__(self, values: np.ndarray) -> None:
        self.is_known = ~np.isnan(values)
        self.distinct, self.ranks = np.unique(values[self.is_known], return_inverse=True)

    def pairs(self, series: np.ndarray) -> np.ndarray:
        """The distinct pairs of a series and a time, in that order, each as one number."""
        pairs = np.sort(series[self.is_known].astype(np.int64) * len(self.distinct) + self.ranks)
        return pairs[np.diff(pairs, prepend=-1) > 0]

    def are_steps_of(self, series: np.ndarray) -> bool:
        """Whether each row is a step of its series, and not a case that happens to have a date."""
        pairs = self.pairs(series)
        if len(pairs) < (1 - _MOST_REPEATS) * len(self.ranks) or len(pairs) < _FEWEST_ROWS * (
            series.max() + 1
        ):
            return False
        owners, ranks = np.divmod(pairs, len(self.distinct))
        gaps = np.diff(self.distinct[ranks])[owners[1:] == owners[:-1]]
        return mostly_one_step(gaps)


def _find_time(inputs: Mapping[int, Cells]) -> int | None:
    """The one column of dates. Or else the only one of numbers, if it is alone or named like a time."""
    heads = {position: cells.head(_LOOKED_AT) for position, cells in inputs.items()}
    heads = {position: cells.where(~cells.no_quantity) for position, cells in heads.items()}
    heads = {position: cells for position, cells in heads.items() if len(cells.values)}
    dates = [position for position, cells in heads.items() if _holds_dates(cells, inputs[position])]
    if dates:
        return dates[0] if len(dates) == 1 else None
    numbers = [
        position for position, cells in heads.items() if not cells.categorical and is_number(cells).all()
    ]
    if len(numbers) != 1:
        return None
    name = fold(inputs[numbers[0]].name)
    return numbers[0] if len(heads) == 1 or name in _TIME_NAMES else None


def _holds_dates(head: Cells, whole: Cells) -> bool:
    """In a table that is sorted by time, the head may hold only one date, which could be a number."""
    if whole.categorical:
        return False
    return holds_dates_like_numbers(whole) or bool(is_date(head).mean() > 0.5 and not holds_seasons(head))


def _find_keys(inputs: Mapping[int, Cells], times: _Times) -> list[int]:
    """The fewest columns that make series of the rows, and of those the ones that make the fewest series."""
    count = len(times.ranks)
    if len(times.distinct) < _FEWEST_TIMES or len(times.distinct) > (1 - _MOST_REPEATS) * count:
        return []
    candidates = {}
    for position, cells in inputs.items():
        if not matching(cells.head(_LOOKED_AT).text, r"[-+]?\d*\.\d*[1-9]\d*").any() or cells.categorical:
            distinct, codes = cells.unique()
            if 1 < len(distinct.values) <= count / _FEWEST_ROWS:
                candidates[position] = codes
    by_text = sorted(candidates, key=lambda position: inputs[position].is_numeric)[:_MOST_CANDIDATES]
    for size in range(1, _MOST_KEYS + 1):
        found = []
        for keys in combinations(by_text, size):
            most = prod(int(candidates[position].max()) + 1 for position in keys) * len(times.distinct)
            if most < (1 - _MOST_REPEATS) * count:
                continue
            series = _joined([candidates[position] for position in keys])
            if times.are_steps_of(series):
                found.append((int(series.max()), sorted(keys)))
        if found:
            return min(found)[1]
    return []


def _coded(cells: Cells, times: _Times, *, identifies: bool) -> tuple[Key, np.ndarray]:
    """Spellings that differ only in case or spacing are one value, unless they meet at one time."""
    distinct, positions = cells.unique()
    texts = np.array(distinct.text.to_pylist(), dtype=object)
    for forms in ([fold(text) for text in texts], texts):
        _, firsts, merged = np.unique(np.array(forms, dtype=object), return_index=True, return_inverse=True)
        if len(firsts) == len(texts) or len(times.pairs(merged[positions])) == len(times.pairs(positions)):
            break
    order = np.argsort(firsts)
    return Key(cells.name, "key", texts[firsts[order]].tolist(), identifies), order.argsort()[merged][
        positions
    ]


def _joined(codes: Sequence[np.ndarray]) -> np.ndarray:
    """One code for each distinct combination."""
    series = codes[0]
    for more in codes[1:]:
        series = np.unique(series.astype(np.int64) * (int(more.max()) + 1) + more, return_inverse=True)[1]
    return series
