"""The GPyTorch kernels of the baselines.

Other folders take `Kernel` from here, since this package imports GPyTorch without its warning.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from gpytorch import kernels
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from pyrobcnn.models.gp.base import Start
from pyrobcnn.models.gp.covariance import arc_cosine
from pyrobcnn.models.gp.hyperprior import log_lengthscale_prior, log_variance_prior

_LEAST_FREQUENCY = 0.5  # of a periodic kernel, along an input in which no period was found


class DotProductKernel(Kernel):
    """1 + x·x′/ℓ². GPyTorch's own linear kernel has a variance in the place of a length-scale."""

    has_lengthscale = True

    @property
    def is_stationary(self) -> bool:
        return False

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        x1 = x1 / self.lengthscale
        x2 = x2 / self.lengthscale
        return 1 + ((x1 * x2).sum(-1) if diag else x1 @ x2.mT)


class ArcCosineKernel(DotProductKernel):
    """2 E[relu(w·x/ℓ + b) relu(w·x′/ℓ + b)]: the order-1 kernel of Cho and Saul, with a bias."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        dot = super().forward(x1, x2, diag)
        norm1 = ((x1 / self.lengthscale).square().sum(-1) + 1).sqrt()
        norm2 = ((x2 / self.lengthscale).square().sum(-1) + 1).sqrt()
        return arc_cosine(dot, norm1 * norm2 if diag else norm1[..., None] * norm2[..., None, :])


class Reflected(Interval):
    """Bounds that act as mirrors. Between them, a raw value is the value itself."""

    def transform(self, tensor: Tensor) -> Tensor:
        below = (self.lower_bound - tensor).clamp_min(0)
        above = (tensor - self.upper_bound).clamp_min(0)
        return (tensor + 2 * below - 2 * above).clamp(self.lower_bound, self.upper_bound)

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        return transformed_tensor.clamp(self.lower_bound, self.upper_bound)


_BASES: dict[str, Callable[..., Kernel]] = {
    "squared_exponential": kernels.RBFKernel,
    **{f"matern{df}2": partial(kernels.MaternKernel, nu=df / 2) for df in (1, 3, 5)},
    "rational_quadratic": kernels.RQKernel,
    "periodic": lambda **options: kernels.PeriodicKernel(period_length_constraint=_in_logs(), **options),
    "linear": DotProductKernel,
    "arc_cosine": ArcCosineKernel,
}
KERNELS = (*_BASES, "spectral_mixture")


def make_kernel(name: str, num_inputs: int, num_components: int) -> Kernel:
    """Build one of `KERNELS`.

    Its scales are learned as logarithms, which suits L-BFGS when they must cross orders of magnitude.
    """
    if name == "spectral_mixture":
        logarithmic = {f"mixture_{part}_constraint": _in_logs() for part in ("scales", "weights")}
        return kernels.SpectralMixtureKernel(num_components, ard_num_dims=num_inputs, **logarithmic)
    base = _BASES[name](ard_num_dims=num_inputs, lengthscale_constraint=_in_logs())
    return kernels.ScaleKernel(base, outputscale_constraint=_in_logs())


def start_kernel(kernel: Kernel, start: Start) -> None:
    """Set the hyperparameters of a kernel from `make_kernel` to a start."""
    if isinstance(kernel, kernels.SpectralMixtureKernel):
        kernel.mixture_weights = start.variance
        kernel.mixture_means = (start.frequency / (2 * math.pi)).clamp_min(1e-3)[:, None]
        kernel.mixture_scales = 1 / (2 * math.pi * start.lengthscale[:, None])
        return
    kernel.base_kernel.lengthscale = start.lengthscale
    kernel.outputscale = start.variance[0]
    if isinstance(kernel.base_kernel, kernels.PeriodicKernel):
        kernel.base_kernel.period_length = 2 * math.pi / start.frequency.clamp_min(_LEAST_FREQUENCY)


def log_hyperprior(kernel: Kernel, has_labels: bool) -> Tensor | float:
    """Of a kernel from `make_kernel`. A spectral mixture has none."""
    if isinstance(kernel, kernels.SpectralMixtureKernel):
        return 0.0
    of_lengthscales = log_lengthscale_prior(kernel.base_kernel.raw_lengthscale[0], has_labels=has_labels)
    return of_lengthscales + log_variance_prior(kernel.raw_outputscale)


def log_own_priors(kernel: Kernel) -> Tensor | float:
    """Of the priors that a user gave a kernel. Outside their support it is NaN, and not an error."""
    total: Tensor | float = 0.0
    for _, owner, prior, value_of, _ in kernel.named_priors():
        value = value_of(owner)
        is_inside = prior.support.check(value).all()
        total = total + (prior.log_prob(value) if is_inside else torch.nan * value).sum()
    return total


def enforce_bounds(kernel: Kernel) -> None:
    """BoTorch's kernels state bounds that only its own optimiser obeys. Make them hold under any."""
    for part in list(kernel.modules()):
        for name, bounds in list(part.named_children()):
            if isinstance(bounds, Interval) and not bounds.enforced:
                reflected = Reflected(bounds.lower_bound, bounds.upper_bound)
                part.register_constraint(name.removesuffix("_constraint"), reflected)


def suit_to_data(kernel: Kernel, start: Start, x_mean: Tensor, x_scale: Tensor) -> None:
    """Move a user's kernel's learned length-scales and slopes to the size of x, in whose units it works."""

    def visit(part: nn.Module, lengthscale: Tensor, size: Tensor) -> None:
        columns = getattr(part, "active_dims", None)
        passes_on = isinstance(part, kernels.ScaleKernel) and part.base_kernel.active_dims is not None
        if columns is not None and not passes_on:
            lengthscale = lengthscale[columns]
            size = size[columns]
        is_stationary = getattr(part, "is_stationary", False)
        if isinstance(part, kernels.LinearKernel):
            _move(part, "variance", 1 / size.sum())
        elif is_stationary and part.has_lengthscale and not hasattr(part, "period_length"):
            _move(part, "lengthscale", lengthscale if part.ard_num_dims else lengthscale.mean())
        for child in part.children():
            visit(child, lengthscale, size)

    visit(kernel, start.lengthscale[0] * x_scale, x_mean**2 + x_scale**2)


def structure(kernel: Kernel) -> str:
    """A description that tells a kernel from one of another kind whose parameters have the same names."""
    names = []
    for part in kernel.modules():
        if isinstance(part, Kernel):
            details = [f"({vars(part)[key]})" for key in ("nu", "power") if key in vars(part)]
            names.append(type(part).__name__ + "".join(details))
    return " ".join(names)


def _move(kernel: nn.Module, name: str, value: Tensor) -> None:
    raw = kernel.get_parameter(f"raw_{name}")
    constraint = kernel.get_submodule(f"raw_{name}_constraint")
    if not raw.requires_grad:
        return
    moved = constraint.inverse_transform(value.to(raw))  # type: ignore[operator]
    if moved.isfinite().all():
        raw.detach().copy_(moved)


def _in_logs() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)
