"""`method="auto"`: a few models, mixed by how well each predicts the rows that it has not seen."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from pyrobcnn.estimators.tables import gps, linear, networks
from pyrobcnn.estimators.tables.candidate import Candidate
from pyrobcnn.estimators.tables.design import Design
from pyrobcnn.estimators.tables.entities import entities_of
from pyrobcnn.estimators.tables.heads import Head, head_of
from pyrobcnn.estimators.tables.new_values import Judge, with_new_values
from pyrobcnn.estimators.tables.task import TableTask, Trained, Trial
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.poisson import CountLikelihood
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.messages import option, warn
from pyrobcnn.prediction.blocks import held_out_curve
from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.units import Units
from pyrobcnn.training.folds import Folds, deal

_WORDS = {"networks": "five dropout networks", "linear": "a sparse linear model", "gp": "five GPs"}
_MOST_HELD = 600  # rows of each fold that are scored
_COMPARED = 100  # and whose spreads are compared
_PRIOR_ROWS = 0.3  # that each candidate is credited with
_TOO_NARROW = 1.5  # the factor that held-out counts ask for
LEAST_WEIGHT = 0.05  # of a member that is worth keeping


def choose(task: TableTask) -> Trained:
    """Train the candidates that suit a table, and mix and calibrate them on the held-out rows.

    Args:
        task: The table and the estimator's settings.

    Returns:
        The mixture, with its held-out predictions and each candidate's score and weight.
    """
    entities = entities_of(task)
    groups = None if entities is None else entities.groups
    folds = deal(
        task.x, task.y, task.weights, task.seed, stratify=task.num_classes is not None, groups=groups
    )
    design = Design(task.encoder, folds.x, folds.y, folds.weights, embeds=True, dates=True)
    inputs = design.held_out(task.seed, folds.held.argmax(1))
    trained, judges = _mixture(task, folds._replace(x=inputs), design)
    if entities is not None:
        entities = entities._replace(groups=cast(Tensor, folds.groups))
    return with_new_values(trained, task, design, judges, entities)


def _mixture(task: TableTask, folds: Folds, design: Design) -> tuple[Trained, list[Judge]]:
    """The model of the design's inputs, which `folds` holds, and its counterpart without each fold."""
    head = head_of(task.likelihood, folds.x, folds.y, folds.weights, task.num_classes)
    candidates = _candidates(task, folds, design, head)
    each_fold = (folds.held_out(fold, _MOST_HELD) for fold in range(folds.held.shape[1]))
    held = {fold: rows for fold, rows in enumerate(each_fold) if len(rows)}
    if not held:  # every class has one row
        return Trained(candidates["networks"].whole, f"{_WORDS['networks']}."), []

    counts = torch.cat([folds.weights[rows] * folds.held[rows, fold] for fold, rows in held.items()])
    curves = {name: _held_out(candidate, folds, held, task.seed) for name, candidate in candidates.items()}
    log_probs = {name: curve.log_probs(1.0).cpu() for name, curve in curves.items()}
    scores = {name: float(values @ counts / counts.sum()) for name, values in log_probs.items()}
    weights = stacking_weights(log_probs, counts)

    mixed_curve = HeldOut.mix([curves[name] for name in weights], torch.tensor([*weights.values()]))
    factor = _factor(mixed_curve, counts)
    is_counts = isinstance(head.likelihood, CountLikelihood)
    if is_counts and factor > _TOO_NARROW:
        warn(
            f"The held-out counts vary more than {task.likelihood} allows, so the intervals are too narrow. "
            "Leave out " + option("likelihood") + ", and the default will fit their shape."
        )
    if is_counts:  # widening a long tail would raise its mean
        factor = 1.0

    judges = []
    predictions: list[Prediction] = []
    for fold, rows in held.items():
        unseen = _mixed([candidates[name].without[fold] for name in weights], weights, factor)
        judges.append(Judge(unseen, folds.held[:, fold].nonzero()[:, 0]))
        predictions.append(unseen.predict(folds.x[rows], _num_draws(folds), seed=task.seed, progress=False))
    held_out = Trial(predictions[0].join(predictions), folds.y[torch.cat([*held.values()])])

    posterior = _mixed([candidates[name].whole.to(task.device) for name in weights], weights, factor)
    if task.num_classes is None and not is_counts and _may_narrow(head):
        inputs = [folds.x[rows] for rows in held.values()]
        posterior.calibration *= _narrowing(posterior, predictions, inputs, head.units, task.seed)
    chosen = f"{_in_words(weights)}. {head.words}".strip()
    return Trained(posterior, chosen, held_out, scores, weights), judges


