"""Reading what users pass as data, and checking it."""

import math
from collections.abc import Iterator, Mapping, Sized
from itertools import chain
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Subset, TensorDataset

from pyrobcnn import rows
from pyrobcnn.data.names import NameIndex
from pyrobcnn.guides.base import Guide
from pyrobcnn.rows import Array, Arrays, Inputs, as_inputs, as_tensor
from pyrobcnn.seeding import Stream
from pyrobcnn.torch_internals import tree_leaves

Loadable: TypeAlias = Dataset[object] | DataLoader[object]
Labelled: TypeAlias = tuple[Arrays, Array] | Loadable

_BLOCK = 2**24  # input elements that are converted and checked at a time


def as_pair(data: object) -> tuple[Inputs, Tensor]:
    """Inputs and targets with equally many rows."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        if isinstance(data, Mapping):
            raise ValueError(
                "Expected a pair (x, y), but got a dict. Take the targets out of it, as with "
                "collate_fn=lambda items: (batch := collate(items), batch.pop('labels'))."
            )
        raise ValueError(
            f"Expected a pair (x, y), or a Dataset or DataLoader of pairs, but got a {type(data).__name__}"
            + (f" of {len(data)}." if isinstance(data, tuple | list) else ".")
        )
    x = as_inputs(data[0])
    y = as_tensor("y", data[1])
    if rows.count(x) != len(y):
        raise ValueError(f"x has {rows.count(x)} rows but y has {len(y)}. Give one target for each row.")
    return x, y


def collated_pair(batch: object) -> tuple[Inputs, Tensor]:
    """The inputs and targets of a batch that a DataLoader has made."""
    return as_pair(_with_tuples(batch))


def as_weights(values: Array, num_rows: int) -> Tensor:
    """Checked row weights, [N], in float64."""
    weights = as_tensor("sample_weight", values).double()
    if weights.shape not in ((num_rows,), (num_rows, 1)):
        raise ValueError(
            f"sample_weight has shape {list(weights.shape)}. Give one number for each of {num_rows} rows."
        )
    if not (weights.isfinite() & (weights >= 0)).all() or not weights.any():
        raise ValueError("sample_weight must hold finite numbers, none below 0 and not all zero.")
    return weights.flatten()


def label_codes(y: Array, classes: NDArray) -> NDArray:
    """Each label's position among the classes. Failing its value, it is found by its text."""
    index = {label: code for code, label in enumerate(classes.tolist())}
    names = NameIndex([str(label) for label in classes.tolist()])
    codes = [index[label] if label in index else names.find(str(label)) for label in np.ravel(y).tolist()]
    if -1 in codes:
        raise ValueError(f"The label {np.ravel(y)[codes.index(-1)]} was not in the training data.")
    return np.array(codes)


def check_finite(name: str, values: Inputs, first_row: int | None = 0) -> None:
    """Raise on NaN or infinity. The message counts the rows from `first_row`, or with None names none."""
    for tensor in rows.tensors(values):
        if tensor.is_floating_point() and math.isfinite(tensor.detach().sum()):  # the usual case, quickly
            continue
        finite = tensor.isfinite().reshape(len(tensor), -1).all(1)
        if not finite.all():
            where = "" if first_row is None else f", first in row {first_row + int(finite.int().argmin())}"
            raise ValueError(
                f"{name} holds NaN or infinite values{where}. Fill them in, or remove those rows."
            )


def check_inputs(guide: Guide, x: Inputs, first_row: int | None = 0) -> Tensor:
    """Raise unless the model and guide can take `x`. Returns a made-up row of f."""
    check_finite("x", x, first_row)
    f = guide.model.example_output(x)
    guide.check(x)
    return f


def check_pair(guide: Guide, x: Inputs, y: Tensor, first_row: int | None = 0) -> None:
    """Raise unless the model, the guide and the likelihood can take these rows and targets."""
    check_finite("y", y, first_row)
    f = check_inputs(guide, x, first_row)
    guide.model.likelihood.check(f, y.to(f.device))


