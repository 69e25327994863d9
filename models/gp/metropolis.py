"""Draws from the posterior over a GP's hyperparameters θ, for predictions that average over them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.models.gp.base import NOISE_FLOOR
from pyrobcnn.models.gp.marginal import log_marginal

NUM_PARTICLES = 16
_MOST_ROWS = 200  # more leave little doubt about θ, and each step costs their cube
_MOST_INPUTS = 100
_STEPS = 60
_SHORTEST_STEP = 0.15  # in standard deviations of the Laplace approximation
_DIFFERENCE = 1e-5  # in θ, for the derivatives of the covariance


class Family(NamedTuple):
    """A GP on N rows with D outputs, as functions of P particles, [P, H]."""

    kernel: Callable[[Tensor], Tensor]  # the covariance of f, [P, N, N]
    noise: Callable[[Tensor], Tensor]  # the noise's variance, which broadcasts to [P, D, N]
    log_prior: Callable[[Tensor], Tensor]  # [P]


def suits_averaging(num_rows: float, num_inputs: int) -> bool:
    """Whether a table is small enough for averaging to matter, and to be quick."""
    return num_rows <= _MOST_ROWS and num_inputs <= _MOST_INPUTS


@torch.no_grad()
def draw_particles(family: Family, mode: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Run a Metropolis chain from the mode for each particle, with the current random stream.

    The proposals are Crank–Nicolson steps that leave a Laplace approximation unchanged. So where the
    posterior is nearly Gaussian they are all accepted, however many inputs there are.

    Args:
        family: The GP.
        mode: The most probable θ, [H].
        y: The targets, [D, N].
        weights: How many times each row counts, [N].

    Returns:
        The particles, [P, H].
    """
    prior_precision = -torch.autograd.functional.hessian(lambda one: family.log_prior(one[None])[0], mode)
    root = torch.linalg.cholesky(prior_precision + _information(family, mode, weights, len(y)))

    def particles_of(standard: Tensor) -> Tensor:
        return mode + torch.linalg.solve_triangular(root, standard, upper=False, left=False)

    def log_ratio(standard: Tensor) -> Tensor:
        """Of the posterior's density to the approximation's."""
        particles = particles_of(standard)
        evidence = log_marginal(family.kernel(particles)[:, None], y, family.noise(particles), weights)
        return evidence.sum(1) + family.log_prior(particles) + standard.square().sum(1) / 2

    standard = mode.new_zeros(NUM_PARTICLES, len(mode))
    current = log_ratio(standard)
    for _ in range(_STEPS):
        step = (math.log(_SHORTEST_STEP) * torch.rand_like(standard[:, :1])).exp()
        proposal = (1 - step**2).sqrt() * standard + step * torch.randn_like(standard)
        proposed = log_ratio(proposal)
        accepted = torch.rand_like(current).log() < proposed - current
        standard = torch.where(accepted[:, None], proposal, standard)
        current = torch.where(accepted, proposed, current)
    return particles_of(standard)


def _information(family: Family, mode: Tensor, weights: Tensor, num_outputs: int) -> Tensor:
    """Fisher's information about θ, tr(C⁻¹ ∂ᵢC C⁻¹ ∂ⱼC)/2. It only shapes the proposals, so may be rough."""

    def covariances(particles: Tensor) -> Tensor:
        return family.kernel(particles)[:, None] + torch.diag_embed(family.noise(particles) / weights)

    steps = _DIFFERENCE * torch.eye(len(mode)).to(mode)
    slopes = (covariances(mode + steps) - covariances(mode - steps)) / (2 * _DIFFERENCE)
    values, vectors = torch.linalg.eigh(covariances(mode[None]))
    whitening = vectors / values.clamp_min(NOISE_FLOOR**2).sqrt()[..., None, :]
    whitened = (whitening.mT @ slopes @ whitening).flatten(1)
    outputs_for_each = num_outputs / slopes.shape[1]  # all may share one covariance
    return outputs_for_each * whitened @ whitened.T / 2
