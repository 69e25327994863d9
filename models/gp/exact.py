"""The baselines that keep their training rows: the exact GP, and Titsias's sparse bound on it."""

from collections.abc import Iterable
from typing import Unpack

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.devices import total_memory
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.models.gp.base import Start
from pyrobcnn.models.gp.baseline import Baseline, Options
from pyrobcnn.models.gp.baseline_noise import BaselineNoise, NoiseLevel
from pyrobcnn.models.gp.copies import without_copies
from pyrobcnn.models.gp.dirichlet import as_regression
from pyrobcnn.models.gp.metropolis import suits_averaging
from pyrobcnn.models.gp.particles import EVERY_PARTICLE, noise_of
from pyrobcnn.models.gp.regression import Regression
from pyrobcnn.models.scaling import mean_and_scale
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term

_TO_LEARN = 8  # N × N matrices held at the peak of training
_TO_PREDICT = 3  # and at the peak of prediction
_LEAST_WEIGHT = 1e-12  # stands in for 0, whose noise would be infinite
_CLASS_FIT_ROWS = 500  # since every class has a GP to learn
_NOT_AVERAGED = ("custom", "periodic", "spectral_mixture")  # whose length-scales do not simply divide x


class _Conditioned(Baseline):
    """A baseline that keeps its training rows, and conditions on them to predict."""

    holds_rows = True

    def _noise_levels(self) -> list[NoiseLevel]:
        """Classes have a known noise for each row. Their level stays at 1, and the rows' weights carry it."""
        if isinstance(self.likelihood, BaselineNoise):
            return self.likelihood.levels
        if not (self.has_labels and _is_plain_categorical(self.likelihood)):
            raise ValueError(
                f"{type(self).__name__} takes likelihood='gaussian', or 'categorical' with an output for "
                "each of two or more classes. SVGP takes any likelihood."
            )
        levels = [NoiseLevel().requires_grad_(False) for _ in range(self.num_outputs)]
        for level in levels:
            level.noise = 1.0
        return levels

    def _build(self, kernels: Iterable[gpytorch.kernels.Kernel], levels: Iterable[NoiseLevel]) -> None:
        self.gps.extend(map(Regression, kernels, levels))
        self.double().apply_start(self.default_start()._replace(as_given=True))

    def _fitted_rows(self, num_rows: int) -> slice | Tensor:
        return slice(None)

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None, count: int | None) -> list[Start]:
        if self.has_labels:
            targets, _ = as_regression(self.tensor(y), self.num_outputs)
            mean, scale = mean_and_scale(targets, weights)
            self.y_mean.copy_(mean)
            self.y_scale.copy_(scale)
        return super().starts(x, y, weights, count)

    def standard_targets(self, y: Tensor) -> Tensor:
        if self.has_labels:
            y, _ = as_regression(self.tensor(y), self.num_outputs)
        return super().standard_targets(y)

    def score(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        if torch.is_grad_enabled():
            self.require_all_rows(x, type(self).__name__)
            self.reset_posterior(x, y, weights)
        if not self.has_labels:
            kept, weights = without_copies(self.standardise(x), self.standard_targets(y), weights)
            x = x[kept]
            y = y[kept]
        rows = self._fitted_rows(len(x))
        evidence = self._log_evidence(x[rows], y[rows], None if weights is None else weights[rows])
        add_term("y", evidence * len(x) / len(x[rows]))

    def log_evidence(self, x: Tensor, y: Tensor) -> Tensor:
        """log p(y | x) under the fitted hyperparameters, or for SGPR Titsias's bound on it."""
        if self.has_labels:
            raise ValueError(
                "The Dirichlet transformation regresses on made-up targets, so it has no evidence for the "
                "labels. SVGP gives a bound on that."
            )
        self.check_size(len(x))
        with self._exact_solves(training=True):
            return self._log_evidence(x, y, None)

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        state = {"x": self.kernel_inputs(x), "y": self.residuals(x, y).detach()}
        if (precisions := self._row_weights(y, weights)) is not None:
            state["weights"] = precisions
        if self.num_particles > 1:
            state["particles"] = self.get_extra_state()["particles"]
        self.set_extra_state(state)

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        self.reset_posterior(x, y, weights)

    def reset_posterior(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        """Condition on these rows, and forget any particles, which new hyperparameters make stale."""
        for gp in self.processes:
            gp.particles = None
        self.condition(x, y, weights)

    def get_extra_state(self) -> dict[str, Tensor]:
        gps = self.processes
        if gps[0].train_inputs is None:
            return {}
        state = {"x": gps[0].train_inputs[0], "y": torch.stack([gp.train_targets for gp in gps], 1)}
        if gps[0].likelihood.row_weights is not None:
            state["weights"] = torch.stack([gp.likelihood.row_weights for gp in gps], 1)
        if gps[0].particles is not None:
            state["particles"] = torch.stack([gp.particles for gp in gps])
        return state

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        if not state:
            return
        state = {name: self.tensor(values) for name, values in state.items()}
        for output, gp in enumerate(self.processes):
            gp.set_train_data(state["x"], state["y"][:, output].contiguous(), strict=False)
            gp.likelihood.row_weights = state["weights"][:, output] if "weights" in state else None
            gp.particles = state["particles"][output] if "particles" in state else None
            gp.factor = None

    def _row_weights(self, y: Tensor, weights: Tensor | None) -> Tensor | None:
        """What divides each output's noise at each row, [N, D], or None if nothing does."""
        if weights is not None:
            weights = self.tensor(weights).clamp_min(_LEAST_WEIGHT)[:, None].expand(-1, self.num_outputs)
        if not self.has_labels:
            return weights
        _, variances = as_regression(self.tensor(y), self.num_outputs)
        precisions = self.y_scale**2 / variances
        return precisions if weights is None else precisions * weights

    def _log_evidence(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        inputs = self.kernel_inputs(x)
        targets = self.residuals(x, y)
        row_weights = self._row_weights(y, weights)
        count = len(x) if weights is None else self.tensor(weights).sum()
        total = -count * self.y_scale.log().sum()
        for output, gp in enumerate(self.processes):
            own = None if row_weights is None else row_weights[:, output]
            total = total + gp.log_evidence(inputs, targets[:, output], own, counts_rows=not self.has_labels)
        return total


def _is_plain_categorical(likelihood: object) -> bool:
    if type(likelihood) is not CategoricalLikelihood:
        return False
    return (
        likelihood.ignore_index is None
        and likelihood.class_weights is None
        and not likelihood.label_smoothing
    )


class ExactGP(_Conditioned):
    """GPyTorch's exact GP, in float64 and by Cholesky, at O(N³) time and O(N²) memory.

    Args:
        num_inputs: Q, the number of columns of x.
        num_outputs: D, the number of targets or of classes. Each has a GP of its own.
        max_fit_rows: Learn the hyperparameters on only that many rows. Predictions still use them all, and
            `fit` scales their variance to the errors on the other rows. For classes the default is 500.
        average: On up to 200 rows, predict from 16 draws of the hyperparameters, and not only from their
            most probable values. This is for Gaussian noise, and a named kernel that has no period.
        options: `kernel` is a GPyTorch kernel, which is copied, or one of "squared_exponential", "matern12",
            "matern32", "matern52", "rational_quadratic", "periodic", "linear", "spectral_mixture" and
            "arc_cosine". `likelihood` is "gaussian", or "categorical" for the Dirichlet transformation.
            `num_components`, `linear_mean`, `lengthscale`, `noise` and `num_data` are as for `SpectralGP`.
    """

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int = 1,
        *,
        max_fit_rows: int | None = None,
        average: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(num_inputs, num_outputs, **options)
        checks.optional_counts(max_fit_rows=max_fit_rows)
        self.max_fit_rows = max_fit_rows or (_CLASS_FIT_ROWS if self.has_labels else None)
        self.average = average
        self._build(self.kernels, self._noise_levels())

    @property
    def num_particles(self) -> int:
        particles = self.processes[0].particles
        return 1 if particles is None else len(particles)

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

    def posteriors(self, x: Tensor, particles: slice = EVERY_PARTICLE) -> list[MultivariateNormal]:
        if self.processes[0].train_inputs is None:
            return super().posteriors(x)
        return [gp.posterior(self.kernel_inputs(x), particles) for gp in self.processes]

    def particle_noise(self) -> Tensor | None:
        if self.num_particles == 1:
            return None
        variances = torch.cat([noise_of(gp.particles) for gp in self.processes], 1)
        return self.y_scale * self.tensor(variances).sqrt()

    @torch.no_grad()
    def finish(self) -> None:
        """Allow for what the most probable hyperparameters have got wrong."""
        num_rows = len(self.get_extra_state().get("x", ()))
        if self.has_labels or not num_rows:
            return
        if num_rows > (self.max_fit_rows or num_rows):
            self._rescale(num_rows)
        elif self.average and suits_averaging(num_rows, self.num_inputs) and self.kernel not in _NOT_AVERAGED:
            with self._exact_solves(training=False):
                for gp in self.processes:
                    gp.draw_particles()

    def settings(self) -> dict[str, object]:
        return super().settings() | {"max_fit_rows": self.max_fit_rows, "average": self.average}

    def _rescale(self, num_rows: int) -> None:
        """Hyperparameters that suit a few rows can promise more than all the rows deliver.

        Scaling the kernel and the noise alike mends that and keeps the mean. It is the same as a change in
        the targets' units, which works for any kernel.
        """
        state = self.get_extra_state()
        first = max(self.max_fit_rows or 0, 3 * num_rows // 4)
        with self._exact_solves(training=False):
            factors = torch.stack([gp.misjudgement(_shuffled(num_rows), first) for gp in self.processes])
        self.y_scale.mul_(factors)
        self.likelihood.get_buffer("scale").mul_(factors)
        self.slope.div_(factors)
        self.intercept.div_(factors)
        self.set_extra_state(state | {"y": state["y"] / factors})


def _shuffled(num_rows: int) -> Tensor:
    """The same order in every step."""
    return torch.randperm(num_rows, generator=torch.Generator().manual_seed(0))


class SGPR(_Conditioned):
    """Titsias's sparse GP, which trains on all the rows at O(NM²) a step.

    Args:
        num_inputs: Q, the number of columns of x.
        num_outputs: D, the number of targets or of classes. Each has a GP of its own.
        num_inducing: M, the number of learned inducing points.
        options: The kernel and its starting values, as for `ExactGP`.
    """

    def __init__(
        self, num_inputs: int, num_outputs: int = 1, *, num_inducing: int = 100, **options: Unpack[Options]
    ) -> None:
        super().__init__(num_inputs, num_outputs, **options)
        self.num_inducing = checks.count("num_inducing", num_inducing)
        levels = self._noise_levels()
        kernels = [
            gpytorch.kernels.InducingPointKernel(kernel, torch.randn(num_inducing, num_inputs), level)
            for kernel, level in zip(self.kernels, levels, strict=True)
        ]
        self._build(kernels, levels)

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        for gp in self.processes:
            gp.kernel.inducing_points.copy_(self.inducing_rows(x, self.num_inducing))
        super().reset(x, y, weights)

    def posteriors(self, x: Tensor, particles: slice = EVERY_PARTICLE) -> list[MultivariateNormal]:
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
