"""How each kind of input column becomes numbers. The fields of these classes are saved with a model.

`read` gives a compact form of the cells, with NaN for an empty one. `expand` turns that into [N, width].
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import numpy as np

from pyrobcnn.data.names import NameIndex
from pyrobcnn.data.tables.bounds import SIGNS, is_bound, without_signs
from pyrobcnn.data.tables.dates import read_dates
from pyrobcnn.data.tables.free_text import Prose, Text
from pyrobcnn.data.tables.local_time import on_local_clock
from pyrobcnn.data.tables.numbers import is_number, read_numbers
from pyrobcnn.data.tables.sheet import Cells
from pyrobcnn.locks import cached_property

_EXACT = re.compile(r"-?[0-9]{1,15}(\.[0-9]+)?")  # numbers that a float tells apart
_NEWLY_BOUND = "is a bound, and the training data had no such bound in this column. Its number is used."


@dataclass(frozen=True)
class Quantity:
    """Numbers, or dates as days.

    The first input is the value. One follows for each of `bounds`, to mark cells such as <0.52. If
    `indicator`, an empty cell becomes `fill` and sets a last input. Otherwise it is NaN, for unknown.
    """

    name: str
    kind: Literal["number", "date"]
    fill: float
    indicator: bool
    unit: str = ""
    bounds: list[str] = field(default_factory=list)  # "<" and ">", where the training data had them
    required: bool = False  # whether an empty cell is an error, as it is for the time of a forecast
    offsets: list[float] = field(default_factory=list)  # of a series' clock, if its dates are local times
    zone: str = ""  # that clock's name, if the column's type gave one

    @property
    def width(self) -> int:
        """The number of inputs that the column becomes."""
        return 1 + len(self.bounds) + self.indicator

    def described(self) -> list[dict[str, object]]:
        """How each of the column's inputs is made, for a program outside Python."""
        inputs: list[dict[str, object]] = [{"kind": self.kind, "fill": self.fill if self.indicator else None}]
        inputs += [{"kind": "is_bound", "sign": sign} for sign in self.bounds]
        return _described(self, inputs)

    def example(self) -> np.ndarray:
        """What `read` gives for one cell that holds the median."""
        return np.array([[self.fill] + [0.0] * len(self.bounds)])

    def read(self, cells: Cells) -> np.ndarray:
        """The value of each cell and then its marks, [N, 1 + len(bounds)]."""
        values = self._dates(cells) if self.kind == "date" else self._numbers(cells)
        if self.required:
            cells.refuse(
                np.isnan(values), "is empty, and a forecast needs its time. Fill it in, or remove the row."
            )
        marks = [is_bound(cells, sign) for sign in self.bounds]
        return np.column_stack([values, *marks])

    def expand(self, values: np.ndarray) -> np.ndarray:
        """The inputs, [N, width], from what `read` gave."""
        if not self.indicator:
            return values
        empty = np.isnan(values[:, 0])
        return np.column_stack([np.nan_to_num(values, nan=self.fill), empty])

    def _dates(self, cells: Cells) -> np.ndarray:
        distinct, positions = cells.unique()
        days = read_dates(distinct)
        if self.offsets:
            days = on_local_clock(distinct, days, self.offsets, self.zone)
        return days[positions]

    def _numbers(self, cells: Cells) -> np.ndarray:
        for sign in SIGNS:
            if sign not in self.bounds:
                cells.warn(is_bound(cells, sign), _NEWLY_BOUND)
        return read_numbers(without_signs(cells), self.unit)


@dataclass(frozen=True)
class Category:
    """One input for each category.

    If `indicator`, an empty cell sets one more. Otherwise all its inputs are NaN, for an unknown category.
    """

    name: str
    kind: Literal["category"]
    categories: list[str]
    indicator: bool

    @property
    def width(self) -> int:
        """The number of inputs that the column becomes."""
        return len(self.categories) + self.indicator

    def described(self) -> list[dict[str, object]]:
        """How each of the column's inputs is made, for a program outside Python."""
        return _described(self, [{"kind": "equals", "value": value} for value in self.categories])

    def example(self) -> np.ndarray:
        """What `read` gives for one cell that holds the first category."""
        return np.zeros(1)

    def read(self, cells: Cells) -> np.ndarray:
        """Each cell's position among the categories, [N], or -1."""
        codes = self._lookup.find(cells)
        empty = replace(cells, words=self.categories).no_word
        _warn_of_new(cells, (codes < 0) & ~empty)
        return np.where(empty, np.nan, codes)

    def expand(self, codes: np.ndarray) -> np.ndarray:
        """The inputs, [N, width], from what `read` gave."""
        empty = np.isnan(codes)[:, None]
        one_hot = codes[:, None] == np.arange(len(self.categories))
        return np.hstack([one_hot, empty]) if self.indicator else np.where(empty, np.nan, one_hot)

    @cached_property
    def _lookup(self) -> "Lookup":
        return Lookup(self.categories)


