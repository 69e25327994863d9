"""Pointing out a fit that ran without error but is of no use."""

import warnings

from torch import Tensor

from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.models.likelihoods import RegressionLikelihood
from pyrobcnn.models.network import BayesianNetwork
from pyrobcnn.models.scaling import mean_and_scale


def warn_if_unscaled(posterior: Posterior, x: Tensor, y: Tensor) -> None:
    """A network keeps its trained weights, so it cannot rescale the data as a GP does."""
    model = posterior.model
    if not isinstance(model, BayesianNetwork) or not isinstance(model.likelihood, RegressionLikelihood):
        return
    unscaled = [name for name, values in (("x", x), ("y", y)) if _far_from_standard(values)]
    if not unscaled:
        return
    prediction = posterior.predict_at_mean(x, progress=False)
    y = prediction.targets(y)
    if (prediction.mean - y).square().sum() > 0.8 * (y - y.mean(0)).square().sum():
        warnings.warn(
            f"The network fits hardly better than a constant, and the values of {' and '.join(unscaled)} "
            "are far from a mean of 0 and a spread of 1. Standardise them, or use BayesianRegressor, "
            "which does.",
            stacklevel=3,
        )


def _far_from_standard(values: Tensor) -> bool:
    if not values.is_floating_point():
        return False
    mean, scale = mean_and_scale(values.reshape(len(values), -1))
    return bool(mean.abs().max() > 20 or not 0.02 < scale.max() < 20)
