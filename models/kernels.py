"""The GPyTorch kernels of the baselines."""

import math

import torch
from gpytorch import kernels
from gpytorch.constraints import Positive
from torch import Tensor

from pyrobcnn.models.gp import Start

KERNELS = ("squared_exponential", "matern12", "matern32", "matern52", "spectral_mixture", "arc_cosine")


class ArcCosineKernel(kernels.Kernel):
    """2 E[relu(w·x/ℓ + b) relu(w·x′/ℓ + b)]: the order-1 kernel of Cho and Saul, with a bias."""

    has_lengthscale = True

    @property
    def is_stationary(self) -> bool:
        return False

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: object) -> Tensor:
        x1, x2 = x1 / self.lengthscale, x2 / self.lengthscale
        norm1, norm2 = ((x.square().sum(-1) + 1).sqrt() for x in (x1, x2))
        dot = 1 + ((x1 * x2).sum(-1) if diag else x1 @ x2.mT)
        norms = norm1 * norm2 if diag else norm1[..., None] * norm2[..., None, :]
        angle = (dot / norms).clamp(-1 + 1e-12, 1 - 1e-12).acos()
        return (norms * angle.sin() + (math.pi - angle) * dot) / math.pi


def make_kernel(name: str, num_inputs: int, num_components: int) -> kernels.Kernel:
    """Scales are learned as logarithms, which suits L-BFGS when they must cross orders of magnitude."""
    if name == "spectral_mixture":
        logarithmic = {f"mixture_{part}_constraint": in_logs() for part in ("scales", "weights")}
        return kernels.SpectralMixtureKernel(num_components, ard_num_dims=num_inputs, **logarithmic)
    options = {"ard_num_dims": num_inputs, "lengthscale_constraint": in_logs()}
    if name.startswith("matern"):
        base = kernels.MaternKernel(nu=int(name[-2]) / 2, **options)
    else:
        base = (ArcCosineKernel if name == "arc_cosine" else kernels.RBFKernel)(**options)
    return kernels.ScaleKernel(base, outputscale_constraint=in_logs())


def start_kernel(kernel: kernels.Kernel, start: Start) -> None:
    if isinstance(kernel, kernels.SpectralMixtureKernel):
        kernel.mixture_weights = start.variance
        kernel.mixture_means = (start.frequency / (2 * math.pi)).clamp_min(1e-3)[:, None]
        kernel.mixture_scales = 1 / (2 * math.pi * start.lengthscale[:, None])
    else:
        kernel.base_kernel.lengthscale = start.lengthscale
        kernel.outputscale = start.variance[0]


def in_logs() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)
