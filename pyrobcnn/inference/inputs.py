"""Turning what users pass into tensors, and checking them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from pyrobcnn.guides.base import Guide

_BLOCK = 2**24  # input elements that are converted and checked at a time


def as_tensor(name: str, values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold numbers, but has type {array.dtype}. Encode it first.")
        values = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if values.ndim == 0 or len(values) == 0:
        raise ValueError(f"{name} is empty: it has shape {list(values.shape)}. Give at least one row.")
    return values.detach()


def as_pair(data: Any) -> tuple[Tensor, Tensor]:
    """Inputs and targets with equally many rows."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(
            f"Expected a pair (x, y), or a Dataset or DataLoader of pairs, but got a {type(data).__name__}"
            + (f" of {len(data)}." if isinstance(data, tuple | list) else ".")
        )
    x, y = as_tensor("x", data[0]), as_tensor("y", data[1])
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} rows but y has {len(y)}. Give one target for each row.")
    return x, y


def check_finite(name: str, values: Tensor, first_row: int | None = 0) -> None:
    finite = values.isfinite().reshape(len(values), -1).all(1)
    if not finite.all():
        where = "" if first_row is None else f", first in row {first_row + int(finite.int().argmin())}"
        raise ValueError(f"{name} holds NaN or infinite values{where}. Fill them in, or remove those rows.")


def check_inputs(guide: Guide, x: Tensor, first_row: int | None = 0) -> int:
    """Raise unless the model and guide can take `x`. Returns the width of f."""
    check_finite("x", x, first_row)
    num_outputs = guide.model.output_size(x)
    guide.check(x)
    return num_outputs


def check_pair(guide: Guide, x: Tensor, y: Tensor, first_row: int | None = 0) -> None:
    check_finite("y", y, first_row)
    guide.model.likelihood.check(y, check_inputs(guide, x, first_row))


def blocks(data: Any) -> Iterator[tuple[Tensor, ...]]:
    """The rows of a tuple of arrays, a Dataset or a DataLoader, in order and a block at a time."""
    if type(data) is TensorDataset:
        data = data.tensors
    if isinstance(data, tuple):
        tensors = as_pair(data) if len(data) > 1 else (as_tensor("x", data[0]),)
        rows = max(1, min(_BLOCK // max(1, tensors[0][0].numel()), 8192))
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)
        return
    # A generator of its own keeps the loader from drawing on the caller's random stream.
    loader = data if isinstance(data, DataLoader) else DataLoader(data, 256, generator=torch.Generator())
    empty = True
    for batch in loader:
        empty = False
        yield tuple(batch) if isinstance(batch, tuple | list) else (as_tensor("x", batch),)
    if empty:
        raise ValueError("The data set is empty. Give at least one row.")


def is_streamed(data: Any) -> bool:
    return isinstance(data, Dataset | DataLoader)


def labelled_blocks(data: Any) -> Iterator[tuple[Tensor, Tensor]]:
    return map(as_pair, blocks(data if is_streamed(data) else as_pair(data)))
