"""The network, linearised about its means, which knows the covariance that the units' variances leave out."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Cumulants(NamedTuple):
    """What a noise gives to one weighted sum of each row's outputs. Each field is [N]."""

    variance: Tensor
    third: Tensor | float = 0.0
    growth: Tensor | float = 0.0  # the slope of that variance in whatever earlier noise adds to the sum


# An adjoint is the slope of those sums in some values, and has their shape.
Pullback = Callable[[Tensor], Tensor]  # from the adjoint of a function's result to that of its argument
Source = Callable[[Tensor, int], Cumulants]  # a noise, as a function of an adjoint and N
Link = tuple["Deviation", Pullback]


@dataclass(eq=False, repr=False)
class Deviation:
    """How far some values lie from their means: a linear map of earlier deviations, plus noise of their own.

    Attributes:
        links: The earlier deviations, each with the transpose of its map.
        sources: The noises that enter here, which are uncorrelated with all others.
        mixes_rows: Whether the rows stop being the outermost dimension, here or earlier.
    """

    links: Sequence[Link] = ()
    sources: Sequence[Source] = ()
    mixes_rows: bool = False

    def __post_init__(self) -> None:
        self.mixes_rows = self.mixes_rows or any(earlier.mixes_rows for earlier, _ in self.links)

    def along(self, direction: Tensor) -> Tensor:
        """The variance and the third cumulant of each row's sum of `direction` times the values, [2, N]."""
        num_rows = len(direction)
        if not self.mixes_rows:
            return self._backward(direction, num_rows)
        # Nothing says which row a noise belongs to, so each row takes a pass in which it is the only one.
        choices = torch.eye(num_rows).to(direction).view(num_rows, num_rows, *[1] * (direction.ndim - 1))
        return torch.cat([self._backward(direction * choice, 1) for choice in choices], 1)

    def _backward(self, direction: Tensor, num_rows: int) -> Tensor:
        """Of the deviations whose adjoints are complete, the last to be linked is taken first."""
        variance = direction.new_zeros(num_rows)
        third = direction.new_zeros(num_rows)
        growth = direction.new_zeros(num_rows)
        awaited = self._num_uses()
        adjoints = {self: direction}
        complete = [self]
        while complete:
            deviation = complete.pop()
            adjoint = adjoints.pop(deviation)
            for source in deviation.sources:
                own = source(adjoint, num_rows)
                variance = variance + own.variance
                # By the law of total cumulance, κ₃ gains 3 Cov[earlier noise, the variance of later noise].
                third = third + own.third + 3 * growth * own.variance
                growth = growth + own.growth
            for earlier, pullback in deviation.links:
                share = pullback(adjoint)
                adjoints[earlier] = adjoints[earlier] + share if earlier in adjoints else share
                awaited[earlier] -= 1
                if not awaited[earlier]:
                    complete.append(earlier)
        return torch.stack([variance, third])

    def _num_uses(self) -> Counter["Deviation"]:
        uses: Counter[Deviation] = Counter()
        unvisited = [self]
        while unvisited:
            for earlier, _ in unvisited.pop().links:
                if not uses[earlier]:
                    unvisited.append(earlier)
                uses[earlier] += 1
        return uses


def row_sums(terms: Tensor, num_rows: int) -> Tensor:
    """The sum of each row's terms, [N], where the rows are outermost."""
    if terms.ndim > 1 and len(terms) == num_rows:  # which spares a copy of values with their channels last
        return terms.sum(list(range(1, terms.ndim)))
    return terms.reshape(num_rows, -1).sum(1)


def independent(variance: Tensor) -> Source:
    """Noise of that variance, drawn afresh for each value."""
    return lambda adjoint, num_rows: Cumulants(row_sums(adjoint.square().mul_(variance), num_rows))


def bernoulli(drop_prob: float) -> Source:
    """The noise of a mask that has mean 1."""
    odds = drop_prob / (1 - drop_prob)

    def source(adjoint: Tensor, num_rows: int) -> Cumulants:
        squares = adjoint * adjoint
        variance = odds * row_sums(squares, num_rows)
        third = odds * (odds - 1) * row_sums(squares * adjoint, num_rows)
        return Cumulants(variance, third)

    return source


def broadcast(variance: Tensor, slope: Pullback) -> Source:
    """The noise of a weight that is broadcast over the values, so that many of them share each draw."""

    def source(adjoint: Tensor, num_rows: int) -> Cumulants:
        shape = (1,) * (adjoint.ndim - variance.ndim) + variance.shape
        sums = slope(adjoint).sum_to_size(len(adjoint), *shape[1:])
        of_rows = sums.reshape(num_rows, -1, variance.numel()).sum(1)
        return Cumulants(of_rows.square() @ variance.flatten())

    return source


def transposed(function: Callable[[Tensor], Tensor], shape: torch.Size) -> Pullback:
    """The transpose of a cheap linear function of tensors of that shape."""

    def pullback(adjoint: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            zeros = adjoint.new_zeros(shape, requires_grad=True)
            (found,) = torch.autograd.grad(
                function(zeros), zeros, adjoint, create_graph=adjoint.requires_grad
            )
        return found

    return pullback


def unchanged(adjoint: Tensor) -> Tensor:
    """The transpose of the identity."""
    return adjoint
