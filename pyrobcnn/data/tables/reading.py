"""Tables for training and for prediction: CSV, TSV and Parquet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pyrobcnn.data.limits import MAX_TRAINING_VALUES, check_limit
from pyrobcnn.data.names import quote
from pyrobcnn.data.parquet import is_parquet
from pyrobcnn.data.tables.infer_columns import infer_column
from pyrobcnn.data.tables.infer_target import infer_target
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.schema import TableSchema
from pyrobcnn.data.tables.sheet import Cells, Sheet
from pyrobcnn.data.tables.text_sheet import TextSheet
from pyrobcnn.data.tables.typed_sheets import ParquetSheet
from pyrobcnn.messages import option

_AUTOMATIC = ReadOptions()


@dataclass(frozen=True)
class TrainingTable:
    """The rows that have a target. `task_reason` completes the sentence "The task is … because …"."""

    x: np.ndarray  # float64 [N, Q], finite, not standardised
    y: np.ndarray  # [N], float64 values or int64 class indices
    schema: TableSchema
    num_unlabelled: int
    task_reason: str


class Chunk(NamedTuple):
    """Consecutive rows of a table, and the number that were left out for having no target."""

    x: np.ndarray
    y: np.ndarray | None
    num_unlabelled: int


def read_training_table(
    path: str | Path, *, target: str | None = None, task: str | None = None, options: ReadOptions = _AUTOMATIC
) -> TrainingTable:
    """Read a whole table and work out its preprocessing. By default the target is the last column."""
    sheet = _open(Path(path), options)
    *inputs, labels = _read_whole(sheet, target)
    schema, reason = infer_target(labels, task)
    keep = schema.has_target(labels)
    y = schema.encode_target(labels.where(keep))
    inputs = [cells.where(keep) for cells in inputs]
    used = [(column, cells) for cells in inputs if (column := infer_column(cells))]
    if not used:
        raise ValueError(
            f"{path} has no column to predict {quote(schema.target)} from. Add numbers, dates or categories."
        )
    schema = replace(schema, columns=[column for column, _ in used])
    fix = "Train on fewer rows, or remove columns with many categories."
    check_limit(len(y) * schema.width, MAX_TRAINING_VALUES, str(path), "values once encoded", fix)
    x = schema.encode_inputs([cells for _, cells in used])
    return TrainingTable(x, y, schema, int((~keep).sum()), reason)


def stream_table(
    path: str | Path, schema: TableSchema, *, with_target: bool = False, options: ReadOptions = _AUTOMATIC
) -> Iterator[Chunk]:
    """Encode a table in chunks of bounded size, in order. No chunk is empty.

    The header is checked at once, and each cell when its chunk is reached. With `with_target`, rows
    that have no target are left out and counted; without it, every row is kept.
    """
    sheet = _open(Path(path), options)
    names = [column.name for column in schema.columns] + [schema.target] * with_target
    blocks = sheet.stream(sheet.locate(names), width=schema.width, keep_empty=not with_target)
    blocks = _require_rows(sheet, blocks)
    if with_target:
        return _labelled_chunks(sheet, schema, blocks)
    return (Chunk(schema.encode_inputs(block), None, 0) for block in blocks)


def _labelled_chunks(sheet: Sheet, schema: TableSchema, blocks: Iterator[list[Cells]]) -> Iterator[Chunk]:
    held, skipped = None, 0  # one chunk is held back, to carry the count of any unlabelled rows at the end
    for *inputs, labels in blocks:
        keep = schema.has_target(labels)
        skipped += int((~keep).sum())
        if keep.any():
            if held:
                yield held
            x = schema.encode_inputs([cells.where(keep) for cells in inputs])
            held, skipped = Chunk(x, schema.encode_target(labels.where(keep)), skipped), 0
    if held is None:
        raise ValueError(
            f"No row of {sheet.path} has a value for {quote(schema.target)}. Fill that column in."
        )
    yield held._replace(num_unlabelled=held.num_unlabelled + skipped)


def _open(path: Path, options: ReadOptions) -> Sheet:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise ValueError(f"{path} is a folder or a pipe. A table is one CSV, TSV or Parquet file.")
    return ParquetSheet(path, options) if is_parquet(path) else TextSheet(path, options)


def _require_rows(sheet: Sheet, blocks: Iterator[list[Cells]]) -> Iterator[list[Cells]]:
    first = next(blocks, None)
    if first is None:
        raise ValueError(f"{sheet.path} has column names but no rows. Add the data below them.")
    yield first
    yield from blocks


def _read_whole(sheet: Sheet, target: str | None) -> list[Cells]:
    """Every named column, with the target moved to the end."""
    named = sheet.locate([name for name in sheet.names if name])
    if len(named) < 2:
        raise ValueError(
            f"{sheet.path} needs a target and at least one more named column, but its header is "
            f"{quote(' '.join(sheet.names))}. If that is several names, pass " + option("delimiter") + "."
        )
    last = named[-1] if target is None else sheet.locate([target])[0]
    blocks = _require_rows(sheet, sheet.stream(range(len(sheet.names))))
    columns = _join(list(blocks))
    for cells in columns:
        if not cells.name and not cells.no_word.all():
            sheet.warn(
                f"unnamed {cells.position}", f"Column {cells.position + 1} is left out: it has no name."
            )
    return [*(columns[position] for position in named if position != last), columns[last]]


def _join(blocks: Sequence[list[Cells]]) -> list[Cells]:
    lines = np.concatenate([block[0].lines for block in blocks])
    return [
        replace(parts[0], values=pa.concat_arrays([part.values for part in parts]), lines=lines)
        for parts in zip(*blocks, strict=True)
    ]
