"""The stochastic variational GP of Hensman and others, from GPyTorch."""

from collections.abc import Callable, Iterator
from typing import Unpack

import gpytorch
import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.models.baseline import Baseline, Options
from pyrobcnn.rows import Inputs


class SVGP(Baseline):
    """`num_inducing` learned points, trained on minibatches. It takes `ExactGP`'s kernels."""

    takes_minibatches = True

    def __init__(
        self, num_inputs: int, num_outputs: int = 1, *, num_inducing: int = 256, **options: Unpack[Options]
    ) -> None:
        super().__init__(num_inputs, num_outputs, **options)
        self.num_inducing = checks.count("num_inducing", num_inducing)
        self.gps.extend(
            _Variational(kernel, torch.randn(num_inducing, num_inputs)) for kernel in self.kernels
        )
        self.double().apply_start(self.default_start()._replace(as_given=True))

    def score(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        with self.rows(x, y):
            self.observe_moments(*self.marginals(x), y, weights)

    def kl(self) -> Tensor:
        """Of the whitened inducing values, whose prior is N(0, I), less the log of any kernel's priors."""
        terms = [
            torch.distributions.kl_divergence(gp.q(), gp.variational_strategy.prior_distribution)
            for gp in self.processes
        ]
        terms += [-prior.log_prob(value(owner)).sum() for _, owner, prior, value, _ in self._priors()]
        return torch.stack(terms).sum()

    def _priors(self) -> Iterator[tuple[str, Kernel, Prior, Callable[[Kernel], Tensor], object]]:
        return (prior for gp in self.processes for prior in gp.kernel.named_priors())

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        for gp in self.processes:
            gp.variational_strategy.inducing_points.copy_(self.inducing_rows(x, self.num_inducing))
            gp.q.initialize_variational_distribution(gp.variational_strategy.prior_distribution)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"num_inducing": self.num_inducing}


class _Variational(gpytorch.models.ApproximateGP):
    def __init__(self, kernel: gpytorch.kernels.Kernel, points: Tensor) -> None:
        q = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(
            gpytorch.variational.VariationalStrategy(self, points, q, learn_inducing_locations=True)
        )
        self.variational_strategy.variational_params_initialized.fill_(1)  # or the first call would reset q
        self.kernel = kernel

    @property
    def q(self) -> gpytorch.variational.CholeskyVariationalDistribution:
        return self.variational_strategy._variational_distribution

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))