def stacking_weights(log_probs: dict[str, Tensor], counts: Tensor) -> dict[str, float]:
    """Find the mixture that gives the held-out rows the highest density, by EM.

    Args:
        log_probs: Each candidate's log density of the rows, [N].
        counts: The weight of each row, [N].

    Returns:
        Weights that sum to 1. A candidate under `LEAST_WEIGHT` is left out.
    """
    table = torch.stack([*log_probs.values()], 1).nan_to_num(-1e30, neginf=-1e30)
    weights = torch.full((len(log_probs),), 1 / len(log_probs), dtype=torch.float64)
    for _ in range(200):
        responsibilities = (table + weights.log()).softmax(1)
        weights = counts @ responsibilities + _PRIOR_ROWS
        weights /= weights.sum()
    weights = weights * (weights >= LEAST_WEIGHT)
    return {name: float(w / weights.sum()) for name, w in zip(log_probs, weights, strict=True) if w > 0}


def _candidates(task: TableTask, folds: Folds, design: Design, head: Head) -> dict[str, Candidate]:
    candidates = {"networks": networks.train(task, folds, design, head)}
    if task.num_classes is None and task.likelihood == "auto":
        if linear.suits(folds):
            candidates["linear"] = linear.train(folds, head.units, design.is_about_evidence(), task.seed)
        if gps.suits(folds) and not design.codes:  # a GP would read a row's target off its level's others
            candidates["gp"] = gps.train(task, folds, head.units)
    return candidates


def _num_draws(folds: Folds) -> int:
    return min(max(10_000 // len(folds.x), 10), 100)


def _held_out(candidate: Candidate, folds: Folds, held: dict[int, Tensor], seed: int) -> HeldOut:
    """The density of each fold's rows under the model that has not seen them."""
    parts = [
        held_out_curve(candidate.without[fold], folds.x[rows], folds.y[rows], _num_draws(folds), seed)
        for fold, rows in held.items()
    ]
    return HeldOut.join(parts)


def _factor(curve: HeldOut, counts: Tensor) -> float:
    """The members have learned their own noise, so the factor is near 1, unless many rows say otherwise."""
    search = curve.search._replace(reach=min(curve.search.reach, 2.0), prior_scale=0.3)
    weighted = HeldOut(lambda factor: counts * curve.log_probs(factor), search)
    return weighted.best_factor(warn=False)


def _may_narrow(head: Head) -> bool:
    """Narrowing draws each part of a distribution towards its centre, which is wrong for separate parts.

    A far group is such a part. So are the positive targets, if many others are zero.
    """
    return head.apart is None and getattr(head.likelihood, "floors", None) is None


def _narrowing(
    whole: Posterior | Ensemble,
    predictions: Sequence[Prediction],
    inputs: Sequence[Tensor],
    units: Units,
    seed: int,
) -> float:
    """Calibration sees one fold's model at a time. Their mixture errs less, so it should be no wider."""

    def widths(prediction: Prediction) -> Tensor:
        lower, upper = cast(RegressionPrediction, prediction).interval(0.9)
        return units.targets(upper) - units.targets(lower)  # where the factor acts

    alone = torch.cat([widths(part)[:_COMPARED] for part in predictions])
    x = torch.cat([rows[:_COMPARED] for rows in inputs])
    together = widths(whole.predict(x, 20, seed=seed, progress=False))
    ratios = (alone / together).nan_to_num(1.0)
    return ratios.median().clamp(0.5, 1.0).item()


def _mixed(
    members: Sequence[Posterior | Ensemble], weights: dict[str, float], factor: float
) -> Posterior | Ensemble:
    mixed = members[0]
    if len(members) > 1:
        mixed = Ensemble([member.to(mixed.device) for member in members], [*weights.values()])
    mixed.calibration = factor
    return mixed


def _in_words(weights: dict[str, float]) -> str:
    if len(weights) == 1:
        return _WORDS[next(iter(weights))]
    return ", ".join(f"{_WORDS[name]} ({weight:.0%})" for name, weight in weights.items())
