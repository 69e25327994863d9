"""Tables whose columns have types."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from pyrobcnn.data.parquet import read_batches, read_schema
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.sheet import Block, Sheet


class ParquetSheet(Sheet):
    line_word = "row"

    def __init__(self, path: Path, options: ReadOptions) -> None:
        schema = read_schema(path)
        # pandas stores its index after the columns, where it would be taken for the target.
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        fields = [name for name in schema.names if not name.startswith("__index_level_")]
        self._fields = sorted(fields, key=lambda name: name not in index)
        super().__init__(path, self._fields, options, expects_point=True)

    def blocks(self, positions: Sequence[int], num_rows: int, *, keep_empty: bool) -> Iterator[Block]:
        fields = [self._fields[position] for position in positions]
        start = 1
        for batch in read_batches(self.path, fields, num_rows):
            yield [_plain(batch.column(field)) for field in fields], np.arange(start, start + len(batch))
            start += len(batch)


def _plain(array: pa.Array) -> pa.Array:
    """The array with one type for all text, and one for all fractions."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_string(array.type) or pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    if pa.types.is_decimal(array.type) or pa.types.is_floating(array.type):
        return array.cast(pa.float64())
    if pa.types.is_duration(array.type):
        per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[array.type.unit]
        return pa.array(array.cast(pa.int64()).to_numpy(zero_copy_only=False) / per_second)
    return array
