"""The one number that best corrects a model's confidence on held-out data."""

import math

from scipy.optimize import minimize_scalar
from torch import Tensor

from pyrobcnn.inference.prediction import RegressionPrediction

_PRIOR_SCALE = 0.5  # of the temperature's logarithm


def best_temperature(logits: Tensor, labels: Tensor) -> float:
    """Minimises the NLL of the averaged probabilities. `logits` is [T, N, D].

    A weak prior around 1 keeps a few rows that are all right from making the model certain.
    """
    index = labels.reshape(1, -1, 1).expand(len(logits), -1, 1)

    def nll(log_temperature: float) -> float:
        log_probs = (logits / math.exp(log_temperature)).log_softmax(-1).gather(2, index)
        return -log_probs.logsumexp(0).double().sum().item() + (log_temperature / _PRIOR_SCALE) ** 2 / 2

    # An average of softmaxes can have several minima, so a grid finds the basin. It holds 1 too.
    coarse = min((step / 2 for step in sorted(range(-6, 7), key=abs)), key=nll)
    fine = minimize_scalar(nll, bounds=(coarse - 0.5, coarse + 0.5), method="bounded").x
    return math.exp(min(coarse, fine, key=nll))


def best_scale(prediction: RegressionPrediction, y: Tensor) -> float:
    """The factor on the standard deviation that maximises the likelihood: the RMS standardised error."""
    z = (prediction.targets(y) - prediction.mean) / prediction.std
    return max(z.double().square().mean().sqrt().item(), 1e-6)
