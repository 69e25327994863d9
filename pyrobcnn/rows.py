"""Rows of input: one tensor, or a tuple or dict of tensors that all have the rows first."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Inputs: TypeAlias = Tensor | tuple["Inputs", ...] | dict[str, "Inputs"]
Array: TypeAlias = Tensor | npt.ArrayLike
Arrays: TypeAlias = Array | tuple["Arrays", ...] | Mapping[str, "Arrays"]


def as_tensor(name: str, values: object, *, detach: bool = True) -> Tensor:
    """An array of at least one row of numbers, as a tensor. An error calls it `name`."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold numbers, but has type {array.dtype}. Encode it first.")
        values = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if values.ndim == 0 or len(values) == 0:
        raise ValueError(f"{name} is empty: it has shape {list(values.shape)}. Give at least one row.")
    return values.detach() if detach else values


def as_inputs(values: object, name: str = "x", *, detach: bool = True) -> Inputs:
    """A mapping, or a tuple of arrays, is several inputs. Anything else is one array."""
    x: Inputs
    if isinstance(values, Mapping) and values:
        x = {key: as_inputs(part, f"{name}[{key!r}]", detach=detach) for key, part in values.items()}
    elif isinstance(values, tuple) and any(getattr(p, "ndim", 0) or isinstance(p, Mapping) for p in values):
        x = tuple(as_inputs(part, f"{name}[{i}]", detach=detach) for i, part in enumerate(values))
    else:
        return as_tensor(name, values, detach=detach)
    if len(sizes := {len(tensor) for tensor in tensors(x)}) > 1:
        raise ValueError(
            f"The parts of {name} have different numbers of rows: {sorted(sizes)}. Each needs the rows "
            "first. Keep what all rows share in the network, as a buffer."
        )
    return x


def tensors(x: Inputs) -> list[Tensor]:
    """Each tensor in `x`, in order."""
    if isinstance(x, Tensor):
        return [x]
    return [tensor for part in (x if isinstance(x, tuple) else x.values()) for tensor in tensors(part)]


def each(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    """`x` with `function` applied to each of its tensors."""
    if isinstance(x, Tensor):
        return function(x)
    if isinstance(x, tuple):
        return tuple(each(function, part) for part in x)
    return {key: each(function, part) for key, part in x.items()}


def count(x: Inputs) -> int:
    """The number of rows."""
    return tensors(x)[0].shape[0]


def signature(x: Inputs) -> Hashable:
    """What rows like these have in common: their parts' names, shapes and types."""
    if isinstance(x, Tensor):
        return x.shape[1:], x.dtype
    return *(x if isinstance(x, dict) else ()), *map(signature, tensors(x))


def device(x: Inputs) -> torch.device:
    """Where the rows are."""
    return tensors(x)[0].device


def row_size(x: Inputs) -> int:
    """The number of values in one row."""
    return sum(tensor.shape[1:].numel() for tensor in tensors(x))


def take(x: Inputs, index: slice | Tensor | list[int]) -> Inputs:
    """Some of the rows."""
    return each(lambda tensor: tensor[index.to(tensor.device) if isinstance(index, Tensor) else index], x)


def join(parts: Sequence[Inputs]) -> Inputs:
    """The rows of all the parts, one after another."""
    columns = zip(*map(tensors, parts), strict=True)
    return each(lambda _: torch.cat(next(columns)), parts[0])


def slices(num_rows: int, most: int) -> Iterator[slice]:
    """As few pieces of at most `most` rows as will do, of even size."""
    pieces = math.ceil(num_rows / most)
    size, longer = divmod(num_rows, pieces)
    for index in range(pieces):
        start = index * size + min(index, longer)
        yield slice(start, start + size + (index < longer))


def single(x: Inputs, taker: str) -> Tensor:
    """`x`, which must be one tensor."""
    if isinstance(x, tuple | dict):
        raise ValueError(f"{taker} takes one array, but x is a {type(x).__name__}. Stack its columns.")
    return x
