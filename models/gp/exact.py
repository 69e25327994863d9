"""The baselines that keep their training rows: the exact GP, and Titsias's sparse bound on it."""

import math
from collections.abc import Iterable
from typing import Unpack

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_linear_operator
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.devices import total_memory
from pyrobcnn.models.gp.baseline import Baseline, Options
from pyrobcnn.models.gp.factor import Factor
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term

_TO_LEARN = 8  # N × N matrices held at the peak of training
_TO_PREDICT = 3  # and at the peak of prediction
_PRIOR_ROWS = 20  # the weight of the belief that the variance is right as it is
_LEAST_WEIGHT = 1e-12  # stands in for 0, whose noise would be infinite


class _Conditioned(Baseline):
    """A baseline that keeps its training rows, and conditions on them to predict."""

    holds_rows = True

    def _build(self, kernels: Iterable[gpytorch.kernels.Kernel]) -> None:
        self.gps.extend(map(_Regression, kernels, self.likelihood.levels))
        self.double().apply_start(self.default_start()._replace(as_given=True))

    def _fitted_rows(self, num_rows: int) -> slice | Tensor:
        return slice(None)

    def score(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        if torch.is_grad_enabled():
            self.require_all_rows(x, type(self).__name__)
            self.condition(x, y, weights)
        rows = self._fitted_rows(len(x))
        inputs = self.kernel_inputs(x)[rows]
        targets = self.residuals(x, y)[rows]
        per_row = -self.y_scale.log().sum()
        if weights is not None:
            weights = self.tensor(weights).clamp_min(_LEAST_WEIGHT)[rows]
            per_row = per_row * weights.mean()
        for gp, column in zip(self.processes, targets.T, strict=True):
            per_row = per_row + _evidence(gp, inputs, column, weights)
        add_term("y", len(x) * per_row)

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        state = {"x": self.kernel_inputs(x), "y": self.residuals(x, y).detach()}
        if weights is not None:
            state["weights"] = self.tensor(weights).clamp_min(_LEAST_WEIGHT)
        self.set_extra_state(state)

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        self.condition(x, y, weights)

    def get_extra_state(self) -> dict[str, Tensor]:
        first = self.processes[0]
        if first.train_inputs is None:
            return {}
        targets = torch.stack([gp.train_targets for gp in self.processes], 1)
        state = {"x": first.train_inputs[0], "y": targets}
        if first.likelihood.row_weights is not None:
            state["weights"] = first.likelihood.row_weights
        return state

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        if not state:
            return
        for gp, column in zip(self.processes, state["y"].T, strict=True):
            gp.set_train_data(self.tensor(state["x"]), self.tensor(column).contiguous(), strict=False)
            gp.likelihood.row_weights = state.get("weights")
            gp.factor = None


def _evidence(gp: gpytorch.models.GP, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """The log marginal likelihood, divided by the number of rows.

    With a weight w, N(y | f, σ²)ʷ is N(y | f, σ²/w) times a constant, which depends on σ.
    """
    kept = gp.likelihood.row_weights
    gp.likelihood.row_weights = weights
    try:
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)(gp(x), y)
    except (NanError, NotPSDError):  # a line search went too far, and will step back
        return torch.nan * gp.likelihood.noise.sum()
    finally:
        gp.likelihood.row_weights = kept
    if weights is None:
        return evidence
    log_constants = (1 - weights) * (2 * math.pi * gp.likelihood.noise).log() - weights.log()
    return evidence + log_constants.mean() / 2


class ExactGP(_Conditioned):
    """GPyTorch's exact GP, in float64 and by Cholesky, at O(N³) time and O(N²) memory.

    Args:
        num_inputs: Q, the number of columns of x.
        num_outputs: D, the number of targets. Each has a GP of its own.
        max_fit_rows: Learn the hyperparameters on only that many rows. Predictions still use them all, and
            `fit` scales their variance to the errors on the other rows.
        options: `kernel` is a GPyTorch kernel, which is copied, or one of "squared_exponential", "matern12",
            "matern32", "matern52", "rational_quadratic", "periodic", "linear", "spectral_mixture" and
            "arc_cosine". `num_components`, `linear_mean`, `lengthscale`, `noise` and `num_data` are as for
            `SpectralGP`.
    """

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int = 1,
        *,
        max_fit_rows: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(num_inputs, num_outputs, **options)
        checks.optional_counts(max_fit_rows=max_fit_rows)
        self.max_fit_rows = max_fit_rows
        self._build(self.kernels)

    def check_size(self, num_rows: int) -> None:
        free = total_memory(self.anchor.device)
        # A spectral mixture is computed for each component and input apart.
        matrices = _TO_LEARN + (6 * self.num_components * self.num_inputs if self.is_mixture else 0)
        fitted = min(num_rows, self.max_fit_rows or num_rows)
        needed = 8 * self.num_outputs * max(matrices * fitted**2, _TO_PREDICT * num_rows**2)
        if needed > free:
            raise ValueError(
                f"An exact GP on {num_rows:,} rows needs about {needed / 1e9:,.0f} GB of memory, and "
                f"there is {free / 1e9:,.0f} GB. Use SpectralGP with FactorisedGuide (method 'fvssgp'), "
                "or SVGP (method 'svgp')."
            )

    def _fitted_rows(self, num_rows: int) -> Tensor:
        return _shuffled(num_rows)[: self.max_fit_rows]

    def posteriors(self, x: Tensor) -> list[MultivariateNormal]:
        if self.processes[0].train_inputs is None:
            return super().posteriors(x)
        return [gp.posterior(self.kernel_inputs(x)) for gp in self.processes]

    @torch.no_grad()
    def finish(self) -> None:
        """Hyperparameters that suit a few rows can promise more than all the rows deliver.

        Scaling the kernel and the noise alike mends that and keeps the mean. It is the same as a change in
        the targets' units, which works for any kernel.
        """
        state = self.get_extra_state()
        num_rows = len(state["x"]) if state else 0
        if self.max_fit_rows is None or num_rows <= self.max_fit_rows:
            return
        first = max(self.max_fit_rows, 3 * num_rows // 4)
        with self._exact_solves(training=False):
            factors = torch.stack([gp.misjudgement(_shuffled(num_rows), first) for gp in self.processes])
        self.y_scale.mul_(factors)
        self.likelihood.scale.mul_(factors)
        self.slope.div_(factors)
        self.intercept.div_(factors)
        self.set_extra_state(state | {"y": state["y"] / factors})

    def settings(self) -> dict[str, object]:
        return super().settings() | {"max_fit_rows": self.max_fit_rows}


def _shuffled(num_rows: int) -> Tensor:
    """The same order in every step."""
    return torch.randperm(num_rows, generator=torch.Generator().manual_seed(0))


class SGPR(_Conditioned):
    """Titsias's sparse GP, which trains on all the rows at O(NM²) a step.

    Args:
        num_inputs: Q, the number of columns of x.
        num_outputs: D, the number of targets. Each has a GP of its own.
        num_inducing: M, the number of learned inducing points.
        options: The kernel and its starting values, as for `ExactGP`.
    """

    def __init__(
        self, num_inputs: int, num_outputs: int = 1, *, num_inducing: int = 100, **options: Unpack[Options]
    ) -> None:
        super().__init__(num_inputs, num_outputs, **options)
        self.num_inducing = checks.count("num_inducing", num_inducing)
        self._build(
            gpytorch.kernels.InducingPointKernel(kernel, torch.randn(num_inducing, num_inputs), noise)
            for kernel, noise in zip(self.kernels, self.likelihood.levels, strict=True)
        )

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        for gp in self.processes:
            gp.kernel.inducing_points.copy_(self.inducing_rows(x, self.num_inducing))
        super().reset(x, y, weights)

    def posteriors(self, x: Tensor) -> list[MultivariateNormal]:
        """Titsias's predictions for each output.

        GPyTorch's own switch for the term K − Q would add it to the training rows as well, which is FITC. So
        that stays off, and the term is added here.
        """
        # GPyTorch fails when asked about exactly the training rows, so then ask about one row more.
        asked = torch.cat([x, x[:1]]) if len(x) == len(self.processes[0].train_targets) else x
        inputs = self.kernel_inputs(x)
        results = []
        for gp, posterior in zip(self.processes, super().posteriors(asked), strict=True):
            unexplained = gp.kernel.base_kernel(inputs).to_dense() - gp.kernel(inputs).to_dense()
            covariance = posterior.covariance_matrix[: len(x), : len(x)] + unexplained
            results.append(MultivariateNormal(posterior.mean[: len(x)], to_linear_operator(covariance)))
        return results

    def settings(self) -> dict[str, object]:
        return super().settings() | {"num_inducing": self.num_inducing}


class _Regression(gpytorch.models.ExactGP):
    def __init__(self, kernel: gpytorch.kernels.Kernel, likelihood: gpytorch.likelihoods.Likelihood) -> None:
        super().__init__(None, None, likelihood)
        self.kernel = kernel
        self.factor: Factor | None = None

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))

    def posterior(self, x: Tensor) -> MultivariateNormal:
        (known,) = self.train_inputs
        if self.factor is None:
            noise = self.likelihood.noise / self._weights()
            self.factor = Factor.of(self.kernel, known, self.train_targets, noise)
        return self.factor.posterior(self.kernel, known, x)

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

    def _weights(self) -> Tensor:
        own = self.likelihood.row_weights
        return torch.ones_like(self.train_targets) if own is None else own.to(self.train_targets)

    def _clear_cache(self) -> None:
        self.factor = None
        super()._clear_cache()
