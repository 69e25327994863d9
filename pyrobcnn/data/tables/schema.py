"""Everything that turns a table's rows into a model's inputs and targets."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from pyrobcnn.data.names import NameIndex, listing
from pyrobcnn.data.saved import restore
from pyrobcnn.data.tables.columns import Category, Column, Quantity, find_all
from pyrobcnn.data.tables.numbers import read_numbers
from pyrobcnn.data.tables.sheet import Cells

Task = Literal["regression", "classification"]
TASKS: tuple[Task, Task] = ("regression", "classification")
_TASKS: dict[str, Task] = {task: task for task in TASKS}
_KINDS = {"number": Quantity, "date": Quantity, "category": Category}


@dataclass(frozen=True)
class TableSchema:
    """The preprocessing of a table. `classes` is empty for regression."""

    target: str
    task: Task
    classes: list[str]
    columns: list[Column]
    target_unit: str = ""

    def to_json(self) -> dict[str, object]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, object]) -> "TableSchema":
        return restore(
            lambda columns, task, **rest: cls(
                columns=[_KINDS[c["kind"]](**c) for c in columns], task=_TASKS[task], **rest
            ),
            saved,
        )

    @property
    def width(self) -> int:
        """The number of inputs, Q."""
        return sum(column.width for column in self.columns)

    def encode_inputs(self, block: Sequence[Cells]) -> np.ndarray:
        """[N, Q], from the cells of each of `columns`."""
        x = np.zeros((len(block[0].lines), self.width))
        start = 0
        for column, cells in zip(self.columns, block, strict=True):
            column.encode(cells, x[:, start : start + column.width])
            start += column.width
        return x

    def has_target(self, cells: Cells) -> np.ndarray:
        return ~(cells.no_quantity if self.task == "regression" or self._class_values else cells.no_word)

    def encode_target(self, cells: Cells) -> np.ndarray:
        """[N] values or class indices, from cells that all have a target."""
        if self.task == "regression":
            return read_numbers(cells, self.target_unit)
        if self._class_values:
            codes = np.array([self._class_values.get(value, -1) for value in read_numbers(cells)], np.int64)
        else:
            codes = find_all(cells, NameIndex(self.classes))
        cells.refuse(
            codes < 0,
            f"is not one of the model's classes ({listing(self.classes)}). Correct it, or remove the row.",
        )
        return codes

    @cached_property
    def _class_values(self) -> dict[float, int]:
        """Where every class is a number, labels are matched by value, so that 1.0 is 1."""
        if not all(re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", name) for name in self.classes):
            return {}
        return {float(name): code for code, name in enumerate(self.classes)}
