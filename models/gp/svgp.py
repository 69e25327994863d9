"""The stochastic variational GP of Hensman and others, from GPyTorch."""

from typing import Unpack, cast

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_linear_operator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.models.gp.baseline import Baseline, Options
from pyrobcnn.models.gp.baseline_noise import BaselineNoise
from pyrobcnn.models.gp.particles import EVERY_PARTICLE
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import outer_plates


class SVGP(Baseline):
    """A sparse GP with learned inducing points and a Gaussian q(u), trained on minibatches.

    Args:
        num_inputs: Q, the number of columns of x.
        num_outputs: The width of f: the number of targets, or of classes. Under likelihood="gaussian" each
            has a GP of its own. Under any other they share the kernel and the inducing points.
        num_inducing: M, the number of inducing points. A step on B rows costs O(BM² + M³) for each output.
            The default is 256, but 128 for outputs that share them, and 64 on a network's features.
        net: A network that gives Q features for each row, as for `SpectralGP`.
        options: The kernel and its starting values, as for `ExactGP`, and any `likelihood`.
    """

    takes_minibatches = True
    shares_kernel = True

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int = 1,
        *,
        num_inducing: int | None = None,
        net: nn.Module | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(num_inputs, num_outputs, net=net, **options)
        self._is_shared = len(self.kernels) < num_outputs
        if num_inducing is None:
            num_inducing = 64 if net is not None else 128 if self._is_shared else 256
        self.num_inducing = checks.count("num_inducing", num_inducing)
        outputs = torch.Size([num_outputs] if self._is_shared else [])
        for kernel in self.kernels:
            self.gps.append(_Variational(kernel, torch.randn(num_inducing, num_inputs), outputs))
        self.to(self.anchor.device, torch.float64)
        self.apply_start(self.default_start()._replace(as_given=True))

    def score(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        """Add the rows' expected log-likelihood under q to the Pyro trace, or an estimate from one draw."""
        (mean,), (variance,) = self.moments(x)
        with self.rows(x, y):
            if self.likelihood.gaussian_noise() is not None:
                self.observe_moments(mean, variance, y, weights)
            else:
                f = mean + variance.clamp_min(1e-12).sqrt() * torch.randn_like(mean)
                self.observe(f.expand(*outer_plates(), *f.shape), y, weights)

    def kl(self) -> Tensor:
        """KL(q(v) ‖ N(0, I)) of the whitened inducing values v."""
        total = super().kl()
        for gp in self.processes:
            root = gp.q.chol_variational_covar.tril()
            squares = gp.q.variational_mean.square().sum() + root.square().sum()
            log_determinant = root.diagonal(dim1=-2, dim2=-1).square().log().sum()
            total = total + (squares - log_determinant - gp.q.variational_mean.numel()) / 2
        return total

    def posteriors(self, x: Tensor, particles: slice = EVERY_PARTICLE) -> list[MultivariateNormal]:
        posteriors = super().posteriors(x)
        if not self._is_shared:
            return posteriors
        covariances = map(to_linear_operator, posteriors[0].covariance_matrix)
        return list(map(MultivariateNormal, posteriors[0].mean, covariances))

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self._is_shared:
            return super().moments(x)
        (outputs,) = super().posteriors(x)
        variance = outputs.lazy_covariance_matrix.diagonal()
        return self._moments_in_target_units(x, outputs.mean.T, variance.T)

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        """Put the inducing points on rows of `x`, and q(u) at the prior."""
        for gp in self.processes:
            gp.variational_strategy.inducing_points.copy_(self.inducing_rows(x, self.num_inducing))
            gp.q.initialize_variational_distribution(gp.variational_strategy.prior_distribution)

    @torch.no_grad()
    def set_optimal_q(self, output: int, points: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> None:
        """Place one output's inducing points, and set q(u) to the optimum for these rows (Titsias, 2009).

        Write u = Lv, where LLᵀ = K_zz, and let A = L⁻¹K_zx and Λ = diag(weights) / σ². Then q(v) = N(m, S),
        with S = (I + AΛAᵀ)⁻¹ and m = SAΛy.

        Args:
            output: Which of the D outputs.
            points: The inducing points z, [M, Q], as `kernel_inputs` gives them.
            x: The rows, [N, Q], in the same units.
            y: That output's `residuals`, [N].
            weights: Of the rows, [N].
        """
        gp = self.processes[output]
        strategy = gp.variational_strategy
        identity = torch.eye(len(points)).to(points)
        precisions = weights / cast(BaselineNoise, self.likelihood).levels[output].noise

        root = psd_safe_cholesky(gp.kernel(points).to_dense() + strategy.jitter_val * identity)
        features = torch.linalg.solve_triangular(root, gp.kernel(points, x).to_dense(), upper=False)
        precision = identity + (features * precisions) @ features.T

        # Factorising in reverse order gives a lower root of the inverse, with no second factorisation.
        upper_root = psd_safe_cholesky(precision.flip(0, 1)).flip(0, 1)
        covariance_root = torch.linalg.solve_triangular(upper_root.T, identity, upper=False)
        mean = covariance_root @ (covariance_root.T @ (features @ (precisions * y)))

        strategy.inducing_points.copy_(points)
        gp.q.variational_mean.copy_(mean)
        gp.q.chol_variational_covar.copy_(covariance_root)
        self._empty_caches()

    def settings(self) -> dict[str, object]:
        """The arguments that build a model like this one."""
        return super().settings() | {"num_inducing": self.num_inducing}


class _Variational(gpytorch.models.ApproximateGP):
    def __init__(self, kernel: gpytorch.kernels.Kernel, points: Tensor, outputs: torch.Size) -> None:
        q = gpytorch.variational.CholeskyVariationalDistribution(len(points), batch_shape=outputs)
        strategy = gpytorch.variational.VariationalStrategy(self, points, q, learn_inducing_locations=True)
        super().__init__(strategy)
        self.variational_strategy.variational_params_initialized.fill_(1)  # or the first call would reset q
        self.kernel = kernel

    @property
    def q(self) -> gpytorch.variational.CholeskyVariationalDistribution:
        return self.variational_strategy._variational_distribution

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))
