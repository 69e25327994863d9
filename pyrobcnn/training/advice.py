"""Pointing out a fit that ran without error but is of no use."""

from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.messages import warn_caller
from pyrobcnn.models.scaling import mean_and_scale
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.rows import Inputs


def warn_if_unscaled(posterior: Posterior, x: Inputs, y: Tensor) -> None:
    """A network keeps its trained weights, so it cannot rescale the data as a GP does."""
    model = posterior.model
    data = {"x": x, "y": y}
    if not model.likelihood.summary(model.example_output(x), 1.0).is_unbounded:
        return
    unscaled = [name for name in model.unscaled if any(map(_far_from_standard, rows.tensors(data[name])))]
    if not unscaled:
        return
    loss = posterior.predict_at_mean(x, progress=False).errors(y).loss
    if loss.mean() > 0.8 * y.double().var(0, correction=0).mean():
        warn_caller(
            f"The model fits hardly better than a constant, and the values of {' and '.join(unscaled)} "
            "are far from a mean of 0 and a spread of 1. Standardise them, or use BayesianRegressor, "
            "which does."
        )


def _far_from_standard(values: Tensor) -> bool:
    if not values.is_floating_point():
        return False
    mean, scale = mean_and_scale(values.reshape(len(values), -1))
    return bool(mean.abs().max() > 20 or not 0.02 < scale.max() < 20)
