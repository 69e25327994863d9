"""Parquet files, of tables or of images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pyrobcnn.data.options import ReadOptions
from pyrobcnn.data.sheet import Block, Sheet


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(5) == b"PAR1\x15"


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:  # not whole row groups
            yield file
    except (pa.ArrowException, OSError) as error:
        raise ValueError(
            f"{path} cannot be read as Parquet ({error}). Export or download it again."
        ) from None


def read_schema(path: Path) -> pa.Schema:
    with _opened(path) as file:
        return file.schema_arrow


def read_batches(path: Path, columns: Sequence[str], num_rows: int) -> Iterator[pa.RecordBatch]:
    with _opened(path) as file:
        yield from file.iter_batches(num_rows, columns=list(columns), use_threads=False)


def image_columns(schema: pa.Schema) -> list[str]:
    """The columns in the Hugging Face image layout, a struct of `bytes` and `path`."""
    structs = [field for field in schema if pa.types.is_struct(field.type)]
    return [field.name for field in structs if field.type.get_field_index("bytes") >= 0]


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
