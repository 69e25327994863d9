"""A function of each row, and its gradient, with only one chunk's intermediate values in memory.

`torch.utils.checkpoint` frees as much, but the small graph that it keeps for each chunk lies between the
freed blocks. The allocator then cannot reuse them, and the process grows with the number of rows.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def in_chunks(
    function: Callable[[Tensor], Tensor], x: Tensor, rows: int, parameters: Iterable[Tensor]
) -> Tensor:
    """`function(x)`, taking that many rows at a time. Gradients reach `x` and `parameters`."""
    if len(x) <= rows:
        return function(x)
    return _Chunked.apply(function, rows, x, *(p for p in parameters if p.requires_grad))


class _Context(Protocol):
    function: Callable[[Tensor], Tensor]
    rows: int
    parameters: tuple[Tensor, ...]
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, function: Callable[[Tensor], Tensor], rows: int, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.function, ctx.rows, ctx.parameters = function, rows, parameters
        ctx.save_for_backward(x)
        first = function(x[:rows])
        output = first.new_empty(len(x), *first.shape[1:])
        for start in range(0, len(x), rows):
            output[start : start + rows] = function(x[start : start + rows]) if start else first
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        of_x = torch.zeros_like(x) if ctx.needs_input_grad[2] else None
        totals = [torch.zeros_like(p) for p in ctx.parameters]
        for start in range(0, len(x), ctx.rows):
            rows = slice(start, start + ctx.rows)
            with torch.enable_grad():
                chunk = x[rows].detach().requires_grad_(of_x is not None)
                inputs = [*ctx.parameters, *([] if of_x is None else [chunk])]
                parts = torch.autograd.grad(
                    ctx.function(chunk), inputs, upstream[rows], retain_graph=True, materialize_grads=True
                )
            for total, part in zip([*totals, *([] if of_x is None else [of_x[rows]])], parts, strict=True):
                total += part
        return None, None, of_x, *totals
