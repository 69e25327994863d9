"""A function of each row, and its gradient, with only one chunk's intermediate values in memory.

`torch.utils.checkpoint` frees as much, but the small graph that it keeps for each chunk lies between the
freed blocks. The allocator then cannot reuse them, and the process grows with the number of rows.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd import grad
from torch.autograd.function import once_differentiable


def in_chunks(
    function: Callable[[Tensor], Tensor], x: Tensor, rows: int, parameters: Iterable[Tensor]
) -> Tensor:
    """Compute `function(x)`, that many rows at a time. Gradients reach `x` and `parameters`."""
    if len(x) <= rows:
        return function(x)
    learned = [p for p in parameters if p.requires_grad]
    return _Chunked.apply(function, rows, x, *learned)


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
        ctx.function = function
        ctx.rows = rows
        ctx.parameters = parameters
        ctx.save_for_backward(x)
        first = function(x[:rows])
        output = first.new_empty(len(x), *first.shape[1:])
        output[:rows] = first
        for start in range(rows, len(x), rows):
            output[start : start + rows] = function(x[start : start + rows])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        x_grad = torch.zeros_like(x) if ctx.needs_input_grad[2] else None
        parameter_grads = [torch.zeros_like(p) for p in ctx.parameters]
        for start in range(0, len(x), ctx.rows):
            rows = slice(start, start + ctx.rows)
            chunk = x[rows].detach()
            inputs = list(ctx.parameters)
            totals = list(parameter_grads)
            if x_grad is not None:
                inputs.append(chunk.requires_grad_())
                totals.append(x_grad[rows])
            with torch.enable_grad():
                output = ctx.function(chunk)
            grads = grad(output, inputs, upstream[rows], retain_graph=True, materialize_grads=True)
            for total, part in zip(totals, grads, strict=True):
                total += part
            del output  # frees this chunk's graph before the next is built
        return None, None, x_grad, *parameter_grads
