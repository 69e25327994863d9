"""Training batches. The seed and a step's number decide its rows and noise, so any step can resume."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, default_collate

from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.inputs import as_pair, blocks, check_pair, is_streamed
from pyrobcnn.inference.ranks import Ranks
from pyrobcnn.seeding import derive, reseed


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    share: float  # this rank's part of the whole batch


class Batches:
    """The checked training data of one rank."""

    num_rows: int
    num_steps: int  # in an epoch
    example: tuple[Tensor, ...] = ()  # a few of the rows

    def __init__(self, guide: Guide, ranks: Ranks, seed: int) -> None:
        self.guide, self.ranks, self.seed = guide, ranks, seed
        self.device: torch.device = guide.model.anchor.device
        self._sums = torch.zeros(4, dtype=torch.float64, device=self.device)

    @staticmethod
    def of(data: Any, batch_size: int | None, guide: Guide, ranks: Ranks, seed: int) -> "Batches":
        if isinstance(data, IterableDataset):
            data = DataLoader(data, batch_size or 2**62)
        if isinstance(data, DataLoader):
            return _Loaded(data, guide, ranks, seed)
        return _Indexed(data, batch_size, guide, ranks, seed)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        """The epoch's batches from `first_step` on. Seeds the generators before each."""
        raise NotImplementedError

    def sample(self, most_rows: int) -> tuple[Tensor, Tensor]:
        """Some of the rows, from the first batches of an epoch."""
        taken, total = [], 0
        for batch in self.epoch(0):
            taken.append(batch)
            if (total := total + len(batch.x)) >= most_rows:
                break
        rows = torch.randperm(total)[:most_rows]
        return torch.cat([b.x for b in taken])[rows], torch.cat([b.y for b in taken])[rows]

    def fingerprint(self) -> list[float]:
        """Sums that tell this data from other data, whatever the order of the rows."""
        sums = self._sums.clone()
        self.ranks.add_up([sums])
        return sums.tolist()

    def _reseed(self, epoch: int, step: int) -> None:
        reseed(derive(self.seed, self.ranks.rank, epoch, step), self.device)

    def _batch(self, x: Tensor, y: Tensor, share: float) -> Batch:
        return Batch(self.guide.model.inputs(x), self.guide.model.inputs(y), share)

    def _check(self, x: Tensor, y: Tensor, first_row: int | None) -> None:
        x, y, _ = self._batch(x, y, 1)
        check_pair(self.guide, x, y, first_row)
        stride = 1 + len(x) // 256
        self.example = self.example or (x[::stride], y[::stride])
        a, b = (t.reshape(len(t), -1).sum(1, dtype=torch.float64) for t in (x, y))
        self._sums += torch.stack([a.abs(), a * a, b.abs(), (a * b).abs()]).sum(1)


class _Indexed(Batches):
    """Tensors or a map-style Dataset. All ranks shuffle alike, and each reads its part of a batch."""

    def __init__(self, data: Any, batch_size: int | None, guide: Guide, ranks: Ranks, seed: int) -> None:
        super().__init__(guide, ranks, seed)
        data = data.tensors if type(data) is TensorDataset else data
        self.data: Any = data if is_streamed(data) else as_pair(data)
        self.num_rows = len(data if is_streamed(data) else self.data[0])
        if self.num_rows == 0:
            raise ValueError("The data set is empty. Give at least one row.")
        self.num_steps = -(-self.num_rows // (batch_size or self.num_rows))
        if is_streamed(data):
            self._reseed(-1, 0)
            for rows in torch.arange(self.num_rows)[ranks.rank :: ranks.size].split(256):
                self._check(*self._read(rows), int(rows[0]) if ranks.size == 1 else None)
            return
        first_row = 0
        for x, y in blocks(self.data):
            self._check(x, y, first_row)
            first_row += len(x)
        if self.device.type != "cuda" or self.data[0].nbytes < torch.cuda.mem_get_info(self.device)[0] // 4:
            self.data = tuple(map(guide.model.inputs, self.data))

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)
        order = torch.arange(self.num_rows)
        if self.num_steps > 1:
            generator = torch.Generator().manual_seed(derive(self.seed, "order", epoch))
            order = torch.randperm(self.num_rows, generator=generator)
        order = order if is_streamed(self.data) else order.to(self.data[0].device)
        # Batches of even size: a short last one would have a noisy gradient, or break BatchNorm.
        for step, rows in list(enumerate(order.tensor_split(self.num_steps)))[first_step:]:
            self._reseed(epoch, step)
            own = rows[self.ranks.rank :: self.ranks.size]
            yield self._batch(*self._read(own if len(own) else rows), len(own) / len(rows))

    def _read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if not is_streamed(self.data):
            return self.data[0][rows], self.data[1][rows.to(self.data[1].device)]
        several = getattr(self.data, "__getitems__", None)
        items = several(rows.tolist()) if several else [self.data[row] for row in rows.tolist()]
        return as_pair(default_collate(items))


class _Loaded(Batches):
    """The user's DataLoader, with its generators seeded for each epoch."""

    def __init__(self, loader: DataLoader, guide: Guide, ranks: Ranks, seed: int) -> None:
        super().__init__(guide, ranks, seed)
        if ranks.size > 1 and not isinstance(loader.sampler, DistributedSampler):
            raise ValueError(
                "With several processes, each would read all of this DataLoader. "
                "Pass its Dataset, which fit shards, or give the loader a DistributedSampler."
            )
        self.loader, self.num_rows, self.num_steps = loader, 0, 0
        for x, y, _ in self.epoch(0):
            self._check(x, y, None)
            self.num_rows, self.num_steps = self.num_rows + len(x), self.num_steps + 1
        if self.num_steps == 0:
            raise ValueError("The DataLoader is empty. Give it more rows, or turn off drop_last.")
        every_row = loader.dataset if ranks.size > 1 else loader.sampler if loader.drop_last else None
        if isinstance(every_row, Sized):
            self.num_rows = len(every_row)

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        sampler = getattr(self.loader.batch_sampler, "sampler", self.loader.sampler)
        for part in (self.loader, self.loader.dataset, sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(derive(self.seed, "order", epoch))
        self._reseed(epoch, -1)
        items = iter(self.loader)
        for step in itertools.count():
            self._reseed(epoch, step)
            if (item := next(items, None)) is None:
                return
            if step >= first_step:
                yield self._batch(*as_pair(item), 1 / self.ranks.size)
