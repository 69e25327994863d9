"""One output of an exact GP or of SGPR: GPyTorch's model, with our factorisation and particles."""

from typing import cast

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from pyrobcnn.models.gp.baseline_noise import NoiseLevel
from pyrobcnn.models.gp.copies import without_copies
from pyrobcnn.models.gp.factor import Factor
from pyrobcnn.models.gp.marginal import weighting_constants
from pyrobcnn.models.gp.particles import EVERY_PARTICLE, ParticleKernel, noise_of, posterior_particles

_PRIOR_ROWS = 20  # the weight of the belief that the variance is right as it is


class Regression(gpytorch.models.ExactGP):
    """A GP with mean 0 and Gaussian noise, in standardised units.

    Attributes:
        particles: Draws of the hyperparameters, [P, Q + 2], if predictions average over them.
        factor: The training rows' factorisation, once a prediction has needed it.
    """

    particles: Tensor | None

    def __init__(self, kernel: Kernel, likelihood: NoiseLevel) -> None:
        super().__init__(None, None, likelihood)
        self.kernel = kernel
        self.factor: Factor | None = None
        self.register_buffer("particles", None, persistent=False)

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior of f at the rows."""
        return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))

    def log_evidence(self, x: Tensor, y: Tensor, weights: Tensor | None, *, counts_rows: bool) -> Tensor:
        """The log marginal likelihood, with any trace term of a sparse kernel. It needs training mode.

        Args:
            x: The rows, [N, Q].
            y: Their targets, [N].
            weights: What divides each row's noise, [N].
            counts_rows: Whether a weight is also a number of copies of the row.
        """
        kept = self.likelihood.row_weights
        self.likelihood.row_weights = weights
        try:
            evidence = self.likelihood(self(x)).log_prob(y)
            evidence = sum((term.loss() for term in self.added_loss_terms()), evidence)
        except (NanError, NotPSDError):  # a line search went too far, and will step back
            return torch.nan * torch.stack([p.sum() for p in self.parameters()]).sum()
        finally:
            self.likelihood.row_weights = kept
        if weights is None or not counts_rows:
            return evidence
        return evidence + weighting_constants(self.likelihood.noise, weights).sum()

    def posterior(self, x: Tensor, particles: slice = EVERY_PARTICLE) -> MultivariateNormal:
        """The exact posterior of f at the rows. With particles, it is a batch of those chosen."""
        (known,) = self.train_inputs
        if self.factor is None:
            noise = self.likelihood.noise if self.particles is None else noise_of(self.particles)
            self.factor = Factor.of(
                self._kernel_of(EVERY_PARTICLE), known, self.train_targets, noise / self._weights()
            )
        factor = self.factor if self.particles is None else Factor(*(part[particles] for part in self.factor))
        return factor.posterior(self._kernel_of(particles), known, x)

    def draw_particles(self) -> None:
        """Draw the hyperparameters from their posterior, whose mode they must be at."""
        (known,) = self.train_inputs
        log_noise = self.likelihood.raw_noise
        kept, weights = without_copies(known, self.train_targets[:, None], self._weights())
        rows = (known[kept], self.train_targets[kept], cast(Tensor, weights))
        self.particles = posterior_particles(self.kernel, log_noise, *rows)
        self.factor = None

    def misjudgement(self, order: Tensor, first: int) -> Tensor:
        """The root mean square of the errors over their predicted spread, for the rows from `first` on.

        Each is predicted from the rows before it in `order`.
        """
        weights = self._weights()[order]
        noise = self.likelihood.noise
        (known,) = self.train_inputs
        factor = Factor.of(self.kernel, known[order], self.train_targets[order], noise / weights)
        spread = factor.root.diagonal()
        variance = (spread**2 - noise / weights).clamp_min(0) + noise  # of a new target, whose weight is 1
        errors = factor.whitened * spread
        squares = (errors**2 / variance)[first:]
        counts = weights[first:]
        return ((counts @ squares + _PRIOR_ROWS) / (counts.sum() + _PRIOR_ROWS)).sqrt()

    def _kernel_of(self, particles: slice) -> Kernel:
        return (
            self.kernel if self.particles is None else ParticleKernel(self.kernel, self.particles[particles])
        )

    def _weights(self) -> Tensor:
        own = self.likelihood.row_weights
        return torch.ones_like(self.train_targets) if own is None else own.to(self.train_targets)

    def _clear_cache(self) -> None:
        self.factor = None
        super()._clear_cache()
