"""Tables whose columns have types: DataFrames and Parquet files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from pyrobcnn.data.parquet import opened
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.sheet import Sheet


class Frame(Protocol):
    """A pandas or Polars DataFrame."""

    @property
    def columns(self) -> Iterable[str]: ...
    def __getitem__(self, name: str, /) -> Iterable[object]: ...
    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Columns:
    """A two-dimensional array as a frame."""

    columns: list[str]
    values: np.ndarray

    def __getitem__(self, name: str, /) -> np.ndarray:
        return self.values[:, self.columns.index(name)]

    def __len__(self) -> int:
        return len(self.values)


def is_frame(value: object) -> bool:
    if hasattr(type(value), "collect"):
        raise ValueError(f"A {type(value).__name__} holds no rows yet. Call .collect() on it first.")
    return hasattr(value, "columns")


def frame_sheet(frame: Frame, options: ReadOptions) -> Sheet:
    if not is_frame(frame):
        raise ValueError(f"A table is a path, or a DataFrame with named columns, not {type(frame).__name__}.")
    keys, rows = list(frame.columns), np.arange(len(frame))
    names = [str(key).strip() for key in keys]
    return Sheet("the DataFrame", names, lambda at: to_arrow(frame[keys[at]]), rows, options, typed=True)


def parquet_sheet(path: Path, options: ReadOptions) -> Sheet:
    with opened(path) as file:
        table = file.read(use_threads=False)
    # pandas stores its index after the columns, where it would be taken for the target.
    index, names = (table.schema.pandas_metadata or {}).get("index_columns", []), table.column_names
    kept = [at for at, name in enumerate(names) if not name.startswith("__index_level_")]
    table = table.select(sorted(kept, key=lambda at: names[at] not in index))
    names, rows = [name.strip() for name in table.column_names], np.arange(len(table)) + 1
    return Sheet(str(path), names, lambda at: to_arrow(table[at]), rows, options, typed=True)


def to_arrow(column: Iterable[object]) -> pa.Array:
    """A column of a frame, or a list or an array. Durations become seconds."""
    try:
        array = column.to_arrow() if hasattr(column, "to_arrow") else pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # values of several types
        array = pa.array([None if value is None else str(value) for value in column], pa.string())
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if pa.types.is_duration(array.type):
        return pa.array(np.asarray(array) / np.timedelta64(1, "s"))
    return array
