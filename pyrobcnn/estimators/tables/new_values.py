"""What a value that training never saw costs a prediction, measured by hiding the values of held-out rows."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.estimators.tables.design import Design, additive
from pyrobcnn.estimators.tables.entities import Entities
from pyrobcnn.estimators.tables.task import TableTask, Trained, Trial
from pyrobcnn.estimators.tables.widening import NUM_DRAWS, Widening, allowing_for, less_sure
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.seeding import Stream, derive

_LEVEL_ROWS = 1500  # that are scored for a column of levels
_CATEGORY_ROWS = 2000  # for all the columns of categories
_MOST_TESTED = 40  # of those columns. Any others take the median of these
_NESTED = 1.1  # outer levels that an inner one meets, on average
_SCARCE = 5  # rows, below which a value counts for less than the others


class Judge(NamedTuple):
    """A calibrated model of a design's inputs, and the positions of the rows that it has not trained on."""

    posterior: Posterior | Ensemble
    rows: Tensor


class _Hidden(NamedTuple):
    """Some rows in which one column's value is shown as new."""

    rows: Tensor
    inputs: Tensor
    weights: Tensor  # under which each value counts alike
    num_values: int


def with_new_values(
    trained: Trained, task: TableTask, design: Design, judges: Sequence[Judge], entities: Entities | None
) -> Trained:
    """Give a model of a design's inputs the `derived` that makes those, and that widens for new values.

    Args:
        trained: The model.
        task: The table.
        design: Of the rows that the model trained on.
        judges: Models like it, each with the rows that test it.
        entities: What those rows were held out by.

    Returns:
        The same model. If there are entities, its trial has parts for the known ones and the new.
    """
    owners = torch.full([len(design.x)], -1)
    for index, judge in enumerate(judges):
        owners[judge.rows] = index
    known = design.held_out(task.seed, owners)
    tested = _tested_categories(design)
    with Stream(derive(task.seed, "hidden")):
        categories = _hidden_categories(design, known, owners, tested)
        levels = _hidden_levels(design, known, owners, entities)
    kappas = _added(categories + levels, design, judges, owners, task.seed)
    of_categories, of_levels = kappas.tensor_split([len(tested)])

    untested = of_categories.median().repeat(design.derived.categories.bounds.shape[1])
    added = torch.cat([untested.index_copy(0, tested, of_categories), of_levels])
    trained = replace(trained, derived=design.derived._replace(added=added))
    if entities is None:
        return trained
    if entities.position is None:
        if not isinstance(trained.held_out, Trial):
            return trained
        return replace(
            trained, held_out=trained.held_out._replace(kind=f"with a new pair of {entities.name}")
        )

    def trial(rows: Tensor, inputs: Tensor, factor: float, kind: str) -> list[Trial]:
        if not len(rows):
            return []
        order = owners[rows].argsort(stable=True)
        parts = [
            _widened(judge.posterior, inputs[owners[rows] == index], design, factor, task.seed)
            for index, judge in enumerate(judges)
            if (owners[rows] == index).any()
        ]
        return [Trial(parts[0].join(parts), design.y[rows[order]], None, kind)]

    hidden = levels[entities.position]
    factor = math.sqrt(1 + of_levels[entities.position])
    new = trial(hidden.rows, hidden.inputs, factor, f"whose {entities.name} is new")
    rows = ((owners >= 0) & design.is_known(known, entities.position)).nonzero()[:, 0]
    rows = rows[:: 1 + len(rows) // _LEVEL_ROWS]
    parts = trial(rows, known[rows], 1.0, f"whose {entities.name} is known") + new
    whole = new[0] if new and (task.group_names or trained.held_out is None) else trained.held_out
    return replace(trained, held_out=whole._replace(parts=parts)) if isinstance(whole, Trial) else trained


def _tested_categories(design: Design) -> Tensor:
    """The positions of the columns of categories whose values go most with the target."""
    categories = design.derived.categories
    num_columns = categories.bounds.shape[1]
    if num_columns <= _MOST_TESTED:
        return torch.arange(num_columns)
    targets = additive(design.y, design.weights)
    sums = design.x.T @ (targets - targets.mean(0))
    explained = sums.square().sum(1) / design.x.sum(0).clamp_min(1)
    return categories.owners.bincount(explained, num_columns)[:num_columns].topk(_MOST_TESTED).indices


def _hidden_categories(design: Design, known: Tensor, owners: Tensor, tested: Tensor) -> list[_Hidden]:
    bounds = design.derived.categories.bounds
    hidden = []
    for column in tested.tolist():
        codes = design.x[:, slice(*bounds[:, column])].argmax(1)
        rows, weights = _sample(codes, owners >= 0, _CATEGORY_ROWS // len(tested))
        marks = F.one_hot(torch.full_like(rows, column), bounds.shape[1])
        inputs = design.with_new_categories(known[rows], rows, marks)
        hidden.append(_Hidden(rows, inputs, weights, len(codes[rows].unique())))
    return hidden


def _hidden_levels(design: Design, known: Tensor, owners: Tensor, entities: Entities | None) -> list[_Hidden]:
    """A network can tell an entity by its other columns, so only those that were held out whole are new."""
    hidden = []
    for column, codes in enumerate(design.codes):
        may_serve = owners >= 0
        if entities is not None and column == entities.position and (entities.groups[may_serve] >= 0).any():
            may_serve &= entities.groups >= 0
        rows, weights = _sample(codes, may_serve, _LEVEL_ROWS)
        marks = torch.tensor([_is_nested(other, codes) for other in design.codes])
        inputs = design.with_new_levels(known[rows], marks.expand(len(rows), -1))
        hidden.append(_Hidden(rows, inputs, weights, len(codes[rows].unique())))
    return hidden


def _is_nested(inner: Tensor, outer: Tensor) -> bool:
    """Whether a new outer level brings a new inner one, as a new district brings new schools."""
    pairs = inner * (outer.max() + 1) + outer
    return len(pairs.unique()) <= _NESTED * len(inner.unique())


def _sample(codes: Tensor, may_serve: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The positions of about `count` rows, and weights under which each of their `codes` counts alike."""
    weights = may_serve / codes.bincount()[codes].clamp_min(_SCARCE)
    chances = (count * weights / weights.sum()).clamp_max(1)
    rows = (torch.rand(len(codes)) < chances).nonzero()[:, 0]
    return rows, weights[rows] / chances[rows]


def _added(
    hidden: list[_Hidden], design: Design, judges: Sequence[Judge], owners: Tensor, seed: int
) -> Tensor:
    """The variance that a new value adds, for each column. One pass of each judge scores all of them."""
    if not sum(len(own.rows) for own in hidden):
        return torch.zeros(len(hidden), dtype=torch.float64)
    rows = torch.cat([own.rows for own in hidden])
    inputs = torch.cat([own.inputs for own in hidden])
    shares = design.derived.class_shares
    parts = [
        Widening.of_rows(judge.posterior, inputs[its], design.y[rows[its]], shares, seed).log_probs
        for index, judge in enumerate(judges)
        if (its := owners[rows] == index).any()
    ]
    table = torch.cat(parts, 1)
    in_order = table[:, owners[rows].argsort(stable=True).argsort()]
    added = []
    for own, part in zip(hidden, in_order.split([len(own.rows) for own in hidden], 1), strict=True):
        kappa = Widening(part).added(own.weights, torch.ones(1))
        added.append(kappa * allowing_for(max(own.num_values, 1)))
    return torch.tensor(added, dtype=torch.float64)


def _widened(
    posterior: Posterior | Ensemble, x: Tensor, design: Design, factor: float, seed: int
) -> Prediction:
    shares = design.derived.class_shares
    if shares is not None:
        return less_sure(posterior.predict(x, NUM_DRAWS, seed=seed, progress=False), shares, factor)
    wider = copy.copy(posterior)
    wider.calibration *= factor
    return wider.predict(x, NUM_DRAWS, seed=seed, progress=False)
