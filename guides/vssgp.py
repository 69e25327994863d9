"""The variational sparse-spectrum GP of Gal and Turner, with the amplitudes collapsed."""

from collections.abc import Callable
from typing import cast

import torch
from pyro.distributions import Independent, MultivariateNormal, TorchDistribution
from torch import Tensor
from torch.distributions import register_kl

from pyrobcnn.guides.base import Recipe
from pyrobcnn.guides.gp import NETWORK_RECIPE
from pyrobcnn.guides.spectral import SpectralGuide
from pyrobcnn.models.gp.spectral import SpectralGP
from pyrobcnn.models.priors import IsotropicNormal
from pyrobcnn.rows import Inputs


class VSSGPGuide(SpectralGuide):
    """Solves for the best q over the amplitudes in each step, at O(NK² + K³), on all the rows.

    The bound is flat in q(a) at that optimum, so no gradient has to pass through the solve.

    Args:
        model: A `SpectralGP` with a Gaussian likelihood.
        frequencies: "gaussian" is VSSGP, "point" is SSGP, and "fixed" is random Fourier features.
        phases: "fixed" gives each phase one value, with no KL. "uniform" gives it an arc, as the talk does.
        restarts: How many starts `fit` tries. The default is 4 for one or two inputs, and 1 for more.
        backstop: Have `fit` end with a second GP, which takes over away from the data, and wherever else it
            predicts better. Without one, this is the talk's method alone. By default there is one, unless
            the frequencies are not Gaussian, or the model has a network and no additive noise.
    """

    a_loc: Tensor
    a_tril: Tensor

    def __init__(
        self,
        model: SpectralGP,
        *,
        frequencies: str = "gaussian",
        phases: str = "fixed",
        restarts: int | None = None,
        backstop: bool | None = None,
    ) -> None:
        super().__init__(model, frequencies, phases, restarts, backstop)
        if model.likelihood.gaussian_noise() is None:
            raise ValueError("The collapsed bound needs a Gaussian likelihood. FactorisedGuide takes any.")
        self.register_buffer("a_loc", model.anchor.new_zeros(model.num_outputs, model.num_amplitudes))
        self.register_buffer("a_tril", torch.diag_embed(torch.ones_like(self.a_loc)))

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        if y is not None and torch.is_grad_enabled():
            self.take_model(trains=False)
            self.build()
            self.model.require_all_rows(x, "VSSGPGuide")
            self.condition(x, y, weights)
        super().forward(x, y)

    @torch.no_grad()
    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        """Set q(a) to its optimum for these rows, and forget any backstop, which has not seen them."""
        self.backstop.hold(None)
        self._solve(self.model.embed(x), y, weights)

    def _solve(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        """Set q(a) = N(S Fᵀy, S/τ), where S = (H + I/τ)⁻¹ and H = E[ΦᵀΦ] is summed in chunks."""
        model = self.model
        residual = model.residuals(x, y)
        x = model.standardise(x)
        amplitude = model.amplitude()
        features = self.q_features.features(model, x.dtype)
        gram = x.new_zeros(model.num_amplitudes, model.num_amplitudes)
        projected = torch.zeros_like(self.a_loc)
        for first in range(0, len(x), self.chunk_rows):
            rows = slice(first, first + self.chunk_rows)
            mean, variance = features.moments(x[rows])
            weighted = mean
            if weights is not None:
                row_weights = model.tensor(weights[rows, None])
                weighted = row_weights * mean
                variance = row_weights * variance
            gram.addmm_(weighted.T, mean)
            gram.diagonal().add_(variance.sum(0).clamp_min(0))
            projected.addmm_(residual[rows].T, weighted)

        noise = cast(Tensor, model.likelihood.gaussian_noise())
        tau = (model.y_scale / noise).square()[:, None, None]
        identity = torch.eye(model.num_amplitudes).to(x)
        precision = identity + tau * gram * amplitude.outer(amplitude)
        # Factorising the precision back to front gives a lower-triangular root of its inverse.
        root, failed = torch.linalg.cholesky_ex(precision.flip(1, 2))
        root = root.masked_fill(failed[:, None, None] > 0, torch.nan).flip(1, 2).mT
        self.a_tril = torch.linalg.solve_triangular(root, identity, upper=False).contiguous()
        natural_mean = tau * (projected * amplitude)[..., None]
        self.a_loc = (self.a_tril @ (self.a_tril.mT @ natural_mean))[..., 0]

    def reset(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        super().reset(x, y, weights)
        self._solve(x, y, weights)

    def q_amplitudes(self) -> TorchDistribution:
        q = MultivariateNormal(self.a_loc, scale_tril=self.a_tril, validate_args=False)
        return _Correlated(q, 1, validate_args=False)

    def readout(self) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        amplitude = self.model.amplitude()
        loc = self.a_loc
        tril = self.a_tril
        second_moment = (loc.square() + tril.square().sum(2)) * amplitude.square()

        def moments(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
            mean = mean * amplitude
            return mean @ loc.T, (mean @ tril).square().sum(2).T + variance @ second_moment.T

        return moments

    def recipe(self) -> Recipe:
        if self.model.body is not None:
            return NETWORK_RECIPE._replace(batch_size=None, steps=300)
        return Recipe(lr=1.0, batch_size=None, steps=15, lbfgs=True)


class _Correlated(Independent):
    """A full covariance for each output. Pyro would sample its KL, for want of a registered one."""


@register_kl(_Correlated, IsotropicNormal)
def _kl(q: _Correlated, p: IsotropicNormal) -> Tensor:
    loc = q.base_dist.loc
    tril = q.base_dist.scale_tril
    second_moment = loc.square() + tril.square().sum(-1)
    log_scale_ratio = (tril.diagonal(dim1=-2, dim2=-1) / p.scale).log()
    return ((second_moment / p.scale**2 - 1) / 2 - log_scale_ratio).sum((-2, -1))
