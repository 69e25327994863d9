"""DSN's loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.likelihoods.base import sum_by_row
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.class_prediction import LABEL_FIX
from pyrobcnn.likelihoods.prediction import shaped


class HingeLikelihood(CategoricalLikelihood):
    """The one-against-rest squared hinge loss, in the place of a negative log-likelihood.

    The score that minimises this loss is 2p − 1, so (f + 1)/2 estimates a class's probability.
    Prediction clips that estimate to [0.001, 1] and normalises it over the classes.
    """

    def __init__(self) -> None:
        super().__init__()

    def logits(self, f: Tensor) -> Tensor:
        if f.shape[-1] < 2:
            raise ValueError("The hinge loss needs a score for each class, so at least 2, but there is 1.")
        return ((f + 1) / 2).clamp(1e-3, 1).log()

    def log_likelihood(self, f: Tensor, y: Tensor) -> Tensor:
        return -sum_by_row(self._shortfalls(f, y).square())

    def information(self, f: Tensor, y: Tensor) -> Tensor:
        """The loss's own curvature, since it is no density."""
        return torch.diag_embed(2 * (self._shortfalls(f, y) > 0).to(f))

    def _shortfalls(self, f: Tensor, y: Tensor) -> Tensor:
        scores = self.classes_last(f)
        labels = shaped(y, scores.shape[1:-1], LABEL_FIX)
        signs = torch.where(labels[..., None] == torch.arange(scores.shape[-1], device=f.device), 1, -1)
        return F.relu(1 - signs * scores)
