"""Fitting an encoder to a training table."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from typing import NamedTuple

import numpy as np

from pyrobcnn.data.limits import MAX_TRAINING_VALUES, check_limit
from pyrobcnn.data.names import listing, quote
from pyrobcnn.data.tables.bounds import without_signs
from pyrobcnn.data.tables.columns import Column
from pyrobcnn.data.tables.dates import date_conventions, is_date
from pyrobcnn.data.tables.encoder import TableEncoder
from pyrobcnn.data.tables.infer_columns import infer_column
from pyrobcnn.data.tables.infer_target import as_counts, infer_target
from pyrobcnn.data.tables.numbers import decimal_marks, read_numbers
from pyrobcnn.data.tables.options import AUTOMATIC, ReadOptions
from pyrobcnn.data.tables.reading import Table, open_sheet
from pyrobcnn.data.tables.series import is_series
from pyrobcnn.data.tables.sheet import Cells, Sheet, matching
from pyrobcnn.data.tables.totals import refuse_totals
from pyrobcnn.data.tables.typed import to_arrow
from pyrobcnn.messages import option, warn

_NO_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.\d+")  # as pandas and R call a column that had none


class TrainingTable(NamedTuple):
    """The rows that have a target. `task_reason` completes the sentence "The task is … because …"."""

    x: np.ndarray  # float64 [N, Q], finite, not standardised
    y: np.ndarray  # [N], float64 values or int64 class indices
    encoder: TableEncoder
    weights: np.ndarray | None
    places: list[str]  # where each row is, such as "line 7"
    num_unlabelled: int = 0
    task_reason: str = ""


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
    """Work out a table's preprocessing, and encode the rows that have a target.

    Args:
        table: A path, "-" for standard input, or a DataFrame.
        y: A target for each row. Without it, the target is a column of the table.
        target: The name of that column. The default is the last.
        task: "regression" or "classification". The default depends on what the target holds.
        weight: The name of a column that holds each row's weight.
        drop: Columns to leave out.
        categorical: Columns to read as categories, whatever they look like.
        options: What the file does not show about how it is written.
    """
    sheet = open_sheet(table, options, keep_empty=False)
    if not isinstance(table, str | PathLike):
        refuse_totals(sheet)
    columns = _named_columns(sheet, drop, categorical)
    weighing = None
    if weight is not None:
        weighing = sheet.locate([weight])[0]
        columns.pop(weighing, None)
    labels = _pop_target(sheet, columns, target) if y is None else _given_target(sheet, y)
    encoder, reason = infer_target(labels, task)
    labelled, targets = encoder.read_target(labels)

    used = _usable_inputs(sheet, [cells.where(labelled) for cells in columns.values()])
    inputs = [column for column, _ in used]
    num_values = len(targets) * sum(column.width for column in inputs)
    fix = "Train on fewer rows, or remove columns with many categories."
    check_limit(num_values, MAX_TRAINING_VALUES, sheet.origin, "values once encoded", fix)
    values = [column.read(cells) for column, cells in used]
    if task is None and is_series(inputs, values):
        encoder, reason = as_counts(labels, encoder, reason)
        _, targets = encoder.read_target(labels)

    conventions = _conventions(used)
    if encoder.task == "regression":
        conventions |= decimal_marks(labels)
    encoder = replace(encoder, columns=inputs, conventions=sorted(conventions))
    weights = None if weighing is None else _weights(sheet.cells(weighing).where(labelled))
    places = [sheet.place(line) for line in sheet.lines[labelled].tolist()]
    num_unlabelled = int((~labelled).sum())
    return TrainingTable(encoder.expand(values), targets, encoder, weights, places, num_unlabelled, reason)


def _usable_inputs(sheet: Sheet, inputs: Sequence[Cells]) -> list[tuple[Column, Cells]]:
    """Each input that can be encoded, with its encoding."""
    used = []
    for cells in inputs:
        column = infer_column(cells)
        if column is not None:
            used.append((column, cells))
    if not used:
        raise ValueError(f"{sheet.origin} has no numbers, dates or categories to predict the target from.")
    return used


def _conventions(used: Sequence[tuple[Column, Cells]]) -> set[str]:
    """The decimal mark and the order of dates, as far as the inputs settle them."""
    conventions = set[str]()
    for column, cells in used:
        if column.kind == "date":
            conventions |= date_conventions(cells)
        elif column.kind == "number":
            conventions |= decimal_marks(without_signs(cells))
    return conventions


def _weights(cells: Cells) -> np.ndarray:
    weights = read_numbers(cells)
    cells.refuse(~(weights >= 0), "is no weight. Give each row a number of 0 or more.")
    if not weights.any():
        raise ValueError(f"Every weight in {quote(cells.name)} is 0. Give some rows a weight above it.")
    return weights


def _named_columns(sheet: Sheet, drop: Sequence[str], categorical: Sequence[str]) -> dict[int, Cells]:
    """The columns that have a name and are not dropped, by position."""
    dropped = set(sheet.locate(drop))
    declared = set(sheet.locate(categorical))
    kept = [at for at in range(len(sheet.names)) if at not in dropped]
    names = [sheet.names[at] for at in kept if not _NO_NAME.fullmatch(sheet.names[at])]
    columns = {at: sheet.cells(at) for at in sheet.locate(names)}
    for at in kept:
        if at not in columns and at not in declared:
            _check_unnamed(sheet.cells(at), at, is_leading=at < min(columns, default=len(sheet.names)))
    for at in sorted(declared - dropped):
        columns[at] = replace(sheet.cells(at), categorical=True)
    return columns


def _check_unnamed(cells: Cells, position: int, *, is_leading: bool) -> None:
    """A column with no name is left out if it is a saved index or a few notes, but not if it holds data."""
    filled = ~cells.no_word
    if not filled.any():
        return
    subject = f"Column {position + 1}" + (f" ({quote(cells.name)})" if cells.name else "")
    texts, _ = cells.distinct
    counts_rows = len(texts) == len(filled) and matching(cells.text, r"\d+").all()
    is_index = counts_rows or (is_leading and not is_date(cells)[filled].all())
    if not is_index and filled.mean() > 0.5:
        raise ValueError(f"{subject} of {cells.sheet.origin} holds data, but has no name. Name or remove it.")
    warn(f"{subject} is left out: it has no name.")


def _pop_target(sheet: Sheet, columns: dict[int, Cells], target: str | None) -> Cells:
    if len(columns) < 2:
        found = f"{sheet.origin} needs a target and one more named column, but has {listing(sheet.names)}"
        raise ValueError(f"{found}. If that is several names in one, pass " + option("delimiter") + ".")
    position = max(columns) if target is None else sheet.locate([target])[0]
    if position not in columns:
        raise ValueError(f"The target {target!r} has no name of its own, or is in " + option("drop") + ".")
    return columns.pop(position)


def _given_target(sheet: Sheet, y: Iterable[object]) -> Cells:
    shape = np.asarray(y, dtype=object).shape
    if shape != sheet.lines.shape:
        raise ValueError(f"y needs one value for each of the {len(sheet.lines):,} rows, not shape {shape}.")
    name = str(getattr(y, "name", None) or "y")
    return replace(sheet, names=[name], fetch=lambda _: to_arrow(y), typed=True).cells(0)
