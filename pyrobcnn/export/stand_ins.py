"""Torch's operations that ONNX lacks, or lacks in float64, in terms of those that it has."""

from collections.abc import Callable

import torch
from torch import Tensor

_SMALL = 1e-4  # below this, sinh and asinh equal their argument to nine digits


def _solve_triangular(
    matrix: Tensor, values: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The matrix is a constant, so its inverse is one too."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype)
    inverse = torch.linalg.solve_triangular(matrix, identity, upper=upper, unitriangular=unitriangular)
    return inverse @ values if left else values @ inverse


def _inverse(matrix: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """By Newton–Schulz iteration, which is good to a condition number of 10⁶."""
    batch = matrix.reshape(-1, *matrix.shape[-2:])
    inverse = batch.mT / batch.square().sum((1, 2), keepdim=True)
    for _ in range(48):
        inverse = torch.baddbmm(inverse, inverse.bmm(batch), inverse, beta=2, alpha=-1)
    return inverse.reshape(matrix.shape), torch.zeros(matrix.shape[:-2], dtype=torch.int32)


def _distances(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return (a[..., None, :] - b[..., None, :, :]).square().sum(-1).sqrt()


def _sinh(x: Tensor) -> Tensor:
    return torch.where(x.abs() < _SMALL, x, (x.exp() - (-x).exp()) / 2)


def _asinh(x: Tensor) -> Tensor:
    return torch.where(x.abs() < _SMALL, x, x.sign() * (x.abs() + (x * x + 1).sqrt()).log())


def _silu(x: Tensor) -> Tensor:
    """ONNX Runtime would fuse x · sigmoid(x) into an operation that 1.23 has only in float32."""
    return x / (1 + (-x).exp())


STAND_INS: dict[str, Callable[..., Tensor | tuple[Tensor, ...]]] = {
    "linalg_solve_triangular": _solve_triangular,
    "linalg_inv_ex": _inverse,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "silu": _silu,
    "sinh": _sinh,
    "asinh": _asinh,
}
