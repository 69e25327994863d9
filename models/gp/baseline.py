"""GPyTorch's GPs as Pyro models, one independent GP for each output."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypedDict

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor, nn

from pyrobcnn import checks, rows
from pyrobcnn.devices import total_memory
from pyrobcnn.locks import Shared
from pyrobcnn.models.gp.base import NOISE_FLOOR, GaussianProcess, Start
from pyrobcnn.models.gp.baseline_noise import BaselineNoise
from pyrobcnn.models.gp.kernels import KERNELS, make_kernel, start_kernel, suit_to_data
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import expose, outer_plates
from pyrobcnn.torch_internals import Conversion, is_recording

_JITTER = 1e-10  # of the targets' variance
_MATRICES_TO_DRAW = 5  # of N × N, at the peak of a joint draw
_ROWS_AT_ONCE = 1024  # GPyTorch may form the covariance of all the rows it is asked about


@contextmanager
def _exact_settings() -> Iterator[None]:
    """Left alone, GPyTorch turns to randomised solvers above 800 rows."""
    settings = gpytorch.settings
    with (
        warnings.catch_warnings(action="ignore", category=NumericalWarning),  # of added jitter
        settings.max_cholesky_size(2**62),
        settings.max_eager_kernel_size(0),  # keeps a far row's distance from itself at exactly 0
        settings.fast_pred_var(),  # with Cholesky this is exact, and only caches the factor
        settings.sgpr_diagonal_correction(False),
        settings.debug(False),
    ):
        yield


_EXACT_SETTINGS = Shared(_exact_settings)


class Options(TypedDict, total=False):
    """The arguments that all baselines take."""

    kernel: str | Kernel
    num_components: int | None
    linear_mean: bool
    lengthscale: float | Sequence[float] | None
    noise: float | None
    num_data: int | None


class Baseline(GaussianProcess):
    """A GP whose posterior GPyTorch holds. `model(x)` draws f from that posterior, jointly over the rows."""

    likelihood: BaselineNoise
    own_kernel: Kernel | None
    takes_minibatches = False

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int = 1,
        *,
        kernel: str | Kernel = "squared_exponential",
        num_components: int | None = None,
        linear_mean: bool = False,
        lengthscale: float | Sequence[float] | None = None,
        noise: float | None = None,
        num_data: int | None = None,
    ) -> None:
        if callable(kernel) and not isinstance(kernel, Kernel):
            raise ValueError(
                f"kernel must be a name, or a built kernel such as RBFKernel(), but is {kernel!r}."
            )
        super().__init__(
            num_inputs,
            num_outputs,
            BaselineNoise(checks.count("num_outputs", num_outputs)),
            num_data,
            kernel="custom" if isinstance(kernel, Kernel) else checks.choice("kernel", kernel, KERNELS),
            num_components=num_components,
            lengthscale=lengthscale,
            noise=noise,
            linear_mean=linear_mean,
        )

        own_kernel = _checked(kernel, num_inputs, lengthscale) if isinstance(kernel, Kernel) else None
        vars(self)["own_kernel"] = own_kernel  # as it was given, and outside the module's own parameters
        self.kernels = nn.ModuleList()
        for _ in range(num_outputs):
            if isinstance(kernel, str):
                self.kernels.append(make_kernel(kernel, num_inputs, self.num_components))
            else:
                self.kernels.append(copy.deepcopy(kernel))
        self.gps = nn.ModuleList()  # for a subclass to fill

    @property
    def processes(self) -> list[gpytorch.models.GP]:
        """The GPyTorch model of each output."""
        return list(self.gps)

    def kernel_inputs(self, x: Inputs) -> Tensor:
        """The rows as the kernel takes them, [N, Q].

        A user's kernel keeps the user's units, in which its periods and priors are written.
        """
        standard = self.standardise(x)
        if self.own_kernel is None:
            return standard
        return self.tensor(rows.single(x, "A GP")).reshape(standard.shape)

    def inducing_rows(self, x: Inputs, count: int) -> Tensor:
        """Distinct rows of `x`. If there are too few, the rest are random points."""
        distinct = self.standardise(x).unique(dim=0)
        chosen = distinct[torch.randperm(len(distinct))[:count]]
        padding = torch.randn(count - len(chosen), self.num_inputs).to(chosen)
        points = torch.cat([chosen, padding])
        return points if self.own_kernel is None else self.x_mean + self.x_scale * points

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None, count: int | None) -> list[Start]:
        """A user's kernel is tried as it was given, and then with its scales suited to the data."""
        suited = super().starts(x, y, weights, count)
        if self.own_kernel is None:
            return suited
        return [suited[0]._replace(as_given=True), *suited][:count]

    def settings(self) -> dict[str, object]:
        return super().settings() | {"kernel": self.kernel if self.own_kernel is None else self.own_kernel}

    def score(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        """Add the likelihood's part of the objective to the Pyro trace."""
        raise NotImplementedError

    def kl(self) -> Tensor | None:
        """The KL term of the objective, or None if `score` holds all of it."""
        return None

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        """Start what is not a hyperparameter."""

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        """Bring the posterior up to date after a step on these rows."""

    def finish(self) -> None:
        """Make any last correction, once training is over."""

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        """Given y, add the objective to the Pyro trace. Otherwise sample "f" and "y" from the posterior."""
        expose("model", self.point_parameters())
        x = rows.single(x, "A GP")
        if y is not None:
            with self._exact_solves(training=True):
                return self.score(x, y, weights)
        outer = outer_plates()
        with self.rows(x, None):
            self.observe(self.sample_f(x, outer), None, None)
        return None

    def sample_f(self, x: Inputs, sample_shape: Sequence[int]) -> Tensor:
        """Draw f from the posterior, jointly over the rows, as [*sample_shape, N, D]. It costs O(N³)."""
        x = rows.single(x, "A GP")
        needs_slopes = x.requires_grad and torch.is_grad_enabled()
        asked = torch.cat([x, x.detach()]) if needs_slopes else x
        needed = 8 * _MATRICES_TO_DRAW * len(asked) ** 2
        if needed > total_memory(self.anchor.device):
            raise ValueError(
                f"One function across {len(x):,} rows needs about {needed / 1e9:,.0f} GB under a GPyTorch "
                "baseline. Ask about fewer rows, or use SpectralGP."
            )
        with self._exact_solves(training=False):
            draws = [_draw(posterior, len(x), sample_shape) for posterior in self.posteriors(asked)]
        return self.in_target_units(self.standardise(x), torch.stack(draws, -1))

    def moments(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance of f, each [N, D], in the units of y, for any number of rows."""
        x = rows.single(x, "A GP")
        if len(x) == 1 or is_recording():  # an exported graph takes one row, or its imputations
            with self._exact_solves(training=False):
                return self.marginals(x)
        # GPyTorch measures distances from the batch's mean, so one wild row would swamp the others'.
        # Rows share a batch only with rows that lie within a hundredfold as far out.
        reach = (self.standardise(x).abs().amax(1).clamp_min(1).log10() / 2).floor()
        groups = [(reach == level).nonzero()[:, 0] for level in reach.unique()]
        with self._exact_solves(training=False):
            parts = [self.marginals(x[some]) for group in groups for some in group.split(_ROWS_AT_ONCE)]
        order = torch.cat(groups).argsort()
        means, variances = zip(*parts, strict=True)
        return torch.cat(means)[order], torch.cat(variances)[order]

    def posteriors(self, x: Tensor) -> list[MultivariateNormal]:
        """The posterior of each output over the rows of `x`, in standardised units."""
        return [gp(self.kernel_inputs(x)) for gp in self.gps]

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What `moments` gives, from one batch and in GPyTorch's current mode."""
        posteriors = self.posteriors(x)
        mean = torch.stack([p.mean for p in posteriors], -1)
        variance = torch.stack([p.lazy_covariance_matrix.diagonal() for p in posteriors], -1)
        return self.in_target_units(self.standardise(x), mean), self.y_scale**2 * variance.clamp_min(0)

    @torch.no_grad()
    def apply_start(self, start: Start) -> None:
        super().apply_start(start)
        self.likelihood.scale.copy_(self.y_scale)
        for kernel, likelihood, noise in zip(self.kernels, self.likelihood.levels, start.noise, strict=True):
            if self.own_kernel is None:
                start_kernel(kernel, start)
            else:
                kernel.load_state_dict(self.own_kernel.state_dict())
                if not start.as_given:
                    suit_to_data(kernel, start, self.x_mean, self.x_scale)
            likelihood.noise = noise.square().clamp_min(2 * NOISE_FLOOR**2)

    @contextmanager
    def _exact_solves(self, training: bool) -> Iterator[None]:
        if self.gps.training != training:  # a change of mode empties GPyTorch's caches
            self.gps.train(training)
        with _EXACT_SETTINGS:
            yield

    def conversion(self, convert: Conversion) -> Conversion:
        """A move to another device or precision would leave GPyTorch's caches behind."""
        moved = convert(self.anchor)
        if (moved.dtype, moved.device) != (self.anchor.dtype, self.anchor.device):
            self._empty_caches()
        return super().conversion(convert)

    def __getstate__(self) -> dict[str, object]:
        self._empty_caches()  # they are large, and cannot be copied
        return super().__getstate__()

    def _empty_caches(self) -> None:
        self.gps.train()
        for module in self.gps.modules():
            getattr(module, "_clear_cache", lambda: None)()


def _checked(kernel: Kernel, num_inputs: int, lengthscale: object) -> Kernel:
    """A copy of a user's kernel in float64, once it has shown that it can take the model's rows."""
    if lengthscale is not None:
        raise ValueError(
            "A kernel object has its own length-scales. Set them on it, and leave out `lengthscale`."
        )
    kernel = copy.deepcopy(kernel).double().cpu()
    try:
        shape = kernel(torch.eye(2, num_inputs, dtype=torch.float64)).to_dense().shape
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"The kernel cannot take rows of {num_inputs} input(s). GPyTorch says: {error}"
        ) from error
    if shape != (2, 2):
        raise ValueError(
            "The kernel must give one number for each pair of rows. Leave out its batch shape or tasks."
        )
    return kernel


def _draw(posterior: MultivariateNormal, num_rows: int, sample_shape: Sequence[int]) -> Tensor:
    """Draw f = μ + Lε at the posterior's last `num_rows` rows.

    Any rows before them are the same rows again, with a gradient. f then has the gradient of the GP's mean
    given the drawn values, which is the slope of the drawn curve. That of Lε would mix the rows.
    """
    mean = posterior.mean
    covariance = posterior.covariance_matrix
    # The covariance of nearby points is close to singular, so its root needs jitter.
    jitter = _JITTER * torch.eye(num_rows).to(covariance)
    root = psd_safe_cholesky(covariance[-num_rows:, -num_rows:] + jitter, jitter=_JITTER, max_tries=10)
    standard = torch.randn(*sample_shape, num_rows, dtype=root.dtype, device=root.device)
    f = mean[-num_rows:] + standard @ root.T
    if len(mean) == num_rows:
        return f
    weights = torch.linalg.solve_triangular(root, standard.view(-1, num_rows), upper=False, left=False)
    interpolated = mean[:num_rows] + weights.view_as(f) @ covariance[:num_rows, num_rows:].T
    return f + (interpolated - interpolated.detach())
