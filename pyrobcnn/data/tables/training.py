"""Fitting an encoder to a training table."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pyrobcnn.data.limits import MAX_TRAINING_VALUES, check_limit
from pyrobcnn.data.names import listing, quote
from pyrobcnn.data.tables.dates import date_conventions
from pyrobcnn.data.tables.encoder import TableEncoder
from pyrobcnn.data.tables.infer_columns import infer_column
from pyrobcnn.data.tables.infer_target import infer_target
from pyrobcnn.data.tables.numbers import decimal_marks, read_numbers
from pyrobcnn.data.tables.options import AUTOMATIC, ReadOptions
from pyrobcnn.data.tables.reading import Table, open_sheet
from pyrobcnn.data.tables.sheet import Cells, Sheet
from pyrobcnn.data.tables.typed import to_arrow
from pyrobcnn.messages import option, warn

_NO_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.\d+")  # as pandas and R call a column that had none


class TrainingTable(NamedTuple):
    """The rows that have a target. `task_reason` completes the sentence "The task is … because …"."""

    x: np.ndarray  # float64 [N, Q], finite, not standardised
    y: np.ndarray  # [N], float64 values or int64 class indices
    encoder: TableEncoder
    num_unlabelled: int
    task_reason: str
    weights: np.ndarray | None
    places: list[str]  # where each row is, such as "line 7"


def read_training_table(
    table: Table,
    y: Iterable[object] | None = None,
    *,
    target: str | None = None,
    task: str | None = None,
    weight: str | None = None,
    drop: Sequence[str] = (),
    categorical: Sequence[str] = (),
    options: ReadOptions = AUTOMATIC,
) -> TrainingTable:
    """Work out a table's preprocessing. The target is `y`, or else the column `target`, or else the last."""
    sheet = open_sheet(table, options, keep_empty=False)
    columns = _named_columns(sheet, drop, categorical)
    weighing = None if weight is None else sheet.locate([weight])[0]
    columns.pop(-1 if weighing is None else weighing, None)
    labels = _pop_target(sheet, columns, target) if y is None else _given_target(sheet, y)
    encoder, reason = infer_target(labels, task)
    labelled, targets = encoder.read_target(labels)
    inputs = [cells.where(labelled) for cells in columns.values()]
    if not (used := [(column, cells) for cells in inputs if (column := infer_column(cells))]):
        raise ValueError(f"{sheet.origin} has no numbers, dates or categories to predict the target from.")
    conventions = decimal_marks(labels) if encoder.task == "regression" else set()
    for column, cells in used:
        if column.kind != "category":
            conventions |= date_conventions(cells) if column.kind == "date" else decimal_marks(cells)
    encoder = replace(encoder, columns=[column for column, _ in used], conventions=sorted(conventions))
    fix = "Train on fewer rows, or remove columns with many categories."
    check_limit(len(targets) * encoder.width, MAX_TRAINING_VALUES, sheet.origin, "values once encoded", fix)
    x = encoder.expand([column.read(cells) for column, cells in used])
    weights = None if weighing is None else _weights(sheet.cells(weighing).where(labelled))
    places = [f"{'row' if sheet.typed else 'line'} {line}" for line in sheet.lines[labelled].tolist()]
    return TrainingTable(x, targets, encoder, int((~labelled).sum()), reason, weights, places)


def _weights(cells: Cells) -> np.ndarray:
    weights = read_numbers(cells)
    cells.refuse(~(weights >= 0), "is no weight. Give each row a number of 0 or more.")
    if not weights.any():
        raise ValueError(f"Every weight in {quote(cells.name)} is 0. Give some rows a weight above it.")
    return weights


def _named_columns(sheet: Sheet, drop: Sequence[str], categorical: Sequence[str]) -> dict[int, Cells]:
    dropped, declared = set(sheet.locate(drop)), set(sheet.locate(categorical))
    named = [name for at, name in enumerate(sheet.names) if not (at in dropped or _NO_NAME.fullmatch(name))]
    columns = {at: sheet.cells(at) for at in sheet.locate(named)}
    for at in range(len(sheet.names)):
        if at not in dropped and at not in columns and not sheet.cells(at).no_word.all():
            name = f" ({quote(sheet.names[at])})" if sheet.names[at] else ""
            warn(f"Column {at + 1}{name} is left out: it has no name.")
    return columns | {at: replace(sheet.cells(at), categorical=True) for at in sorted(declared - dropped)}


def _pop_target(sheet: Sheet, columns: dict[int, Cells], target: str | None) -> Cells:
    if len(columns) < 2:
        found = f"{sheet.origin} needs a target and one more named column, but has {listing(sheet.names)}"
        raise ValueError(f"{found}. If that is several names in one, pass " + option("delimiter") + ".")
    position = max(columns) if target is None else sheet.locate([target])[0]
    if position not in columns:
        raise ValueError(f"The target {target!r} has no name of its own, or is in " + option("drop") + ".")
    return columns.pop(position)


def _given_target(sheet: Sheet, y: Iterable[object]) -> Cells:
    if (shape := np.shape(np.asarray(y, dtype=object))) != sheet.lines.shape:
        raise ValueError(f"y needs one value for each of the {len(sheet.lines):,} rows, not shape {shape}.")
    name = str(getattr(y, "name", None) or "y")
    return replace(sheet, names=[name], fetch=lambda _: to_arrow(y), typed=True).cells(0)
