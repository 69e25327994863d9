"""An exact GP's posterior from one Cholesky factor. GPyTorch's own cache inverts it, at thrice the cost."""

from typing import NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator.operators import MatmulLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from pyrobcnn import rows

_BLOCK = 2**21  # elements of the kernel's matrix computed at a time


class Factor(NamedTuple):
    """The training rows of an exact GP, factorised. A batch of kernels gives a batch of factors."""

    root: Tensor  # L, where LLᵀ is the covariance of the targets
    whitened: Tensor  # L⁻¹y: each target's error given the rows before it, in standard deviations

    @classmethod
    @torch.no_grad()
    def of(cls, kernel: Kernel, x: Tensor, y: Tensor, noise: Tensor) -> "Factor":
        """Factorise K(x, x) + noise, where `noise` is a variance for all the rows or for each."""
        lower = x.new_zeros(*kernel.batch_shape, len(x), len(x))
        for some in rows.slices(len(x), max(1, _BLOCK // len(x))):
            lower[..., some, : some.stop] = kernel(x[some], x[: some.stop]).to_dense()
        lower.diagonal(dim1=-2, dim2=-1).copy_(kernel(x, diag=True) + noise)
        root = psd_safe_cholesky(lower)
        return cls(root, torch.linalg.solve_triangular(root, y[:, None], upper=False)[..., 0])

    def posterior(self, kernel: Kernel, known: Tensor, x: Tensor) -> MultivariateNormal:
        """The posterior of f at `x`, where `known` are the rows that were factorised."""
        shared = torch.linalg.solve_triangular(self.root, kernel(known, x).to_dense(), upper=False)
        mean = (self.whitened[..., None, :] @ shared)[..., 0, :]
        covariance = kernel(x) + MatmulLinearOperator(-shared.mT, shared)
        return MultivariateNormal(mean, covariance)
