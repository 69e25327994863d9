"""One method's result on held-out rows, with standard errors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.evaluation import scores
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.history import History

_RESAMPLES = 100


class ClassScores(NamedTuple):
    rows: int
    recall: float | None
    auc: float | None  # of this class against the rest


@dataclass(frozen=True)
class Result:
    method: str
    prediction: Prediction  # of every test row, each from the split that held it out
    history: History  # of the first split
    scores: dict[str, float]
    standard_errors: dict[str, float]
    log_probs: Tensor
    seconds: float  # to train and predict, for one split

    @classmethod
    def of(cls, method: str, prediction: Prediction, y: Tensor, history: History, seconds: float) -> "Result":
        """The standard errors are bootstrapped over the test rows."""
        terms, generator = scores.summary_terms(prediction, y), torch.Generator().manual_seed(0)
        resamples = [torch.randint(len(y), (len(y),), generator=generator) for _ in range(_RESAMPLES)]
        summary = {name: of_score.score() for name, of_score in terms.items()}
        errors = {
            name: float(torch.tensor([*map(of_score.score, resamples)]).std())
            for name, of_score in terms.items()
        }
        return cls(method, prediction, history, summary, errors, prediction.log_prob(y).double(), seconds)

    def ties_with(self, best: "Result") -> bool:
        """Whether the log-likelihoods lie within two standard errors, compared row by row."""
        lead = best.log_probs - self.log_probs
        return bool(lead.mean() <= 2 * lead.std(correction=0) / len(lead) ** 0.5)

    def to_json(self, best: "Result") -> dict[str, object]:
        own = {name: getattr(self, name) for name in ("method", "scores", "standard_errors", "seconds")}
        own["scores"], own["standard_errors"] = (
            {name: value if math.isfinite(value) else None for name, value in values.items()}
            for values in (self.scores, self.standard_errors)
        )
        return own | {"ties_with_best": self.ties_with(best)}


def by_class(prediction: ClassPrediction, y: Tensor) -> list[ClassScores]:
    results = []
    for code, probs in enumerate(prediction.probs.T):
        own, count = y == code, int((y == code).sum())
        recall = float((prediction.labels[own] == code).double().mean()) if count else None
        results.append(
            ClassScores(count, recall, scores.auroc(probs[~own], probs[own]) if 0 < count < len(y) else None)
        )
    return results


def ranked(results: list[Result]) -> list[Result]:
    """Best held-out log-likelihood first."""
    return sorted(results, key=lambda result: -result.log_probs.mean().item())
