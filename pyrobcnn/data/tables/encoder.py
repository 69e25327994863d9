"""Everything that turns a table's rows into a model's inputs, and its classes back into labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from os import PathLike
from typing import Literal, NamedTuple

import numpy as np

from pyrobcnn.data.names import Label, listing, quote
from pyrobcnn.data.tables.columns import Category, Column, Key, Level, Lookup, Quantity
from pyrobcnn.data.tables.free_text import Text
from pyrobcnn.data.tables.numbers import is_number, read_numbers
from pyrobcnn.data.tables.options import AUTOMATIC, ReadOptions
from pyrobcnn.data.tables.reading import Table, open_sheet
from pyrobcnn.data.tables.sheet import Cells, Sheet
from pyrobcnn.data.tables.typed import is_frame

Task = Literal["regression", "classification"]
TASKS: dict[str, Task] = {"regression": "regression", "classification": "classification"}

_KINDS = {
    "number": Quantity,
    "date": Quantity,
    "category": Category,
    "level": Level,
    "key": Key,
    "text": Text,
}
_CHUNK_VALUES = 200_000


@dataclass(frozen=True)
class TableEncoder:
    """The preprocessing of a table, from `read_training_table`. `classes` is empty for regression."""

    target: str
    task: Task
    classes: list[str]
    columns: list[Column]
    target_unit: str = ""
    labels: list[Label] = field(default_factory=list)  # the classes, where they came with a type
    conventions: list[str] = field(default_factory=list)  # the decimal mark and the order of dates
    by_position: bool = False  # whether it was fitted on an array, whose columns had no names

    @classmethod
    def of_array(cls, x: np.ndarray) -> "TableEncoder":
        """The encoder of an array, [N, Q], whose columns are numbers that are found by position."""
        medians = np.median(x, axis=0).tolist()
        columns: list[Column] = [Quantity(f"x{at}", "number", fill, False) for at, fill in enumerate(medians)]
        return cls("y", "regression", [], columns, by_position=True)

    def with_target(self, name: str, labels: Sequence[object]) -> "TableEncoder":
        """For a target that was not read from the table. With no labels it is a number."""
        typed = [label for label in labels if isinstance(label, Label)]  # they all have one type
        task: Task = "classification" if labels else "regression"
        return replace(self, target=name, task=task, classes=[*map(str, labels)], labels=typed)

    def takes(self, x: object) -> bool:
        """Whether `x` is raw. An array holds inputs that are already encoded."""
        return is_frame(x) or isinstance(x, str | PathLike)

    @property
    def width(self) -> int:
        """The number of inputs, Q."""
        return sum(column.width for column in self.columns)

    @property
    def starts(self) -> list[int]:
        """The position of each column's first input."""
        return [*accumulate((column.width for column in self.columns[:-1]), initial=0)]

    @property
    def placed(self) -> list[tuple[int, Column]]:
        """Each column, after the position of its first input."""
        return list(zip(self.starts, self.columns, strict=True))

    @property
    def keys(self) -> dict[int, Key]:
        """The columns that tell many series apart, by the position of their input."""
        return {
            start: column for start, column in self.placed if isinstance(column, Key) and column.identifies
        }

    def with_column(self, position: int, column: Column) -> "TableEncoder":
        """The same encoder, with another column at that position."""
        return replace(self, columns=[*self.columns[:position], column, *self.columns[position + 1 :]])

    def described(self) -> dict[str, object]:
        """What a program outside Python needs to make the inputs, and to read the outputs."""
        return {
            "inputs": [one for column in self.columns for one in column.described()],
            "classes": self.classes,
        }

    def example(self) -> np.ndarray:
        """One encoded row, of medians and first categories."""
        return self.expand([column.example() for column in self.columns])

    def encode(self, table: Table, options: ReadOptions = AUTOMATIC) -> np.ndarray:
        """float64 [N, Q], with a row for each of the table's. NaN stands for an unknown value."""
        return np.concatenate([chunk.x for chunk in stream_table(table, self, options=options)])

    @classmethod
    def from_saved(cls, task: str, columns: Sequence[Mapping[str, str]], **fields: object) -> "TableEncoder":
        """The inverse of `dataclasses.asdict`."""
        built = [_KINDS[column["kind"]](**column) for column in columns]
        return cls(task=TASKS[task], columns=built, **fields)  # type: ignore[arg-type]

    def expand(self, values: Sequence[np.ndarray], rows: slice = slice(None)) -> np.ndarray:
        """[N, Q], from what each of `columns` has read."""
        parts = [column.expand(own[rows]) for column, own in zip(self.columns, values, strict=True)]
        return np.hstack(parts, dtype=np.float64)

    def read_target(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Which rows have a target, and their values or class indices."""
        if self.task == "regression":
            return ~cells.no_quantity, read_numbers(cells, self.target_unit)[~cells.no_quantity]
        codes = Lookup(self.classes).find(cells)
        labelled = (codes >= 0) | ~(cells.no_quantity if is_number(cells).any() else cells.no_word)
        problem = f"is not one of the model's classes ({listing(self.classes)}). Correct or remove it."
        cells.refuse(labelled & (codes < 0), problem)
        return labelled, codes[labelled]


class Chunk(NamedTuple):
    """Consecutive rows of a table. The first chunk counts all that were left out for having no target."""

    x: np.ndarray
    y: np.ndarray | None
    num_unlabelled: int
    kept: list[list[str]]  # the cells of each column in `keep`, exactly as typed


def stream_table(
    table: Table,
    encoder: TableEncoder,
    *,
    with_target: bool = False,
    keep: Sequence[str] = (),
    options: ReadOptions = AUTOMATIC,
) -> Iterator[Chunk]:
    """Check a whole table, then encode it in chunks. `with_target` leaves out the rows that have none."""
    sheet = open_sheet(table, options, keep_empty=not with_target)
    sheet.remembered = encoder.conventions
    positions = _positions(sheet, encoder, with_target)
    used = sheet.lines >= 0
    y = None
    if with_target:
        used, y = encoder.read_target(sheet.cells(positions.pop()))
    if not used.any():
        raise ValueError(f"No row of {sheet.origin} has a value for {quote(encoder.target)}. Fill it in.")
    kept = [sheet.cells(at).where(used).verbatim for at in sheet.locate(keep)]
    values = [c.read(sheet.cells(at).where(used)) for c, at in zip(encoder.columns, positions, strict=True)]

    def chunk(rows: slice) -> Chunk:
        left_out = 0 if rows.start else int((~used).sum())
        texts = [text[rows].to_pylist() for text in kept]
        return Chunk(encoder.expand(values, rows), None if y is None else y[rows], left_out, texts)

    step = max(16, _CHUNK_VALUES // encoder.width)
    return (chunk(slice(start, start + step)) for start in range(0, used.sum(), step))


def _positions(sheet: Sheet, encoder: TableEncoder, with_target: bool) -> list[int]:
    """Of the inputs, and then of the target."""
    names = [column.name for column in encoder.columns] + [encoder.target] * with_target
    if not encoder.by_position or set(names) <= set(sheet.names):
        return sheet.locate(names)
    if len(sheet.names) not in (len(names), len(encoder.columns) + 1):
        raise ValueError(
            f"The model was fitted on an array, so it takes {len(encoder.columns)} columns in that order, "
            f"and then any target. But {sheet.origin} has {len(sheet.names)}."
        )
    return list(range(len(names)))
