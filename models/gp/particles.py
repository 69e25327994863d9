"""A GPyTorch kernel under many sets of hyperparameters.

A particle is the vector (log ℓ₁, …, log ℓ_Q, log of f's variance, log of the noise's variance).
"""

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from torch import Tensor

from pyrobcnn.models.gp.base import NOISE_FLOOR
from pyrobcnn.models.gp.hyperprior import log_lengthscale_prior, log_noise_prior, log_variance_prior
from pyrobcnn.models.gp.metropolis import Family, draw_particles

EVERY_PARTICLE = slice(None)


class ParticleKernel(Kernel):
    """A batch of P kernels, which are one kernel under each particle's length-scales and variance.

    Args:
        kernel: One whose length-scales divide its inputs.
        particles: [P, Q + 2].
    """

    def __init__(self, kernel: ScaleKernel, particles: Tensor) -> None:
        super().__init__(batch_shape=particles.shape[:1])
        self.base = kernel.base_kernel
        self.stretch = self.base.lengthscale.detach() / particles[:, None, :-2].exp()
        self.variance = particles[:, -2, None].exp()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        values = self.base(x1 * self.stretch, x2 * self.stretch, diag=diag).to_dense()
        return values * (self.variance if diag else self.variance[..., None])


def noise_of(particles: Tensor) -> Tensor:
    """The noise's variance under each of the particles, [..., 1]."""
    return NOISE_FLOOR**2 + particles[..., -1:].exp()


def posterior_particles(
    kernel: ScaleKernel, log_noise: Tensor, x: Tensor, y: Tensor, weights: Tensor
) -> Tensor:
    """Draw particles from their posterior.

    Args:
        kernel: With its most probable hyperparameters.
        log_noise: The most probable noise, [1].
        x: The rows, [N, Q].
        y: Their targets, [N].
        weights: How many times each row counts, [N].

    Returns:
        [P, Q + 2].
    """
    mode = torch.cat([kernel.base_kernel.lengthscale[0].log(), kernel.outputscale.log()[None], log_noise])
    family = Family(
        kernel=lambda particles: ParticleKernel(kernel, particles).forward(x, x),
        noise=lambda particles: noise_of(particles)[:, None],
        log_prior=_log_prior,
    )
    return draw_particles(family, mode.detach(), y[None], weights)


def _log_prior(particles: Tensor) -> Tensor:
    of_lengthscales = log_lengthscale_prior(particles[..., :-2])
    return of_lengthscales + log_variance_prior(particles[..., -2]) + log_noise_prior(particles[..., -1])
