"""Fitting an encoder to a training table."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from os import PathLike
from typing import NamedTuple, cast

import numpy as np

from pyrobcnn.data.limits import MAX_TRAINING_VALUES, check_limit
from pyrobcnn.data.names import listing, quote
from pyrobcnn.data.tables.bounds import without_signs
from pyrobcnn.data.tables.columns import Column, Quantity, num_regressors
from pyrobcnn.data.tables.dates import date_conventions, is_date
from pyrobcnn.data.tables.encoder import TableEncoder
from pyrobcnn.data.tables.entities import described_entities, numbered_entities
from pyrobcnn.data.tables.infer_columns import as_levels, infer_column
from pyrobcnn.data.tables.infer_target import as_counts, infer_target
from pyrobcnn.data.tables.local_time import local_clock
from pyrobcnn.data.tables.many_series import Roles, find_roles
from pyrobcnn.data.tables.numbers import decimal_marks, read_numbers
from pyrobcnn.data.tables.options import AUTOMATIC, ReadOptions
from pyrobcnn.data.tables.reading import Table, open_sheet
from pyrobcnn.data.tables.series import MOST_OTHER_INPUTS, is_series
from pyrobcnn.data.tables.sheet import Cells, Places, Sheet, matching
from pyrobcnn.data.tables.totals import refuse_totals
from pyrobcnn.data.tables.typed import to_arrow
from pyrobcnn.messages import option, warn

_NO_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.\d+")  # as pandas and R call a column that had none


class Encoded(NamedTuple):
    """A table's inputs, and what made them."""

    x: np.ndarray
    encoder: TableEncoder


class TrainingTable(NamedTuple):
    """The rows that have a target. `task_reason` completes the sentence "The task is … because …"."""

    x: np.ndarray  # float64 [N, Q], finite, not standardised
    y: np.ndarray  # [N], float64 values or int64 class indices
    encoder: TableEncoder
    weights: np.ndarray | None
    places: Places
    num_unlabelled: int = 0
    task_reason: str = ""
    time: int | None = None  # among the encoder's columns, if it was named or if there are many series
    plain: Callable[[], Encoded] | None = None  # of many series: gives the inputs as any other table's
    group_names: Sequence[str] = ()  # of the columns that the user named as the group
    time_name: str | None = None  # and as the time


def read_training_table(
    table: Table,
    y: Iterable[object] | None = None,
    *,
    target: str | None = None,
    task: str | None = None,
    weight: str | None = None,
    drop: Sequence[str] = (),
    categorical: Sequence[str] = (),
    group: Sequence[str] = (),
    time: str | None = None,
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
        group: The columns that name an entity with several rows, such as one of many series.
        time: The column of the rows' time. The default is a column of dates.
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

    inputs = {position: cells.where(labelled) for position, cells in columns.items()}
    named_time = None if time is None else _named_inputs(sheet, inputs, [time], "time")[0]
    named_group = _named_inputs(sheet, inputs, group, "group")
    entities = {*named_group, *numbered_entities(inputs)} - {named_time}
    roles = find_roles(inputs, named_group, named_time)
    used = _usable_inputs(sheet, inputs, roles, entities)
    if roles.keys and not group and time is None and _num_others(used, roles) > MOST_OTHER_INPUTS:
        warn(
            f"The rows look like many series, but those can have only {MOST_OTHER_INPUTS} other inputs, "
            "counting one for each category. So they are read as a table of cases. To forecast them, leave "
            "some inputs out."
        )
        roles = Roles()
        used = _usable_inputs(sheet, inputs, roles, entities)

    values = {position: column.read(inputs[position]) for position, column in used.items()}
    clock = roles.time
    if clock is None and is_series([*used.values()], [*values.values()]):
        clock = next((position for position, column in used.items() if column.kind == "date"), min(used))
    if clock is not None:
        series = np.zeros(len(targets), int) if roles.series is None else roles.series
        offsets, zone = local_clock(inputs[clock], series) if used[clock].kind == "date" else ([], "")
        if offsets:
            used[clock] = replace(cast(Quantity, used[clock]), offsets=offsets, zone=zone)
            values[clock] = used[clock].read(inputs[clock])
        if task is None and (roles.time is None or roles.is_regular or not _num_others(used, roles)):
            encoder, reason = as_counts(labels, encoder, reason)
            _, targets = encoder.read_target(labels)
    marks = decimal_marks(labels) if encoder.task == "regression" else set()

    def encoded(used: dict[int, Column], values: dict[int, np.ndarray]) -> Encoded:
        num_values = len(targets) * sum(column.width for column in used.values())
        fix = "Train on fewer rows or columns."
        check_limit(num_values, MAX_TRAINING_VALUES, sheet.origin, "values once encoded", fix)
        conventions = marks | _conventions([(column, inputs[position]) for position, column in used.items()])
        whole = replace(encoder, columns=[*used.values()], conventions=sorted(conventions))
        return Encoded(whole.expand([*values.values()]), whole)

    def cases(used: dict[int, Column], values: dict[int, np.ndarray]) -> Encoded:
        levels = {position: as_levels(inputs[position]) for position in described_entities(used, values)}
        codes = {position: column.read(inputs[position]) for position, column in levels.items()}
        return encoded(used | levels, values | codes)

    def plain() -> Encoded:
        own = _usable_inputs(sheet, inputs, Roles(), entities)
        return cases(own, {position: column.read(inputs[position]) for position, column in own.items()})

    x, fitted = cases(used, values) if clock is None else encoded(used, values)
    return TrainingTable(
        x,
        targets,
        fitted,
        weights=None if weighing is None else _weights(sheet.cells(weighing).where(labelled)),
        places=Places(sheet.noun, sheet.lines[labelled]),
        num_unlabelled=int((~labelled).sum()),
        task_reason=reason,
        time=None if roles.time is None else [*used].index(roles.time),
        plain=cache(plain) if roles.keys else None,
        group_names=[inputs[position].name for position in named_group],
        time_name=None if named_time is None else inputs[named_time].name,
    )


def _named_inputs(sheet: Sheet, inputs: dict[int, Cells], names: Sequence[str], role: str) -> list[int]:
    positions = [*dict.fromkeys(sheet.locate(names))]
    for position in positions:
        if position not in inputs:
            name = quote(sheet.names[position])
            raise ValueError(option(role) + f" names {name}, which is the target, the weight or dropped.")
    return positions


def _usable_inputs(
    sheet: Sheet, inputs: dict[int, Cells], roles: Roles, entities: Collection[int]
) -> dict[int, Column]:
    """The encoding of each input that can be encoded, by its position."""
    found = {}
    for position, cells in inputs.items():
        infer = as_levels if position in entities else infer_column
        found[position] = roles.columns.get(position) or infer(cells)
    used = {position: column for position, column in found.items() if column is not None}
    if not used:
        raise ValueError(f"{sheet.origin} has no numbers, dates or categories to predict the target from.")
    return used


def _num_others(used: dict[int, Column], roles: Roles) -> int:
    return sum(num_regressors(column) for position, column in used.items() if position not in roles.columns)


def _conventions(used: Sequence[tuple[Column, Cells]]) -> set[str]:
    """The decimal mark and the order of dates, as far as the inputs settle them."""
    conventions = set[str]()
    for column, cells in used:
        if column.kind == "date":
            conventions |= date_conventions(cells.unique()[0])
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
