"""The stochastic variational GP of Hensman and others, from GPyTorch."""

from typing import Unpack

import gpytorch
import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.models.gp.baseline import Baseline, Options
from pyrobcnn.rows import Inputs


class SVGP(Baseline):
    """A sparse GP with learned inducing points and a Gaussian q(u), trained on minibatches.

    Args:
        num_inputs: Q, the number of columns of x.
        num_outputs: D, the number of targets. Each has a GP of its own.
        num_inducing: M, the number of inducing points. A step on B rows costs O(BM² + M³).
        options: The kernel and its starting values, as for `ExactGP`.
    """

    takes_minibatches = True

    def __init__(
        self, num_inputs: int, num_outputs: int = 1, *, num_inducing: int = 256, **options: Unpack[Options]
    ) -> None:
        super().__init__(num_inputs, num_outputs, **options)
        self.num_inducing = checks.count("num_inducing", num_inducing)
        for kernel in self.kernels:
            self.gps.append(_Variational(kernel, torch.randn(num_inducing, num_inputs)))
        self.double().apply_start(self.default_start()._replace(as_given=True))

    def score(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        """Add the expected log-likelihood of the rows under q to the Pyro trace."""
        with self.rows(x, y):
            self.observe_moments(*self.marginals(x), y, weights)

    def kl(self) -> Tensor:
        """KL(q(v) ‖ N(0, I)) of the whitened inducing values v, less the log of any kernel's priors."""
        terms = [
            torch.distributions.kl_divergence(gp.q(), gp.variational_strategy.prior_distribution)
            for gp in self.processes
        ]
        for gp in self.processes:
            for _, owner, prior, value, _ in gp.kernel.named_priors():
                terms.append(-prior.log_prob(value(owner)).sum())
        return torch.stack(terms).sum()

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
        precisions = weights / self.likelihood.levels[output].noise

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
    def __init__(self, kernel: gpytorch.kernels.Kernel, points: Tensor) -> None:
        q = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        strategy = gpytorch.variational.VariationalStrategy(self, points, q, learn_inducing_locations=True)
        super().__init__(strategy)
        self.variational_strategy.variational_params_initialized.fill_(1)  # or the first call would reset q
        self.kernel = kernel

    @property
    def q(self) -> gpytorch.variational.CholeskyVariationalDistribution:
        return self.variational_strategy._variational_distribution

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))
