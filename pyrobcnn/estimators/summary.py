"""How a trained model did on rows that it had not seen, beside a guess that ignores the inputs."""

from typing import NamedTuple

from torch import Tensor

from pyrobcnn.evaluation import scores
from pyrobcnn.likelihoods.prediction import Prediction


class HeldOutScores(NamedTuple):
    rows: int
    scores: dict[str, float]
    baseline: dict[str, float]  # of the targets' own distribution, for every row
    beats_baseline: bool  # by two standard errors, in CRPS or NLL


def held_out_scores(prediction: Prediction, y: Tensor, past: Tensor | None = None) -> HeldOutScores:
    """A series gives its `past` targets for the baseline, which must not know the level of the latest."""
    blind = prediction.ignoring_inputs(y if past is None else past)
    ours, baseline = (scores.summary_terms(p, y) for p in (prediction, blind))
    gains = (
        (baseline[prediction.proper_score].values - ours[prediction.proper_score].values).flatten().double()
    )
    beats = bool(gains.mean() > 2 * gains.std(correction=0) / len(gains) ** 0.5)
    own, others = ({name: terms.score() for name, terms in of_one.items()} for of_one in (ours, baseline))
    return HeldOutScores(len(y), own, others, beats)
