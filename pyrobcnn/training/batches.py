"""Training batches. The seed and a step's number decide its rows and noise, so any step can resume."""

import itertools
import math
from collections.abc import Iterator, Sized
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from pyrobcnn import rows
from pyrobcnn.data.images.augment import Augmented
from pyrobcnn.devices import free_memory
from pyrobcnn.guides.base import Guide
from pyrobcnn.prediction.inputs import (
    as_pair,
    as_weights,
    block_slices,
    check_pair,
    collated_pair,
)
from pyrobcnn.rows import Array, Inputs
from pyrobcnn.seeding import Stream, derive
from pyrobcnn.training.ranks import Ranks


class Batch(NamedTuple):
    """The rows of one step on one rank."""

    data: tuple[Inputs, ...]  # x, y, and the rows' weights if they have any: what a model or guide takes
    share: float  # this rank's part of the whole batch


class Batches:
    """The checked training data of one rank.

    Attributes:
        num_rows: Over all ranks.
        num_steps: In an epoch.
        weights: How many times each row counts, if they differ.
        example: A few of the rows.
        stream: The run's random numbers. It starts anew for each batch.
    """

    num_rows: int
    num_steps: int
    weights: Tensor | None = None
    example: tuple[Inputs, Tensor]

    def __init__(self, guide: Guide, ranks: Ranks, seed: int) -> None:
        self.guide = guide
        self.ranks = ranks
        self.seed = seed
        self.stream = Stream(seed)
        self.device: torch.device = guide.model.anchor.device
        self._sums = torch.zeros(4, dtype=torch.float64, device=self.device)

    @staticmethod
    def of(
        data: object, weights: Array | None, batch_size: int | None, guide: Guide, ranks: Ranks, seed: int
    ) -> "Batches":
        """Check every row of what `fit` was given. Without a `batch_size`, a batch is all of them."""
        if isinstance(data, IterableDataset):
            data = DataLoader(data, batch_size or 2**62)
        if not isinstance(data, DataLoader):
            return _Indexed(data, weights, batch_size, guide, ranks, seed)
        if weights is not None:
            raise ValueError(
                "sample_weight needs rows that have an index. Pass arrays, or the loader's Dataset."
            )
        return _Loaded(data, guide, ranks, seed)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        """The epoch's batches from `first_step` on. Seeds the stream before each."""
        raise NotImplementedError

    def sample(self, most_rows: int) -> tuple[Inputs, ...]:
        """Some of the rows, from the first batches of an epoch whose rows have the first one's shape."""
        taken: list[tuple[Inputs, ...]] = []
        total = 0
        for batch in self.epoch(0):
            if taken and rows.signature(batch.data) != rows.signature(taken[0]):
                continue
            taken.append(batch.data)
            total += rows.count(batch.data)
            if total >= most_rows:
                break
        with self.stream:
            chosen = torch.randperm(total)[:most_rows]
        return cast(tuple[Inputs, ...], rows.take(rows.join(taken), chosen))

    def fingerprint(self) -> list[float]:
        """Sums that tell this data from other data, whatever the order of the rows."""
        sums = self._sums.clone()
        self.ranks.add_up([sums])
        if self.weights is None:
            return sums.tolist()
        return [*sums.tolist(), float(self.weights.cumsum(0).sum())]

    def _reseed(self, epoch: int, step: int) -> None:
        self.stream.reseed(derive(self.seed, self.ranks.rank, epoch, step))

    def _batch(self, data: tuple[Inputs, ...], share: float) -> Batch:
        return Batch(tuple(map(self.guide.model.inputs, data)), share)

    def _check(self, x: Inputs, y: Tensor, first_row: int | None) -> None:
        x = self.guide.model.inputs(x)
        y = self.guide.model.tensor(y)
        check_pair(self.guide, x, y, first_row)
        if not hasattr(self, "example"):
            some = slice(None, None, 1 + len(y) // 256)
            self.example = rows.take(x, some), y[some]
        x_sums = torch.stack([_row_sums(tensor) for tensor in rows.tensors(x)]).sum(0)
        y_sums = _row_sums(y)
        self._sums += torch.stack([x_sums.abs(), x_sums.square(), y_sums.abs(), (x_sums * y_sums).abs()]).sum(
            1
        )


class _Indexed(Batches):
    """Tensors or a map-style Dataset. All ranks shuffle alike, and each reads its part of a batch."""

    def __init__(
        self,
        data: object,
        weights: Array | None,
        batch_size: int | None,
        guide: Guide,
        ranks: Ranks,
        seed: int,
    ) -> None:
        super().__init__(guide, ranks, seed)
        self.augmented = data if isinstance(data, Augmented) else None
        data = data if self.augmented is None else self.augmented.pairs
        data = data.tensors if type(data) is TensorDataset else data
        self.data: Dataset[object] | tuple[Inputs, Tensor] = (
            data if isinstance(data, Dataset) else as_pair(data)
        )
        self.num_rows = len(self.data[1] if isinstance(self.data, tuple) else cast(Sized, self.data))
        if self.num_rows == 0:
            raise ValueError("The data set is empty. Give at least one row.")
        self.num_steps = math.ceil(self.num_rows / (batch_size or self.num_rows))
        self.weights = None if weights is None else as_weights(weights, self.num_rows)
        if isinstance(self.data, tuple):
            self.data = self._checked_and_placed(*self.data)
            return
        self._reseed(-1, 0)
        own = torch.arange(self.num_rows)[ranks.rank :: ranks.size]
        for index in own.split(min(batch_size or 256, 256)):
            self._check(*self._read(index), int(index[0]) if ranks.size == 1 else None)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        for part in (self.data, self.augmented):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)
        order = torch.arange(self.num_rows)
        if self.num_steps > 1:
            generator = torch.Generator().manual_seed(derive(self.seed, "order", epoch))
            order = torch.randperm(self.num_rows, generator=generator)
        order = order.to(self.data[1].device) if isinstance(self.data, tuple) else order
        weights = () if self.weights is None else (self.weights.to(order.device),)
        # Batches of even size: a short last one would have a noisy gradient.
        indices = order.tensor_split(self.num_steps)
        for step, index in enumerate(indices[first_step:], first_step):
            self._reseed(epoch, step)
            own = index if self.ranks.size == 1 else index[self.ranks.rank :: self.ranks.size]
            share = own.numel() / index.numel()
            read = own if share else index
            x, y = self._read(read)
            if self.augmented is not None:
                images = rows.single(x, "Augmentation").to(self.device)
                with self.stream:
                    x, y = self.augmented.changed(images, y.to(self.device), read)
            yield self._batch((x, y, *(w[read] for w in weights)), share)

    def _checked_and_placed(self, x: Inputs, y: Tensor) -> tuple[Inputs, Tensor]:
        for block in block_slices(x):
            self._check(rows.take(x, block), y[block], block.start)
        size = sum(tensor.nbytes for tensor in rows.tensors(x))
        if self.device.type == "cuda" and size >= free_memory(self.device) // 4:
            return x, y
        return self.guide.model.inputs(x), self.guide.model.tensor(y)

    def _read(self, index: Tensor) -> tuple[Inputs, Tensor]:
        if isinstance(self.data, tuple):
            return rows.take(self.data[0], index), self.data[1][index]
        several = getattr(self.data, "__getitems__", None)
        with self.stream.lent():
            items = several(index.tolist()) if several else [self.data[row] for row in index.tolist()]
        return collated_pair(default_collate(items))


