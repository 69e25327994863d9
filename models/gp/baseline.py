"""GPyTorch's GPs as Pyro models, with an independent posterior for each output."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypedDict, cast

import gpytorch
import pyro
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator.utils.warnings import NumericalWarning
from pyro.distributions import Normal
from torch import Tensor, nn

from pyrobcnn import checks, rows
from pyrobcnn.devices import total_memory
from pyrobcnn.latent import Marginals
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.named import resolve
from pyrobcnn.locks import Shared
from pyrobcnn.models.gp.base import NOISE_FLOOR, GaussianProcess, Start
from pyrobcnn.models.gp.baseline_noise import BaselineNoise
from pyrobcnn.models.gp.hyperprior import log_noise_prior
from pyrobcnn.models.gp.joint import draw_function, draw_in_sets
from pyrobcnn.models.gp.kernels import (
    KERNELS,
    enforce_bounds,
    log_hyperprior,
    log_own_priors,
    make_kernel,
    start_kernel,
    suit_to_data,
)
from pyrobcnn.models.gp.particles import EVERY_PARTICLE
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import expose, outer_plates, record
from pyrobcnn.torch_internals import Conversion, is_recording

_MATRICES_TO_DRAW = 5  # of N × N, at the peak of a joint draw
_ROWS_AT_ONCE = 1024  # GPyTorch may form the covariance of all the rows it is asked about
_ROWS_OF_SETS = 64  # whose whole covariance is formed, for the blocks on its diagonal
_VALUES_AT_ONCE = 2**22  # of the particles' covariance matrices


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
    likelihood: str | Likelihood
    lengthscale: float | Sequence[float] | None
    noise: float | None
    num_data: int | None


class Baseline(GaussianProcess):
    """A GP whose posterior GPyTorch holds. `model(x)` draws f from that posterior, jointly over the rows."""

    own_kernel: Kernel | None
    takes_minibatches = False
    shares_kernel = False  # between the outputs, unless the noise is the default Gaussian

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int = 1,
        *,
        kernel: str | Kernel = "squared_exponential",
        num_components: int | None = None,
        linear_mean: bool = False,
        likelihood: str | Likelihood = "gaussian",
        lengthscale: float | Sequence[float] | None = None,
        noise: float | None = None,
        num_data: int | None = None,
        net: nn.Module | None = None,
    ) -> None:
        if callable(kernel) and not isinstance(kernel, Kernel):
            raise ValueError(
                f"kernel must be a name, or a built kernel such as RBFKernel(), but is {kernel!r}."
            )
        num_outputs = checks.count("num_outputs", num_outputs)
        has_own_noise = likelihood == "gaussian"
        super().__init__(
            num_inputs,
            num_outputs,
            BaselineNoise(num_outputs) if has_own_noise else resolve(likelihood, lambda: num_outputs),
            num_data,
            kernel="custom" if isinstance(kernel, Kernel) else checks.choice("kernel", kernel, KERNELS),
            num_components=num_components,
            lengthscale=lengthscale,
            noise=noise,
            linear_mean=linear_mean,
            net=net,
        )

        own_kernel = _checked(kernel, num_inputs, lengthscale) if isinstance(kernel, Kernel) else None
        vars(self)["own_kernel"] = own_kernel  # as it was given, and outside the module's own parameters
        self.kernels = nn.ModuleList()
        for _ in range(1 if self.shares_kernel and not has_own_noise else num_outputs):
            if isinstance(kernel, str):
                self.kernels.append(make_kernel(kernel, num_inputs, self.num_components))
            else:
                self.kernels.append(copy.deepcopy(cast(Kernel, own_kernel)))
        self.gps = nn.ModuleList()  # for a subclass to fill

    @property
    def processes(self) -> list[gpytorch.models.GP]:
        """The GPyTorch model of each output."""
        return list(self.gps)

    @property
    def num_particles(self) -> int:
        """P, the number of sets of hyperparameters that a prediction averages over."""
        return 1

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
        kernel = self.kernel if self.own_kernel is None else self.own_kernel
        likelihood = "gaussian" if isinstance(self.likelihood, BaselineNoise) else self.likelihood
        return super().settings() | {"kernel": kernel, "likelihood": likelihood}

    def score(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        """Add the likelihood's part of the objective to the Pyro trace."""
        raise NotImplementedError

    def kl(self) -> Tensor:
        """The KL of any variational distribution that `score` leaves out."""
        return self.anchor.new_zeros(())

    def log_hyperprior(self) -> Tensor:
        """Of the kernels and the noise, up to a constant. A user's kernel has only the user's priors."""
        total = self.anchor.new_zeros(())
        for kernel in self.kernels:
            is_ours = self.own_kernel is None
            total = total + (log_hyperprior(kernel, self.has_labels) if is_ours else log_own_priors(kernel))
        if isinstance(self.likelihood, BaselineNoise):
            total = total + sum(log_noise_prior(level.raw_noise[0]) for level in self.likelihood.levels)
        return total

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        """Start what is not a hyperparameter."""

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        """Bring the posterior up to date after a step on these rows."""

    def finish(self) -> None:
        """Make any last correction, once training is over."""

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        """Given y, add the objective to the Pyro trace. Otherwise sample "f" and "y" from the posterior."""
        expose("model", self.point_parameters())
        x = self.embed(x, y)
        if y is not None:
            with self._exact_solves(training=True):
                return self.score(x, y, weights)
        outer = outer_plates()
        first = int(torch.randint(self.num_particles, ()))
        particles = (first + torch.arange(outer.numel())) % self.num_particles
        with self.rows(x, None):
            f = self.sample_f(x, outer.numel(), first).view(*outer, len(x), -1)
            noise = self.particle_noise()
            if noise is None:
                self.observe(f, None, None)
            else:
                f = record("f", f, event_dim=1)
                pyro.sample("y", Normal(f, noise[particles].view(*outer, 1, -1)).to_event(1))
        return None

    def sample_f(self, x: Tensor, num_draws: int, first: int = 0, set_size: int | None = None) -> Tensor:
        """Draw f from the posterior, jointly over the rows. It costs O(N³).

        Args:
            x: N rows.
            num_draws: T.
            first: Draw t comes from particle (first + t) mod P.
            set_size: Draw each so many consecutive rows as if they had been asked about alone.

        Returns:
            [T, N, D], in the units of y.
        """
        num_rounds = math.ceil(num_draws / self.num_particles)
        size = (num_rounds, self.num_particles, self.num_outputs, set_size or len(x))
        standard = torch.randn(size, dtype=self.anchor.dtype, device=self.anchor.device)
        if set_size is None:
            needs_slopes = x.requires_grad and torch.is_grad_enabled()
            f = self._drawn(draw_function, torch.cat([x, x.detach()]) if needs_slopes else x, standard)
        else:
            pieces = x.split(set_size * max(1, _ROWS_OF_SETS // set_size))
            f = torch.cat([self._drawn(draw_in_sets, piece, standard) for piece in pieces], 2)
        f = f.roll(-first, 1).flatten(0, 1)[:num_draws]
        return self.in_target_units(self.standardise(x), f)

    def marginals(self, x: Tensor) -> Marginals:
        """The posterior of f under each particle, [P, N, D], in the units of y, for any number of rows."""
        if len(x) == 1 or is_recording():  # an exported graph takes one row, or its imputations
            with self._exact_solves(training=False):
                mean, variance = self.moments(x)
        else:
            mean, variance = self._moments_by_reach(x)
        noise = self.particle_noise()
        return Marginals(mean, variance, None if noise is None else noise[:, None].expand_as(mean))

    def particle_noise(self) -> Tensor | None:
        """The noise's standard deviation under each particle, [P, D], if there are several."""
        return None

    def posteriors(self, x: Tensor, particles: slice = EVERY_PARTICLE) -> list[MultivariateNormal]:
        """Each output's posterior over the rows, in standardised units. Several particles make a batch."""
        return [gp(self.kernel_inputs(x)) for gp in self.gps]

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance that `marginals` gives, from one batch and in GPyTorch's current mode."""
        posteriors = self.posteriors(x)
        mean = torch.stack([p.mean for p in posteriors], -1)
        variance = torch.stack([p.lazy_covariance_matrix.diagonal() for p in posteriors], -1)
        return self._moments_in_target_units(x, mean, variance)

    @torch.no_grad()
    def apply_start(self, start: Start) -> None:
        super().apply_start(start)
        for kernel in self.kernels:
            if self.own_kernel is None:
                start_kernel(kernel, start)
            else:
                kernel.load_state_dict(self.own_kernel.state_dict())
                if not start.as_given:
                    suit_to_data(kernel, start, self.x_mean, self.x_scale)
        if isinstance(self.likelihood, BaselineNoise):
            self.likelihood.scale.copy_(self.y_scale)
            for level, noise in zip(self.likelihood.levels, start.noise, strict=True):
                level.noise = noise.square().clamp_min(2 * NOISE_FLOOR**2)

    def _drawn(
        self, draw: Callable[[MultivariateNormal, Tensor], Tensor], x: Tensor, standard: Tensor
    ) -> Tensor:
        """Apply `draw` to each particle's and output's posterior at x. It gives [S, P, rows, D]."""
        needed = 8 * _MATRICES_TO_DRAW * len(x) ** 2
        if needed > total_memory(self.anchor.device):
            raise ValueError(
                f"One function across {standard.shape[-1]:,} rows needs about {needed / 1e9:,.0f} GB under a "
                "GPyTorch baseline. Ask about fewer rows, or use SpectralGP."
            )
        parts = []
        with self._exact_solves(training=False):
            for some in rows.slices(self.num_particles, max(1, _VALUES_AT_ONCE // len(x) ** 2)):
                outputs = map(draw, self.posteriors(x, some), standard[:, some].unbind(2))
                parts.append(torch.stack(list(outputs), -1))
        return torch.cat(parts, 1)

    def _moments_in_target_units(self, x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        shape = (self.num_particles, len(x), self.num_outputs)
        mean = self.in_target_units(self.standardise(x), mean.reshape(shape))
        return mean, self.y_scale**2 * variance.reshape(shape).clamp_min(0)

    def _moments_by_reach(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """GPyTorch measures distances from the batch's mean, so one wild row would swamp the others'.

        So rows share a batch only with rows that lie within a hundredfold as far out.
        """
        reach = (self.standardise(x).abs().amax(1).clamp_min(1).log10() / 2).floor()
        groups = [(reach == level).nonzero()[:, 0] for level in reach.unique()]
        with self._exact_solves(training=False):
            parts = [self.moments(x[some]) for group in groups for some in group.split(_ROWS_AT_ONCE)]
        order = torch.cat(groups).argsort()
        means, variances = zip(*parts, strict=True)
        return torch.cat(means, 1)[:, order], torch.cat(variances, 1)[:, order]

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
    kernel = copy.deepcopy(kernel).cpu()
    enforce_bounds(kernel)
    kernel.double()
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
