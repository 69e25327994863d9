"""How a trained model did on rows that it had not seen, beside a simple guess."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from torch import Tensor

from pyrobcnn.estimators.tables.task import Trial
from pyrobcnn.evaluation import scores
from pyrobcnn.evaluation.class_scores import ClassScores, by_class, ranking_scores
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction


class HeldOutScores(NamedTuple):
    """A model's scores on held-out rows, and a baseline's on the same rows.

    Attributes:
        rows: How many were held out.
        scores: By name. A classifier's include "auc" and "average_precision".
        baseline: Those of the seasonal naive forecast for series, and else of the targets' own distribution.
        beats_baseline: Whether the model is better by two standard errors, in CRPS or NLL.
        classes: The scores of each class, in the order of the probabilities. A regressor has none.
        kind: What sets those rows apart, if anything does, such as "with the latest 'date'".
        parts: The scores on other kinds of held-out row, by kind, such as "whose 'shop' is new".
    """

    rows: int
    scores: dict[str, float]
    baseline: dict[str, float]
    beats_baseline: bool
    classes: list[ClassScores]
    kind: str
    parts: Mapping[str, "HeldOutScores"]


def held_out_scores(
    prediction: Prediction,
    y: Tensor,
    guess: Prediction | None = None,
    kind: str = "",
    parts: Sequence[Trial] = (),
) -> HeldOutScores:
    """Score a `Trial`, given as its fields. The baseline's `guess` ignores the inputs by default."""
    guess = guess or prediction.ignoring_inputs(y)
    our_terms = scores.summary_terms(prediction, y)
    baseline_terms = scores.summary_terms(guess, y)
    gains = baseline_terms[prediction.proper_score].values - our_terms[prediction.proper_score].values
    gains = gains.flatten().double()
    beats_baseline = bool(gains.mean() > 2 * scores.standard_error(gains))

    ours = scores.combined(our_terms)
    baseline = scores.combined(baseline_terms)
    classes = []
    if isinstance(prediction, ClassPrediction):
        classes = by_class(prediction, y)
        ours |= ranking_scores(classes)
        baseline |= ranking_scores(by_class(cast(ClassPrediction, guess), y))
    others = {part.kind: held_out_scores(*part) for part in parts}
    return HeldOutScores(len(y), ours, baseline, beats_baseline, classes, kind, others)