def block_slices(x: Inputs) -> Iterator[slice]:
    """Consecutive blocks of rows, each small enough to convert and check at once."""
    size = max(1, min(_BLOCK // max(1, rows.row_size(x)), 8192))
    return (slice(first, first + size) for first in range(0, rows.count(x), size))


def input_blocks(data: Inputs | Loadable) -> Iterator[Inputs]:
    """The inputs, in order and a block at a time. A Dataset's items may have targets or not."""
    if isinstance(data, DataLoader) and (data.drop_last or isinstance(data.sampler, RandomSampler)):
        raise ValueError("This DataLoader would shuffle or drop rows. Pass its `dataset` instead.")
    data = data.tensors[0] if type(data) is TensorDataset else data
    if not isinstance(data, Dataset | DataLoader):
        return (rows.take(data, block) for block in block_slices(data))
    return _inputs_of(data)


def vectors_in_one_block(blocks: Iterator[Inputs]) -> Iterator[Inputs]:
    """Join the blocks if their rows are vectors. A GP or a series draws across all rows at once."""
    first = next(blocks)
    if isinstance(first, Tensor) and first.ndim <= 2:
        return iter([rows.join([first, *blocks])])
    return chain([first], blocks)


def thinned_blocks(data: Inputs | Loadable, most: int) -> Iterator[Inputs]:
    """The inputs in any order, or a fixed random choice of about `most` of them if there are more."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(data, Dataset) and isinstance(data, Sized) and not isinstance(data, IterableDataset):
        return input_blocks(Subset(data, torch.randperm(len(data), generator=generator)[:most].tolist()))
    if not isinstance(data, Dataset | DataLoader):
        return input_blocks(rows.take(data, torch.randperm(rows.count(data), generator=generator)[:most]))
    sized = data.dataset if isinstance(data, DataLoader) else data
    share = min(1.0, most / max(1, len(sized))) if isinstance(sized, Sized) else 1.0
    return (
        rows.take(x, torch.randperm(rows.count(x), generator=generator)[: math.ceil(share * rows.count(x))])
        for x in _inputs_of(data)
    )


def labelled_blocks(data: object) -> Iterator[tuple[Inputs, Tensor]]:
    """Inputs with their targets, a block at a time, from a pair of arrays, a Dataset or a DataLoader."""
    data = data.tensors if type(data) is TensorDataset else data
    if isinstance(data, Dataset | DataLoader):
        return map(collated_pair, _batches(data))
    x, y = as_pair(data)
    return ((rows.take(x, block), y[block]) for block in block_slices(x))


def _inputs_of(data: Loadable) -> Iterator[Inputs]:
    batches = map(_with_tuples, _batches(data))
    return (as_inputs(batch[0] if isinstance(batch, tuple) else batch) for batch in batches)


def _items_at_once(data: Dataset[object]) -> int:
    """How many of its items to read together: 256, or fewer if they are large."""
    if isinstance(data, IterableDataset) or not isinstance(data, Sized) or not len(data):
        return 256
    with Stream(0).lent():  # reading an item may draw random numbers
        sizes = [getattr(leaf, "shape", ()) for leaf in tree_leaves(data[0])]
    return max(1, min(_BLOCK // max(1, sum(map(math.prod, sizes))), 256))


def _batches(data: Loadable) -> Iterator[object]:
    # A generator of its own keeps the loader from drawing on the caller's random stream.
    loader = (
        data
        if isinstance(data, DataLoader)
        else DataLoader(data, _items_at_once(data), generator=torch.Generator())
    )
    empty = True
    for batch in loader:
        empty = False
        yield batch
    if empty:
        raise ValueError("The data set is empty. Give at least one row.")


def _with_tuples(batch: object) -> object:
    """Collating turns the tuples in an item into lists."""
    if isinstance(batch, tuple | list) and all(isinstance(p, Tensor | Mapping | tuple | list) for p in batch):
        return tuple(map(_with_tuples, batch))
    return tuple(batch) if isinstance(batch, list) else batch
