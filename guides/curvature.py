"""The curvature of the log-likelihood in a dense layer's weights, and the Gaussian that it gives.

A row with features φ, and information Λ about the layer's D outputs, adds Λ ⊗ φφᵀ.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Spectrum(NamedTuple):
    """A matrix whose eigenvectors are left ⊗ right."""

    left: Tensor
    right: Tensor
    values: Tensor  # [len(left), len(right)]


class Full:
    """The exact curvature H, whose spectrum is that of 1 ⊗ H."""

    def __init__(self, outputs: int, features: int, device: torch.device) -> None:
        self.sum = torch.zeros(outputs**2 * features, features, dtype=torch.float64, device=device)
        self.shape = outputs, outputs, features, features

    def add(self, features: Tensor, information: Tensor) -> None:
        """Add N rows, with features [N, F] and information [N, D, D]."""
        scaled = information.flatten(1)[:, :, None] * features[:, None, :]
        self.sum += scaled.flatten(1).T @ features

    def spectrum(self) -> Spectrum:
        """The eigendecomposition of the curvature that all processes have added."""
        matrix = of_all_processes(self.sum).view(self.shape).transpose(1, 2).flatten(2).flatten(0, 1)
        values, vectors = torch.linalg.eigh(matrix)
        return Spectrum(vectors.new_ones(1, 1), vectors, values.clamp_min(0)[None])


class Kronecker:
    """ΣΛ ⊗ Σ tr(Λ) φφᵀ / Σ tr(Λ), which has both of the sum's partial traces nearly right.

    A trained classifier is sure of most of its rows. Weighing by tr(Λ) keeps those, which add no
    curvature, from shaping the second factor.
    """

    def __init__(self, outputs: int, features: int, device: torch.device) -> None:
        self.of_outputs = torch.zeros(outputs, outputs, dtype=torch.float64, device=device)
        self.of_features = torch.zeros(features, features, dtype=torch.float64, device=device)

    def add(self, features: Tensor, information: Tensor) -> None:
        """Add N rows, with features [N, F] and information [N, D, D]."""
        self.of_outputs += information.sum(0)
        traces = information.diagonal(dim1=1, dim2=2).sum(1)
        self.of_features += (features.T * traces) @ features

    def spectrum(self) -> Spectrum:
        """The eigendecomposition of the curvature that all processes have added."""
        left_values, left = torch.linalg.eigh(of_all_processes(self.of_outputs))
        right_values, right = torch.linalg.eigh(of_all_processes(self.of_features))
        left_values = left_values.clamp_min(0)
        right_values = right_values.clamp_min(0)
        total_trace = left_values.sum().clamp_min(1e-300)
        return Spectrum(left, right, left_values.outer(right_values) / total_trace)


def of_all_processes(total: Tensor) -> Tensor:
    """Sum `total` over the processes, in place, and raise if it is not finite."""
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(total)
    if not total.isfinite().all():
        raise FloatingPointError("The curvature is not finite. Check the network's output on this data.")
    return total
