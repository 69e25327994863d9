"""Deciding the task and the classes from a training table's target column."""

import numpy as np

from pyrobcnn.data.limits import MAX_CLASSES, check_limit
from pyrobcnn.data.names import Label, listing, quote
from pyrobcnn.data.tables.bounds import bound_signs, is_bound
from pyrobcnn.data.tables.columns import Lookup
from pyrobcnn.data.tables.encoder import TASKS, TableEncoder
from pyrobcnn.data.tables.infer_columns import (
    FEW,
    group_spellings,
    infer_kind,
    is_codes,
    is_identifier,
)
from pyrobcnn.data.tables.not_available import with_words
from pyrobcnn.data.tables.numbers import find_unit, is_number, read_numbers
from pyrobcnn.data.tables.sheet import Cells, matching
from pyrobcnn.messages import option, warn

_OTHER_COLUMN = "name another column with " + option("target") + "."


def infer_target(cells: Cells, task: str | None) -> tuple[TableEncoder, str]:
    """Decide what a target column holds.

    Args:
        cells: The column.
        task: "regression" or "classification", or None to infer it.

    Returns:
        An encoder with no input columns yet, and the reason for its task.
    """
    subject = f"The target column {quote(cells.name)} of {cells.sheet.origin}"
    if task not in (None, *TASKS):
        raise ValueError(f"The task is 'regression' or 'classification', not {task!r}.")
    if cells.no_quantity.all():
        raise ValueError(f"{subject} is empty. Fill it in, or " + _OTHER_COLUMN)
    reason = "it was asked for"
    if task is None:
        task, reason = _infer_task(cells, subject)
    if task == "regression":
        return TableEncoder(cells.name, "regression", [], [], find_unit(cells)), reason
    classes = _number_classes(cells.where(~cells.no_quantity)) or _word_classes(with_words(cells))
    check_limit(len(classes), MAX_CLASSES, subject, "classes", "Check the target and the task.")
    if len(classes) < 2:
        raise ValueError(f"{subject} has a single class, {listing(classes)}. Add more, or " + _OTHER_COLUMN)
    return TableEncoder(cells.name, "classification", classes, [], labels=_own_labels(cells, classes)), reason


def as_counts(cells: Cells, encoder: TableEncoder, reason: str) -> tuple[TableEncoder, str]:
    """Revise what `infer_target` gave, for a series: its whole numbers are counts, unless there are two."""
    holds_numbers = (is_number(cells) | cells.no_quantity).all()
    if len(encoder.classes) <= 2 or not holds_numbers or infer_kind(cells)[0] != "number":
        return encoder, reason
    return TableEncoder(cells.name, "regression", [], []), f"{quote(cells.name)} holds the counts of a series"


def _infer_task(cells: Cells, subject: str) -> tuple[str, str]:
    kind, unit = infer_kind(cells)
    name = quote(cells.name)
    if kind == "number":
        values = read_numbers(cells, unit)[~cells.no_quantity]
        distinct = np.unique(values)
        are_few = len(distinct) <= min(FEW, max(2, len(values) / 3))
        are_whole = (distinct % 1 == 0).all()
        if are_few and are_whole and not unit:
            return "classification", f"{name} holds only {len(distinct)} different whole numbers"
        return "regression", f"{name} holds numbers, with {len(distinct):,} different values"
    count = len(group_spellings(with_words(cells)))
    if kind == "date" or is_identifier(cells, count):
        for sign in bound_signs(cells):
            cells.refuse(is_bound(cells, sign), "is a bound, and a target must be exact. Write its number.")
        what = "dates" if kind == "date" else f"{count:,} different texts, like an identifier"
        raise ValueError(f"{subject} holds {what}. Pass " + option("task") + ", or " + _OTHER_COLUMN)
    what = "categories" if cells.categorical else "text"
    return "classification", f"{name} holds {what}, with {count:,} different values"


def _number_classes(cells: Cells) -> list[str]:
    """In numerical order, if all are numbers. Only whole ones are merged: 1.0 is 1, but 1.10 is not 1.1."""
    if not is_number(cells).all() or is_codes(cells):
        return []
    values = read_numbers(cells)
    texts = cells.text.to_pylist()
    are_whole = (values % 1 == 0).all() and np.abs(values).max() < 1e15
    stored_as_text = cells.sheet.typed and cells.is_text
    if are_whole and not stored_as_text:
        return [str(int(value)) for value in np.unique(values)]
    return [text for _, text in sorted(set(zip(values, texts, strict=True)))]


def _word_classes(cells: Cells) -> list[str]:
    groups = group_spellings(cells)
    merged = next((group for group in groups if len(group) > 1), None)
    if merged:
        alike = "Labels that differ only in case, spacing or a full stop"
        warn(f"{alike} are one class, such as {listing(merged, 3)}.")
    fix = "is read as no label. If it is a class, name the column in " + option("categorical") + "."
    cells.warn(cells.no_word & ~matching(cells.text, ""), fix)
    return [group[0] for group in groups]


def _own_labels(cells: Cells, classes: list[str]) -> list[Label]:
    """The first value of each class, where values have types that JSON can hold."""
    codes, rows = np.unique(Lookup(classes).find(cells), return_index=True)
    labels = cells.values.take(rows[codes >= 0]).to_pylist()
    return labels if cells.sheet.typed and isinstance(labels[0], Label) else []
