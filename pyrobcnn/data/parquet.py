"""Parquet files, of tables or of images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def is_parquet(path: Path) -> bool:
    """Whether `path` is a file with Parquet's suffix or its first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(5) == b"PAR1\x15"


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a file. Damage that shows within the block becomes a ValueError that names it."""
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:  # not whole row groups
            yield file
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({error}). Export or copy it again.") from None


def read_schema(path: Path) -> pa.Schema:
    """The columns' names and types, without reading any rows."""
    with opened(path) as file:
        return file.schema_arrow


def image_columns(schema: pa.Schema) -> list[str]:
    """The columns in the Hugging Face image layout, a struct of `bytes` and `path`."""
    structs = [field for field in schema if pa.types.is_struct(field.type)]
    return [field.name for field in structs if field.type.get_field_index("bytes") >= 0]
