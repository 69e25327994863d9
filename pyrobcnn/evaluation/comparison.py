"""One method's result on held-out rows, with standard errors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobcnn.evaluation import scores
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.history import History

_RESAMPLES = 100


@dataclass(frozen=True)
class Result:
    """What one method scored on the test rows of a comparison."""

    method: str
    prediction: Prediction  # of every test row, each from the split that held it out
    history: History  # of the first split
    scores: dict[str, float]
    standard_errors: dict[str, float]
    log_probs: Tensor
    seconds: float  # to train and predict, for one split

    @classmethod
    def of(cls, method: str, prediction: Prediction, y: Tensor, history: History, seconds: float) -> "Result":
        """Score a prediction of `y`, and bootstrap the standard errors over the test rows."""
        terms = scores.summary_terms(prediction, y)
        generator = torch.Generator().manual_seed(0)
        resamples = [torch.randint(len(y), (len(y),), generator=generator) for _ in range(_RESAMPLES)]
        errors = {}
        for name, of_score in terms.items():
            resampled = torch.tensor([of_score.score(rows) for rows in resamples])
            errors[name] = float(resampled.std())
        log_probs = prediction.log_prob(y).double()
        return cls(method, prediction, history, scores.combined(terms), errors, log_probs, seconds)

    def ties_with(self, best: "Result") -> bool:
        """Whether the log-likelihoods lie within two standard errors, compared row by row."""
        lead = best.log_probs - self.log_probs
        return bool(lead.mean() <= 2 * scores.standard_error(lead))

    def to_json(self, best: "Result") -> dict[str, object]:
        """This method's entry in results.json."""
        return {
            "method": self.method,
            "scores": for_json(self.scores),
            "standard_errors": for_json(self.standard_errors),
            "seconds": self.seconds,
            "ties_with_best": self.ties_with(best),
        }


def for_json(values: dict[str, float]) -> dict[str, float | None]:
    """The same values, with None for the infinities and NaNs that JSON lacks."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def ranked(results: list[Result]) -> list[Result]:
    """The results in order of held-out log-likelihood, the best first."""
    return sorted(results, key=lambda result: -result.log_probs.mean().item())
