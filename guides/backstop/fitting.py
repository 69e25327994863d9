"""Fitting a backstop to the training rows, once the guide's own training is over."""

from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributions import Normal

from pyrobcnn import rows
from pyrobcnn.guides.backstop.blend import Fitted, Shares, blended, doubt, in_target_units
from pyrobcnn.guides.backstop.learning import Hyperparameters, averaged, inducing_points, most_probable
from pyrobcnn.guides.backstop.sparse import Observed, SparseGP, left_out
from pyrobcnn.latent import Marginals
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.prediction import shaped
from pyrobcnn.models.gp.metropolis import suits_averaging
from pyrobcnn.models.gp.spectral import SpectralGP
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream

# For one output. Each shrinks with the cube root of the number of outputs, so that the cost stays the same.
_MOST_ROWS = 4096
_MOST_LEARNING_ROWS = 512
_MOST_POINTS = 512
_MOST_AVERAGED_POINTS = 256

_POINTS_A_ROW = 4
_USUAL = 0.8  # the quantile of its doubt, over the training rows, up to which a row is like them
_MOST_LEVERAGE = 0.9  # of the guide's own posterior, whose variance is not all doubt that a row removed
_SITE_DRAWS = 8
_SCORE_DRAWS = 32
_LEAST_INFORMATION = 1e-6
_NUM_SHARES = 11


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
    sample = _sample(model, batches, _limit(_MOST_ROWS, model))
    if sample is None:
        return None
    x, y, weights = sample
    with Stream(0):
        mean, variance = moments(x)
        targets, precisions = _sites(model.likelihood, mean, variance, y)
        counts = precisions * weights[:, None]
        own = Marginals(*left_out(mean, variance, targets, counts, _MOST_LEVERAGE))

        x = model.standardise(x)
        residuals = (targets - model.in_target_units(x, torch.zeros_like(mean))) / model.y_scale
        level = (counts * residuals).sum(0) / counts.sum(0)
        data = Observed(x, residuals - level, 1 / (precisions * model.y_scale**2), weights)
        hyperparameters, points = _prior(model, data)
        gp, mean, variance = SparseGP.given(
            hyperparameters.covariance, points, data, hyperparameters.noise(data)
        )

    # Each row is predicted without its own target by both, and the blend that does best is kept.
    noise = hyperparameters.learned_noise
    first = own._replace(noise=model.likelihood.gaussian_noise())
    second = in_target_units(model, x, Marginals(level + mean, variance, noise))
    doubts = doubt(mean, variance)
    usual_doubt = doubts.quantile(_USUAL, 0).clamp_min(1e-300)
    candidates = torch.linspace(0, 1, _NUM_SHARES).to(doubts)
    blends = (blended(first, second, Shares.of(doubts, usual_doubt, least)) for least in candidates)
    scores = torch.stack([weights @ _log_predictive(model.likelihood, blend, y) for blend in blends])
    least_share = candidates[scores.nan_to_num(-torch.inf).argmax()]
    degrees = torch.tensor(gp.covariance.degrees, device=x.device)
    tensors = (degrees, *gp.covariance.hyperparameters, *gp[1:], level, noise, usual_doubt, least_share)
    return Fitted(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors))


def _limit(for_one_output: int, model: SpectralGP) -> int:
    return int(for_one_output / model.num_outputs ** (1 / 3))


def _prior(model: SpectralGP, data: Observed) -> tuple[Hyperparameters, Tensor]:
    """The hyperparameters and the inducing points."""
    likelihood = model.likelihood
    learns_noise = likelihood.gaussian_noise() is not None and any(
        p.requires_grad for p in likelihood.parameters()
    )
    # Copies of a row would show a noise of 0.
    chosen = _distinct(data) if learns_noise else torch.arange(len(data.x))
    few = Observed(*(part[chosen[: _limit(_MOST_LEARNING_ROWS, model)]] for part in data))
    hyperparameters = most_probable(model, few, learns_noise=learns_noise)
    noise = float(hyperparameters.noise(data).min())
    most_points = min(_limit(_MOST_POINTS, model), _POINTS_A_ROW * len(data.x))
    if suits_averaging(len(data.x) * model.num_outputs ** (1 / 3), model.num_inputs):
        hyperparameters = averaged(hyperparameters, few)
        most_points = min(most_points, _limit(_MOST_AVERAGED_POINTS, model))
    return hyperparameters, inducing_points(hyperparameters.covariance, data.x, noise, most_points)


def _distinct(data: Observed) -> Tensor:
    """The positions of the first copy of each row, in order."""
    _, firsts = np.unique(torch.cat([data.x, data.targets], 1).cpu().numpy(), axis=0, return_index=True)
    return torch.from_numpy(firsts).sort().values


def _sample(model: SpectralGP, batches: Iterable[tuple[Inputs, ...]], most: int) -> list[Tensor] | None:
    """A random choice of all the processes' rows, in random order: the kernel's inputs, y and the weights."""
    parts: list[list[Tensor]] = []
    for batch in batches:
        x, y, *given = (model.inputs(rows.as_inputs(part)) for part in batch)
        x = model.tensor(model.embed(x)).reshape(rows.count(x), -1)
        weights = model.tensor(cast(Tensor, given[0])) if given else torch.ones_like(x[:, 0])
        keys = torch.rand_like(weights)
        parts.append([part[weights > 0] for part in (keys, x, model.tensor(cast(Tensor, y)), weights)])
        if sum(len(part[0]) for part in parts) > 2 * most:
            parts = [_lowest_keys(parts, most)]
    if dist.is_available() and dist.is_initialized():
        gathered: list[list[list[Tensor]]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(gathered, [[tensor.cpu() for tensor in part] for part in parts])
        parts = [list(map(model.tensor, part)) for own in gathered for part in own]
    return _lowest_keys(parts, most)[1:] if parts else None


def _lowest_keys(parts: list[list[Tensor]], most: int) -> list[Tensor]:
    joined = list(map(torch.cat, zip(*parts, strict=True)))
    chosen = joined[0].argsort(stable=True)[:most]
    return [tensor[chosen] for tensor in joined]


def _sites(likelihood: Likelihood, mean: Tensor, variance: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Gaussian observations of f that stand for the targets: their values and precisions, each [N, D].

    Under any but Gaussian noise, they match the log-likelihood's expected slope and curvature under q.
    """
    noise = likelihood.gaussian_noise()
    if noise is not None:
        return shaped(y, mean.shape[1:]), noise.expand_as(mean) ** -2
    half = torch.randn(_SITE_DRAWS // 2, *mean.shape, dtype=mean.dtype, device=mean.device)
    slopes = []
    curvatures = []
    for f in mean + variance.sqrt() * torch.cat([half, -half]):
        curvatures.append(likelihood.information(f, y).diagonal(dim1=1, dim2=2))
        with torch.enable_grad():
            f = f.clone().requires_grad_()
            slopes += torch.autograd.grad(likelihood.log_likelihood(f, y).sum(), f)
    precisions = torch.stack(curvatures).mean(0).clamp_min(_LEAST_INFORMATION)
    return mean + torch.stack(slopes).mean(0) / precisions, precisions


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