class _Loaded(Batches):
    """The user's DataLoader, with its generators seeded for each epoch."""

    def __init__(self, loader: DataLoader[object], guide: Guide, ranks: Ranks, seed: int) -> None:
        super().__init__(guide, ranks, seed)
        if ranks.size > 1 and not isinstance(loader.sampler, DistributedSampler):
            raise ValueError(
                "With several processes, each would read all of this DataLoader. "
                "Pass its Dataset, which fit shards, or give the loader a DistributedSampler."
            )
        self.loader = loader
        self.num_rows = 0
        self.num_steps = 0
        for x, y in self._pairs(0):
            self._check(x, y, None)
            self.num_rows += len(y)
            self.num_steps += 1
        if self.num_steps == 0:
            raise ValueError("The DataLoader is empty. Give it more rows, or turn off drop_last.")
        every_row = loader.dataset if ranks.size > 1 else loader.sampler if loader.drop_last else None
        if isinstance(every_row, Sized):
            self.num_rows = len(every_row)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        pairs = itertools.islice(self._pairs(epoch), first_step, None)
        return (self._batch(pair, 1 / self.ranks.size) for pair in pairs)

    def _pairs(self, epoch: int) -> Iterator[tuple[Inputs, Tensor]]:
        sampler = getattr(self.loader.batch_sampler, "sampler", self.loader.sampler)
        for part in (self.loader, self.loader.dataset, sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(derive(self.seed, "order", epoch))
        self._reseed(epoch, -1)
        with self.stream.lent():
            items = self.stream.reading(iter(self.loader))
        for step in itertools.count():
            self._reseed(epoch, step)
            if (item := next(items, None)) is None:
                return
            yield collated_pair(item)


def _row_sums(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1, dtype=torch.float64)
