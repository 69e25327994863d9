"""Tables whose columns have types: DataFrames and Parquet files."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from pyrobcnn.data.names import quote
from pyrobcnn.data.parquet import opened
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.sheet import Sheet


class Frame(Protocol):
    """A pandas or Polars DataFrame."""

    @property
    def columns(self) -> Iterable[str]:
        """The names of the columns."""

    def __getitem__(self, name: str, /) -> Iterable[object]: ...
    def __len__(self) -> int: ...


@dataclass(frozen=True)
class ArrayFrame:
    """A two-dimensional array as a frame."""

    columns: list[str]
    values: np.ndarray

    def __getitem__(self, name: str, /) -> np.ndarray:
        return self.values[:, self.columns.index(name)]

    def __len__(self) -> int:
        return len(self.values)


def is_frame(value: object) -> bool:
    """Whether `value` has named columns. A lazy frame is an error."""
    if hasattr(type(value), "collect"):
        raise ValueError(f"A {type(value).__name__} holds no rows yet. Call .collect() on it first.")
    return hasattr(value, "columns")


def frame_sheet(frame: Frame, options: ReadOptions) -> Sheet:
    """A DataFrame's columns. Its rows are numbered from 0, and its index is not read."""
    if not is_frame(frame):
        raise ValueError(f"A table is a path, or a DataFrame with named columns, not {type(frame).__name__}.")
    keys = list(frame.columns)
    names = [str(key).strip() for key in keys]
    counts = Counter(keys)

    def fetch(position: int) -> pa.Array:
        if counts[keys[position]] > 1:
            name = quote(names[position])
            raise ValueError(f"The DataFrame has more than one column named {name}. Rename one.")
        return to_arrow(frame[keys[position]])

    return Sheet("the DataFrame", names, fetch, np.arange(len(frame)), options, typed=True)


def parquet_sheet(path: Path, options: ReadOptions) -> Sheet:
    """A Parquet file's columns. An index with no name is kept, as "index", only if it holds dates."""
    with opened(path) as file:
        table = file.read(use_threads=False)
    about = table.schema.pandas_metadata or {}
    dtypes = {column.get("field_name"): str(column.get("numpy_type")) for column in about.get("columns", [])}
    stored = table.column_names

    def read(at: int) -> pa.Array:
        return to_arrow(_as_pandas_wrote(path, table[at], dtypes.get(stored[at], "")))

    # pandas stores its index after the columns, where it would be taken for the target.
    index = about.get("index_columns", [])
    unnamed = [at for at, name in enumerate(stored) if name.startswith("__index_level_")]
    kept = [at for at in range(len(stored)) if at not in unnamed or pa.types.is_temporal(read(at).type)]
    kept.sort(key=lambda at: stored[at] not in index and at not in unnamed)
    names = ["index" if at in unnamed else stored[at].strip() for at in kept]
    rows = np.arange(len(table)) + 1
    return Sheet(str(path), names, lambda position: read(kept[position]), rows, options, typed=True)


def _as_pandas_wrote(path: Path, column: pa.ChunkedArray, dtype: str) -> Iterable[object]:
    """Periods are stored as integers, and intervals as pairs, whose meaning only pandas knows."""
    if not dtype.startswith(("period[", "interval[")):
        return column
    try:
        import pandas
    except ImportError:
        raise ValueError(f"{path} has a column of pandas' {dtype}. To read it, install pandas.") from None
    return pandas.api.types.pandas_dtype(dtype).__from_arrow__(column)


def to_arrow(column: Iterable[object]) -> pa.Array:
    """A column of a frame, or a list or an array, in types that every Arrow function takes.

    Durations become seconds, pandas' periods become the time at which they start, and its intervals become
    categories.
    """
    try:
        if isinstance(column, pa.ChunkedArray):
            array = column
        elif hasattr(column, "to_arrow"):
            array = column.to_arrow()
        else:
            array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # values of several types
        array = pa.array([None if value is None else str(value) for value in column], pa.string())
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    return _plain(array)


def _plain(array: pa.Array) -> pa.Array:
    kind = array.type
    if pa.types.is_dictionary(kind):
        values = _plain(array.dictionary)
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        return pa.DictionaryArray.from_arrays(array.indices, values)
    if pa.types.is_string_view(kind):
        return array.cast(pa.large_string())
    if pa.types.is_duration(kind):
        return pa.array(np.asarray(array) / np.timedelta64(1, "s"))
    extension = getattr(kind, "extension_name", "")
    if extension == "pandas.period":
        return pa.array(kind.to_pandas_dtype().__from_arrow__(array).to_timestamp())
    if extension == "pandas.interval":
        intervals = kind.to_pandas_dtype().__from_arrow__(array)
        return pa.array([str(interval) for interval in intervals], mask=intervals.isna()).dictionary_encode()
    return array
