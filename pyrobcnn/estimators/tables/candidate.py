"""One of the models that `method="auto"` mixes."""

from typing import NamedTuple

from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.posterior import Posterior


class Candidate(NamedTuple):
    """One kind of model, trained for prediction and also without each fold."""

    whole: Posterior | Ensemble  # what predicts in the end
    without: list[Posterior]  # for each fold, a posterior that has not seen it
