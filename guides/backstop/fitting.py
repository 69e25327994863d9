"""Fitting a backstop to the training rows, once the guide's own training is over."""

from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor
from torch.distributions import Normal

from pyrobcnn.guides.backstop.blend import Fitted, Shares, blended, doubt, in_target_units
from pyrobcnn.guides.backstop.learning import Hyperparameters, averaged, most_probable
from pyrobcnn.guides.backstop.points import inducing_points
from pyrobcnn.guides.backstop.rows import Sample, observed_labels, observed_sites, sample_of, sites
from pyrobcnn.guides.backstop.sparse import Observed, SparseGP, left_out
from pyrobcnn.latent import Marginals
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.prediction import shaped
from pyrobcnn.models.gp.copies import without_copies
from pyrobcnn.models.gp.metropolis import suits_averaging
from pyrobcnn.models.gp.spectral import SpectralGP
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream

# For one solve. Each shrinks with the cube root of the number of solves, so that the cost stays the same.
_MOST_ROWS = 4096
_MOST_LEARNING_ROWS = 512
_MOST_POINTS = 512
_MOST_POINTS_FOR_LABELS = 1024
_MOST_AVERAGED_POINTS = 256

_POINTS_A_ROW = 6
_USUAL = 0.8  # the quantile of its doubt, over the training rows, up to which a row is like them
_MOST_LEVERAGE = 0.9  # of the guide's own posterior, whose variance is not all doubt that a row removed
_SCORE_DRAWS = 32
_NUM_SHARES = 11
_HEAD_START = 20.0  # nats, on few rows, where the guide's own left-out scores flatter it
_GAINS = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6)  # from class indicators to logits


@torch.no_grad()
def fit_backstop(
    model: SpectralGP,
    moments: Callable[[Tensor], tuple[Tensor, Tensor]],
    batches: Iterable[tuple[Inputs, ...]],
) -> Fitted | None:
    """Fit the second GP, and choose its share at rows like the training ones.

    Args:
        model: The trained model.
        moments: From rows to the guide's own mean and variance of f.
        batches: The training data, as tuples (x, y) or (x, y, weights).

    Returns:
        The backstop, which is the same in every process, or None if there are no rows.
    """
    sample = sample_of(model, batches, int(_MOST_ROWS / _cut(model)))
    if sample is None:
        return None
    with Stream(0):
        mean, variance = moments(sample.x)
        targets, precisions = sites(model.likelihood, mean, variance, sample.y)
        repeated = precisions * sample.weights[:, None]
        mean, variance = left_out(mean, variance, targets, repeated, _MOST_LEVERAGE)
        own = Marginals(mean, variance, model.likelihood.gaussian_noise())

        if model.has_labels:
            data = observed_labels(model, sample)
        else:
            data = observed_sites(model, sample, targets, precisions)
        counts = data.weights[:, None] / data.noise
        level = (counts * data.targets).sum(0) / counts.sum(0)
        data = data._replace(targets=data.targets - level)
        chosen, points = _prior(model, data)
        gp, mean, variance = SparseGP.given(chosen.covariance, points, data, chosen.noise(data))

    # Both have now predicted each row without its own target. The blend that does that best is kept.
    def second(gain: float) -> Marginals:
        standard = Marginals(gain * (level + mean), gain**2 * variance, chosen.learned_noise)
        return in_target_units(model, data.x, standard)

    gains = _GAINS if model.has_labels else [1.0]
    gain = max(gains, key=lambda gain: _score(model.likelihood, second(gain), sample))
    usual_doubt = doubt(mean, variance).quantile(_USUAL, 0).clamp_min(1e-300)

    head_start = _HEAD_START if len(mean) > 1 else 0.0

    def score_of(least: Tensor) -> float:
        blend = blended(own, second(gain), Shares.of(mean, variance, usual_doubt, least))
        return _score(model.likelihood, blend, sample) + float(least) * head_start

    least_share = max(torch.linspace(0, 1, _NUM_SHARES).to(mean), key=score_of)
    return Fitted.of(gp.scaled(gain), gain * level, chosen.learned_noise, gain**2 * usual_doubt, least_share)


def _cut(model: SpectralGP) -> float:
    """What divides the limits. Classes share one solve, and any other outputs have one each."""
    return 1.0 if model.has_labels else model.num_outputs ** (1 / 3)


def _prior(model: SpectralGP, data: Observed) -> tuple[Hyperparameters, Tensor]:
    """The hyperparameters and the inducing points."""
    cut = _cut(model)
    is_learned = any(parameter.requires_grad for parameter in model.likelihood.parameters())
    learns_noise = is_learned and model.likelihood.gaussian_noise() is not None
    few = data
    if learns_noise:
        kept, weights = without_copies(data.x, data.targets, data.weights)
        few = Observed(data.x[kept], data.targets[kept], data.noise[kept], cast(Tensor, weights))
    few = Observed(*(part[: int(_MOST_LEARNING_ROWS / cut)] for part in few))
    hyperparameters = most_probable(model, few, learns_noise=learns_noise)
    noise = float(hyperparameters.noise(data).min())
    most_points = _MOST_POINTS_FOR_LABELS if model.has_labels else _MOST_POINTS
    if suits_averaging(cut * len(data.x), model.num_inputs):
        hyperparameters = averaged(hyperparameters, few)
        most_points = _MOST_AVERAGED_POINTS
    most_points = min(int(most_points / cut), _POINTS_A_ROW * len(data.x))
    return hyperparameters, inducing_points(hyperparameters.covariance, data.x, noise, most_points)


def _score(likelihood: Likelihood, f: Marginals, sample: Sample) -> float:
    return float((sample.weights @ _log_predictive(likelihood, f, sample.y)).nan_to_num(-torch.inf))


def _log_predictive(likelihood: Likelihood, f: Marginals, y: Tensor) -> Tensor:
    """Of each row's targets, [N], up to a constant. Any draws are the same in every call."""
    variance = cast(Tensor, f.variance)
    noise = likelihood.gaussian_noise() if f.noise is None else f.noise
    if noise is not None:
        predictive = Normal(f.mean, (variance + noise**2).sqrt(), validate_args=False)
        return predictive.log_prob(shaped(y, f.mean.shape[2:])).sum(2).logsumexp(0)
    particles = torch.arange(_SCORE_DRAWS) % len(variance)
    with Stream(0):
        draws = f.mean[particles] + variance[particles].sqrt() * torch.randn_like(variance[particles])
    return torch.stack([likelihood.log_likelihood(draw, y) for draw in draws]).logsumexp(0)
