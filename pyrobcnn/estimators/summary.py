"""How a trained model did on rows that it had not seen, beside a simple guess."""

from typing import NamedTuple

from torch import Tensor

from pyrobcnn.evaluation import scores
from pyrobcnn.likelihoods.prediction import Prediction


class HeldOutScores(NamedTuple):
    """A model's scores on held-out rows, by name, and a baseline's on the same rows."""

    rows: int
    scores: dict[str, float]
    baseline: dict[
        str, float
    ]  # of the seasonal naive forecast for series, and else of the targets' own distribution
    beats_baseline: bool  # by two standard errors, in CRPS or NLL


def held_out_scores(prediction: Prediction, y: Tensor, guess: Prediction | None = None) -> HeldOutScores:
    """Score a prediction of `y` beside the baseline's `guess`, which by default ignores the inputs."""
    ours = scores.summary_terms(prediction, y)
    baseline = scores.summary_terms(guess or prediction.ignoring_inputs(y), y)
    gains = baseline[prediction.proper_score].values - ours[prediction.proper_score].values
    gains = gains.flatten().double()
    beats_baseline = gains.mean() > 2 * scores.standard_error(gains)
    return HeldOutScores(len(y), scores.combined(ours), scores.combined(baseline), bool(beats_baseline))
