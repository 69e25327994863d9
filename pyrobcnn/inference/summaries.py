"""From draws of f to a prediction, through sums, so that no draw has to be kept."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobcnn.inference.prediction import ClassPrediction, RegressionPrediction
from pyrobcnn.models.likelihoods import CategoricalLikelihood, RegressionLikelihood


@dataclass(frozen=True)
class ClassSummary:
    likelihood: CategoricalLikelihood
    temperature: float

    def sums(self, f: Tensor) -> Tensor:
        """From [T, N, D], the sums of the probabilities, their squares, and their entropy."""
        probs = (self.likelihood.logits(f) / self.temperature).softmax(-1)
        return torch.cat([probs.sum(0), probs.square().sum(0), _entropy(probs).sum(0)[:, None]], -1).double()

    def prediction(self, sums: Tensor, counts: Tensor, dtype: torch.dtype) -> ClassPrediction:
        means = sums / counts[:, None]
        probs = means[:, : means.shape[1] // 2]
        entropy = _entropy(probs)
        disagreement = (entropy - means[:, -1]).clamp_min(0)
        return ClassPrediction(
            probs=probs.to(dtype),
            entropy=entropy.to(dtype),
            mutual_information=disagreement.to(dtype),
            num_samples=counts,
        )

    def settled(self, sums: Tensor, count: int, standard_errors: float) -> Tensor:
        """Whether each row's top two classes lie that many standard errors apart."""
        probs, squares = (sums[:, :-1] / count).chunk(2, dim=1)
        top, classes = probs.topk(2, dim=1)
        # The sum of the two spreads bounds the spread of the gap, however they correlate.
        spread = (squares.gather(1, classes) - top**2).clamp_min(0).sqrt().sum(1)
        return top[:, 0] - top[:, 1] >= standard_errors * spread / (count - 1) ** 0.5


@dataclass(frozen=True)
class RegressionSummary:
    likelihood: RegressionLikelihood
    scale: float

    def sums(self, f: Tensor) -> Tensor:
        """From [T, N, D], the sums of the mean, its square, and the noise variance."""
        mean, noise = (t.double() for t in self.likelihood.mean_and_noise(f))
        return torch.cat([mean.sum(0), mean.square().sum(0), noise.square().sum(0)], -1)

    def prediction(self, sums: Tensor, counts: Tensor, dtype: torch.dtype) -> RegressionPrediction:
        mean, square, noise = (sums / counts[:, None]).chunk(3, dim=1)
        return self._gaussian(mean.to(dtype), (square - mean**2).clamp_min(0).to(dtype), noise.to(dtype))

    def from_moments(self, mean: Tensor, variance: Tensor) -> RegressionPrediction:
        return self._gaussian(mean, variance, self.likelihood.mean_and_noise(mean)[1].square())

    def _gaussian(self, mean: Tensor, variance: Tensor, noise: Tensor) -> RegressionPrediction:
        std = self.scale * (variance + noise).sqrt()
        return RegressionPrediction(mean=mean, std=std, epistemic_std=self.scale * variance.sqrt())


Summary = ClassSummary | RegressionSummary


def _entropy(probs: Tensor) -> Tensor:
    return -(probs * probs.clamp_min(torch.finfo(probs.dtype).tiny).log()).sum(-1)
