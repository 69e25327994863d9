"""Deciding the task and the classes from a training table's target column."""

import numpy as np

from pyrobcnn.data.limits import MAX_CLASSES, check_limit
from pyrobcnn.data.names import fold, listing, quote
from pyrobcnn.data.tables.infer_columns import FEW, group_spellings, infer_kind, is_identifier, warn_of_slips
from pyrobcnn.data.tables.numbers import find_unit, is_number, read_numbers
from pyrobcnn.data.tables.schema import TASKS, TableSchema
from pyrobcnn.data.tables.sheet import Cells
from pyrobcnn.messages import option


def infer_target(cells: Cells, task: str | None) -> tuple[TableSchema, str]:
    """A schema with no input columns yet, and the reason for its task."""
    if task not in (None, *TASKS):
        raise ValueError(f"The task is 'regression' or 'classification', not {task!r}.")
    if cells.no_quantity.all():
        raise ValueError(
            f"{_subject(cells)} is empty. Fill it in, or name another column with " + option("target") + "."
        )
    task, reason = (task, "it was asked for") if task else _infer_task(cells)
    if task == "regression":
        return TableSchema(cells.name, "regression", [], [], find_unit(cells)), reason
    classes = _number_classes(cells) or _word_classes(cells)
    check_limit(len(classes), MAX_CLASSES, _subject(cells), "classes", "Check the target and the task.")
    if len(classes) < 2:
        raise ValueError(
            f"{_subject(cells)} has a single class, {listing(classes)}, so there is nothing to learn. "
            "Add rows of another class, or name another column with " + option("target") + "."
        )
    return TableSchema(cells.name, "classification", classes, []), reason


def _infer_task(cells: Cells) -> tuple[str, str]:
    kind, unit = infer_kind(cells)
    name = quote(cells.name)
    if kind == "number":
        values = read_numbers(cells, unit)[~cells.no_quantity]
        distinct = np.unique(values)
        if not unit and len(distinct) <= min(FEW, max(2, len(values) / 3)) and (distinct % 1 == 0).all():
            return "classification", f"{name} holds only {len(distinct)} different whole numbers"
        return "regression", f"{name} holds numbers, with {len(distinct):,} different values"
    count = len(group_spellings(cells))
    if kind == "date" or is_identifier(count, int((~cells.no_word).sum())):
        what = "dates" if kind == "date" else f"{count:,} different texts, like an identifier"
        raise ValueError(
            f"{_subject(cells)} holds {what}. Name the column to predict with "
            + option("target")
            + ", or pass "
            + option("task", "classification")
            + " if these are classes."
        )
    return "classification", f"{name} holds text, with {count:,} different values"


def _number_classes(cells: Cells) -> list[str]:
    """The classes in numerical order, or none if some label is not a number that a float holds exactly."""
    cells = cells.where(~cells.no_quantity)
    if not is_number(cells).all():
        return []
    values, rows = np.unique(read_numbers(cells) + 0.0, return_index=True)
    if np.abs(values).max() >= 1e15:
        return []
    texts = cells.text.take(rows).to_pylist()  # digits are kept as written, for codes such as 007
    return [
        text if text.isdigit() else np.format_float_positional(value, trim="-")
        for text, value in zip(texts, values, strict=True)
    ]


def _word_classes(cells: Cells) -> list[str]:
    groups = group_spellings(cells)
    if merged := next((group for group in groups if len(group) > 1), None):
        message = (
            f"Labels that differ only in letter case or spacing are one class, such as {listing(merged, 3)}."
        )
        cells.sheet.warn("merged labels", message)
    texts, positions = cells.distinct
    if (marked := cells.no_word & np.array([fold(text) != "" for text in texts])[positions]).any():
        cells.sheet.warn(
            "marked labels", f"{cells.cite(marked)} is read as no label. If it is a class, rename it."
        )
    classes = [group[0] for group in groups]
    warn_of_slips(cells, classes)
    return classes


def _subject(cells: Cells) -> str:
    return f"The target column {quote(cells.name)} of {cells.sheet.path}"
