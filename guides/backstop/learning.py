"""Learning the backstop's hyperparameters."""

import math
from dataclasses import dataclass, replace
from operator import itemgetter

import torch
from torch import Tensor

from pyrobcnn.guides.backstop.sparse import Observed
from pyrobcnn.models.gp.base import NOISE_FLOOR
from pyrobcnn.models.gp.covariance import Covariance
from pyrobcnn.models.gp.hyperprior import log_lengthscale_prior, log_noise_prior, log_variance_prior
from pyrobcnn.models.gp.marginal import log_marginal
from pyrobcnn.models.gp.metropolis import Family, draw_particles
from pyrobcnn.models.gp.spectral import SpectralGP

_TRIAL_ITERATIONS = 6
_ITERATIONS = 25
_ROUGHER = 3  # 2ν
_LOSS = itemgetter(1)
_USUAL_SLOPE = -1.0  # the log of the linear part's variance
_FIRST_NOISE = 0.04  # of the targets' variance


@dataclass(frozen=True)
class Hyperparameters:
    """P sets of them."""

    covariance: Covariance
    log_noise: Tensor  # of each output's variance, [P, D], or [P, 0] where each row's noise is known

    @property
    def learned_noise(self) -> Tensor:
        """The variances, in the shape of `log_noise`."""
        return NOISE_FLOOR**2 + self.log_noise.exp()

    def noise(self, data: Observed) -> Tensor:
        """The variance of the noise on those rows, which broadcasts to [P, D, N]."""
        return self.learned_noise[..., None] if self.log_noise.numel() else data.noise.T

    def log_prior(self) -> Tensor:
        """Up to a constant, [P]."""
        has_labels = self.covariance.model.has_labels
        of_lengthscales = log_lengthscale_prior(self.covariance.log_lengthscale, has_labels=has_labels).sum(1)
        of_variances = log_variance_prior(self.covariance.log_variance).sum(1)
        of_slope = log_variance_prior(self.covariance.log_slope_variance - _USUAL_SLOPE)
        return of_lengthscales + of_variances + of_slope + log_noise_prior(self.log_noise).sum(1)


def most_probable(model: SpectralGP, data: Observed, *, learns_noise: bool) -> Hyperparameters:
    """One set of hyperparameters, by the exact marginal likelihood.

    The model's own are one start, but its bound shrinks them, so there are others. A squared exponential
    is surer of its extrapolations than most real functions allow, so a Matérn kernel competes with it.

    Args:
        model: A trained model.
        data: A few hundred rows.
        learns_noise: Whether to replace their `noise` by a level for each output.
    """
    own = replace(Covariance.of(model), log_slope_variance=model.anchor.new_full((1,), _USUAL_SLOPE))
    default = model.default_start()
    starts = [own]
    for factor in (1.0, 0.2, 0.04) if model.num_inputs <= 2 else (1.0,):
        log_lengthscale = (factor * default.lengthscale).log()[None]
        starts.append(
            replace(own, log_lengthscale=log_lengthscale, log_variance=default.variance.log()[None])
        )
    log_noise = model.anchor.new_full((1, model.num_outputs if learns_noise else 0), math.log(_FIRST_NOISE))
    trials = [_improved(Hyperparameters(start, log_noise), data, _TRIAL_ITERATIONS) for start in starts]
    best, _ = min(trials, key=_LOSS)
    trials = [_improved(best, data, _ITERATIONS)]
    if model.features == "cos" and not own.degrees:
        rougher = replace(trials[0][0].covariance, degrees=_ROUGHER)
        trials.append(_improved(replace(trials[0][0], covariance=rougher), data, _ITERATIONS))
    return min(trials, key=_LOSS)[0]


def averaged(mode: Hyperparameters, data: Observed) -> Hyperparameters:
    """Draws from the posterior of the length-scales, the variances and the noise."""
    parts = [
        mode.covariance.log_lengthscale,
        mode.covariance.log_variance,
        mode.covariance.log_slope_variance,
        mode.log_noise,
    ]

    def unpacked(particles: Tensor) -> Hyperparameters:
        flat, log_variance, slope, log_noise = particles.split([part.numel() for part in parts], 1)
        log_lengthscale = flat.unflatten(1, parts[0].shape[1:])
        covariance = replace(
            mode.covariance,
            log_lengthscale=log_lengthscale,
            log_variance=log_variance,
            log_slope_variance=slope[:, 0],
        )
        return Hyperparameters(covariance, log_noise)

    family = Family(
        kernel=lambda particles: unpacked(particles).covariance(data.x, data.x),
        noise=lambda particles: unpacked(particles).noise(data),
        log_prior=lambda particles: unpacked(particles).log_prior(),
    )
    packed = torch.cat([part.flatten() for part in parts])
    return unpacked(draw_particles(family, packed, data.targets.T, data.weights))


def _improved(start: Hyperparameters, data: Observed, iterations: int) -> tuple[Hyperparameters, float]:
    """The best that so many iterations of L-BFGS meet, and its loss."""
    tensors = [*start.covariance.hyperparameters, start.log_noise]
    parameters = [tensor.detach().clone().requires_grad_() for tensor in tensors]
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=iterations, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )
    best = start
    lowest = math.inf

    def built(values: list[Tensor]) -> Hyperparameters:
        return Hyperparameters(
            Covariance(start.covariance.model, start.covariance.degrees, *values[:-1]), values[-1]
        )

    def loss() -> float:
        nonlocal best, lowest
        optimizer.zero_grad()
        current = built(parameters)
        evidence = log_marginal(
            current.covariance(data.x, data.x), data.targets.T, current.noise(data), data.weights
        )
        value = -(evidence.sum() + current.log_prior().sum()) / data.weights.sum()
        if not value.isfinite():  # the trial point went too far: a high, flat value sends it back
            return 1e3 + min(abs(lowest), 1e30)
        value.backward()
        if value < lowest:
            best = built([parameter.detach().clone() for parameter in parameters])
            lowest = value.item()
        return value.item()

    optimizer.step(loss)
    return best, lowest
