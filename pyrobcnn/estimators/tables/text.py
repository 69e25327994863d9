"""Turning a table's free text into scores, which any method then takes as inputs."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import rankdata
from torch import Tensor

from pyrobcnn.data.names import quote
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.data.tables.columns import Category, Quantity
from pyrobcnn.data.tables.free_text import Prose, Text
from pyrobcnn.data.tables.training import Encoded
from pyrobcnn.estimators.tables.drift import timeline_of
from pyrobcnn.estimators.tables.entities import entities_of
from pyrobcnn.estimators.tables.task import TableTask
from pyrobcnn.messages import warn
from pyrobcnn.training.folds import fold_of_each_row
from pyrobcnn.training.text_scores import Rows, cross_fit, inputs_of

_NUM_FOLDS = 5
_MOST_SCORES = 32


def with_text_scored(task: TableTask, *, is_forecast: bool = False) -> TableTask:
    """The task with each column of `Prose` replaced by the `Text` that is learned from its rows.

    A row's inputs come from a fit that has not seen its target, so they are like those of a new row.

    Args:
        task: Rows that all have a weight above 0.
        is_forecast: Whether they are series. Notes beside a few of them are then left out, since a model
            that read them could not forecast without them.
    """
    if is_forecast:
        task = _without_notes(task)
    if task.plain is not None:
        task = replace(task, plain=cache(partial(_plain, task)))
    columns = [*task.encoder.columns]
    if not any(isinstance(column, Prose) for column in columns):
        return task
    parts = _by_column(task)
    weights = (task.row_weights / task.row_weights.mean()).numpy()
    shared = (_targets(task), _other_inputs(task), weights, *_folds(task))
    for position, column in enumerate(task.encoder.columns):
        if isinstance(column, Prose):
            rows = Rows(parts[position][:, 0].numpy(), *shared)
            columns[position], inputs = cross_fit(column, rows, progress=task.progress)
            parts[position] = torch.from_numpy(inputs)
    return replace(task, x=torch.cat(parts, 1), encoder=replace(task.encoder, columns=columns))


def inputs_under(encoder: TableEncoder, task: TableTask) -> Tensor:
    """The task's rows as a model takes them, [N, Q], given the encoder that it got from that table."""
    if not encoder.keys:
        task = task.as_table()
    learned = {column.name: column for column in encoder.columns if isinstance(column, Text)}
    parts = []
    for column, part in zip(task.encoder.columns, _by_column(task), strict=True):
        if not isinstance(column, Prose):
            parts.append(part)
        elif column.name in learned:
            parts.append(torch.from_numpy(inputs_of(learned[column.name], column, part[:, 0].numpy())))
    return torch.cat(parts, 1)


def _by_column(task: TableTask) -> list[Tensor]:
    return [*task.x.split([column.width for column in task.encoder.columns], 1)]


def _without_notes(task: TableTask) -> TableTask:
    columns = task.encoder.columns
    parts = _by_column(task)
    kept = []
    for position, column in enumerate(columns):
        if isinstance(column, Prose) and parts[position].median() == 0:
            warn(f"Column {quote(column.name)} is left out of the series: under half its cells hold text.")
        else:
            kept.append(position)
    return replace(
        task,
        x=torch.cat([parts[position] for position in kept], 1),
        encoder=replace(task.encoder, columns=[columns[position] for position in kept]),
        time=None if task.time is None else kept.index(task.time),
    )


def _plain(task: TableTask) -> Encoded:
    """What the task's `plain` gives, with the text of the task's own rows scored."""
    table = with_text_scored(task.as_table())
    x = np.zeros((int(task.rows.max()) + 1, table.encoder.width))
    x[task.rows.numpy()] = table.x.numpy()
    return Encoded(x, table.encoder)


def _folds(task: TableTask) -> tuple[np.ndarray, np.ndarray]:
    """Each row's fold, and whether it is among the latest, which are held out from all the folds."""
    entities = entities_of(task)
    groups = None if entities is None else entities.groups
    folds = fold_of_each_row(task.x, task.y, _NUM_FOLDS, task.seed, stratify=False, groups=groups)
    is_latest = np.zeros(len(folds), bool)
    timeline = timeline_of(task)
    for _, within in [] if timeline is None else timeline.stretches(1):
        is_latest[within.numpy()] = True
    return folds.numpy(), is_latest


def _targets(task: TableTask) -> np.ndarray:
    """What the scores predict, [N, S]. Where there would be too many, they predict random projections."""
    if task.num_classes is None:
        targets = _normal_scores(task.y.numpy())
        return targets @ _codes(targets.shape[1], task.seed)
    if task.num_classes == 2:
        return task.y.double().numpy()[:, None]
    return _codes(task.num_classes, task.seed)[task.y.numpy()]


def _codes(count: int, seed: int) -> np.ndarray:
    if count <= _MOST_SCORES:
        return np.eye(count)
    return np.random.default_rng(seed).normal(size=(count, _MOST_SCORES))


def _other_inputs(task: TableTask) -> np.ndarray:
    """The numbers, dates and categories, after a column of zeros that stands in if there are none."""
    pairs = zip(task.encoder.columns, _by_column(task), strict=True)
    parts = [
        _normal_scores(part.numpy()) for column, part in pairs if isinstance(column, Quantity | Category)
    ]
    return np.hstack([np.zeros((len(task.x), 1)), *parts])


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Of each column's ranks, so that neither its scale nor its tails matter."""
    return ndtri((rankdata(values, axis=0) - 0.5) / len(values))