@dataclass(frozen=True)
class Level:
    """A column of many categories, such as customers or postcodes. Its one input is its value's position.

    Values that are not among the `levels` are numbered after them. If training had empty cells, "" is a
    level. Otherwise an empty cell counts as a new value.
    """

    name: str
    kind: Literal["level"]
    levels: list[str]

    width: ClassVar[int] = 1
    indicator: ClassVar[bool] = False

    def described(self) -> list[dict[str, object]]:
        """How the column's input is made, for a program outside Python."""
        return _described(self, [{"kind": "position", "values": self.levels}])

    def example(self) -> np.ndarray:
        """What `read` gives for one cell that holds a new value."""
        return np.full((1, 1), len(self.levels))

    def read(self, cells: Cells) -> np.ndarray:
        """Each cell's position, [N, 1]."""
        distinct, positions = cells.unique()
        codes = self._lookup.find(distinct)
        is_empty = (codes < 0) & distinct.no_word
        codes[is_empty] = self._lookup.names.find("")
        is_new = codes < 0
        _warn_of_new(cells, (is_new & ~is_empty)[positions])
        codes[is_new] = len(self.levels) + np.arange(is_new.sum())
        return codes[positions, None]

    def expand(self, codes: np.ndarray) -> np.ndarray:
        """The input, [N, 1], from what `read` gave."""
        return codes

    @cached_property
    def _lookup(self) -> "Lookup":
        return Lookup(self.levels)


@dataclass(frozen=True)
class Key:
    """A column that is constant within each of many series. Its one input is the position of its value.

    An empty cell is a value like any other. Those that are not among the `levels` are numbered after them.
    """

    name: str
    kind: Literal["key"]
    levels: list[str]
    identifies: bool  # whether it tells the series apart, or only describes them, as a shop's region does

    width: ClassVar[int] = 1
    indicator: ClassVar[bool] = False
    required: ClassVar[bool] = True

    def described(self) -> list[dict[str, object]]:
        """How the column's input is made, for a program outside Python."""
        return _described(self, [{"kind": "position", "values": self.levels}])

    def example(self) -> np.ndarray:
        """What `read` gives for one cell that holds the first level."""
        return np.zeros((1, 1))

    def read(self, cells: Cells) -> np.ndarray:
        """Each cell's position, [N, 1]."""
        distinct, positions = cells.unique()
        codes = Lookup(self.levels).find(distinct)
        is_new = codes < 0
        if self.identifies:
            new = "was not in the training data. It is forecast as a new series, with a wide interval."
            distinct.warn(is_new, new)
        codes[is_new] = len(self.levels) + np.arange(is_new.sum())
        return codes[positions, None]

    def expand(self, codes: np.ndarray) -> np.ndarray:
        """The input, [N, 1], from what `read` gave."""
        return codes


Column = Quantity | Category | Level | Key | Prose | Text


class Lookup:
    """Finds cells among some names. Failing its text, a number is found by value: 1.0 is 1."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = NameIndex(names)
        values = {code: float(name) for code, name in enumerate(names) if _EXACT.fullmatch(name)}
        counts = Counter(values.values())
        self.by_value = {value: code for code, value in values.items() if counts[value] == 1}

    def find(self, cells: Cells) -> np.ndarray:
        """Each cell's position among the names, [N], or -1."""
        texts, positions = cells.distinct
        codes = np.array([self.names.find(text) for text in texts], dtype=np.int64)[positions]
        if self.by_value and (codes < 0).any():
            rest = (codes < 0) & is_number(cells)
            codes[rest] = [self.by_value.get(value, -1) for value in read_numbers(cells.where(rest))]
        return codes


def num_regressors(column: Column) -> int:
    """The inputs that a column would need in a linear model, which has one for each level."""
    return len(column.levels) if isinstance(column, Level) else column.width


def _described(column: Column, inputs: list[dict[str, object]]) -> list[dict[str, object]]:
    inputs += [{"kind": "is_empty"}] * column.indicator
    return [{"column": column.name, **one} for one in inputs]


def _warn_of_new(cells: Cells, is_new: np.ndarray) -> None:
    count = f"{is_new.sum():,} of the {len(is_new):,} rows"
    cells.warn(is_new, f"was not in the training data. The column has such a new value in {count}.")
