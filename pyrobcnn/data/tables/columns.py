"""How each kind of input column becomes numbers. The fields of these classes are saved with a model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from pyrobcnn.data.names import NameIndex
from pyrobcnn.data.tables.dates import read_dates
from pyrobcnn.data.tables.numbers import read_numbers
from pyrobcnn.data.tables.sheet import Cells


@dataclass(frozen=True)
class Quantity:
    """Numbers, or dates as days. An empty cell becomes `fill`, and sets a second input if `indicator`."""

    name: str
    kind: Literal["number", "date"]
    fill: float
    indicator: bool
    unit: str = ""

    @property
    def width(self) -> int:
        return 1 + self.indicator

    def encode(self, cells: Cells, out: np.ndarray) -> None:
        """Write the cells into `out`, zeros of shape [N, width]."""
        values = read_dates(cells) if self.kind == "date" else read_numbers(cells, self.unit)
        empty = np.isnan(values)
        out[:, 0] = np.where(empty, self.fill, values)
        _mark_empty(self, cells, empty, out, "the training median")


@dataclass(frozen=True)
class Category:
    """One input for each category, and one more for an empty cell if `indicator`."""

    name: str
    kind: Literal["category"]
    categories: list[str]
    indicator: bool

    @property
    def width(self) -> int:
        return len(self.categories) + self.indicator

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self.categories)

    def encode(self, cells: Cells, out: np.ndarray) -> None:
        """Write the cells into `out`, zeros of shape [N, width]."""
        codes = find_all(cells, self._index)
        known = codes >= 0
        out[np.flatnonzero(known), codes[known]] = 1
        if (unseen := ~known & ~cells.no_word).any():
            cells.sheet.warn(
                f"unseen in {self.name}",
                f"{cells.cite(unseen)} was not in the training data. "
                "Unseen values in this column are read as none of its categories.",
            )
        _mark_empty(self, cells, cells.no_word, out, "none of its categories")


Column = Quantity | Category


def find_all(cells: Cells, index: NameIndex) -> np.ndarray:
    """Each cell's position in the index, or -1."""
    texts, positions = cells.distinct
    return np.array([index.find(text) for text in texts], dtype=np.int64)[positions]


def _mark_empty(column: Column, cells: Cells, empty: np.ndarray, out: np.ndarray, stand_in: str) -> None:
    if column.indicator:
        out[:, -1] = empty
    elif empty.any():
        cells.sheet.warn(
            f"empty in {column.name}",
            f"{cells.cite(empty)} is an empty cell, and the training data had none in this column. "
            f"Such cells are read as {stand_in}.",
        )
