"""Monte Carlo prediction in chunks that fit the cache, so that memory grows with neither N nor T."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.prediction import Prediction
from pyrobcnn.inference.summaries import ClassSummary, Summary
from pyrobcnn.seeding import derive, reseed

# Bytes in a chunk's widest tensor. On a CPU, just under the largest block that the allocator reuses.
_CPU_CHUNK, _GPU_CHUNK = 28_000_000, 2**29
_FIRST_ROUND = 6  # draws before a row may stop early
_STANDARD_ERRORS = 5.0


def chunk_shape(guide: Guide, x: Tensor, num_draws: int, *, joint: bool = False) -> tuple[int, int]:
    """The rows and the draws to run at a time."""
    size = guide.footprint(x, joint=joint)
    budget = (_GPU_CHUNK if x.is_cuda else _CPU_CHUNK) // guide.model.anchor.element_size()
    # Many draws at once share the work before the first random layer. But if a draw samples
    # weights, it takes many rows to pay for them.
    least_rows = 32 if size.per_draw else 1
    most_draws = max(1, budget // max(least_rows * size.per_row_and_draw, size.per_draw))
    rounds = -(-num_draws // most_draws)
    draws = -(-num_draws // rounds)
    return max(1, budget // max(size.per_row, draws * size.per_row_and_draw)), draws


@dataclass(frozen=True)
class Sampler:
    guide: Guide
    summary: Summary
    advance: Callable[[int], object]  # told how many more rows are done
    joint_seed: int | None = None  # if given, every row meets the same functions

    def draws(self, x: Tensor, num_draws: int) -> Iterator[Iterator[Tensor]]:
        """For each chunk of rows, its chunks of draws."""
        rows, draws = chunk_shape(self.guide, x, num_draws, joint=self.joint_seed is not None)
        return (self._draws_of(chunk, num_draws, draws) for chunk in x.tensor_split(-(-len(x) // rows)))

    def samples(self, x: Tensor, num_draws: int) -> Tensor:
        return torch.cat([torch.cat(list(chunk)) for chunk in self.draws(x, num_draws)], dim=1)

    def predict(self, x: Tensor, num_draws: int) -> Prediction:
        return self._prediction(self._sums(x, num_draws), num_draws)

    def predict_from(self, samples: Tensor) -> Prediction:
        return replace(self._prediction(self.summary.sums(samples), len(samples)), samples=samples)

    def predict_adaptively(self, x: Tensor, most_draws: int) -> Prediction:
        """Draw in rounds that double, for only the rows whose label is still in doubt."""
        assert isinstance(self.summary, ClassSummary)
        quiet = replace(self, advance=lambda rows: None)
        done = min(_FIRST_ROUND, most_draws)
        sums = self._sums(x, done)
        counts, doubtful = torch.full((len(x),), done, device=x.device), torch.arange(len(x), device=x.device)
        while done < most_draws:
            doubtful = doubtful[~self.summary.settled(sums[doubtful], done, _STANDARD_ERRORS)]
            if len(doubtful) == 0:
                break
            more = min(done, most_draws - done)
            sums[doubtful] += quiet._sums(x[doubtful], more)
            counts[doubtful] = done = done + more
        return self.summary.prediction(sums, counts, self.guide.model.anchor.dtype)

    def _draws_of(self, x: Tensor, num_draws: int, at_once: int) -> Iterator[Tensor]:
        for first in range(0, num_draws, at_once):
            if self.joint_seed is not None:
                reseed(derive(self.joint_seed, first), x.device)
            yield self.guide.draw(x, min(at_once, num_draws - first), joint=self.joint_seed is not None)
        self.advance(len(x))

    def _sums(self, x: Tensor, num_draws: int) -> Tensor:
        chunks = self.draws(x, num_draws)
        return torch.cat([reduce(torch.add, map(self.summary.sums, chunk)) for chunk in chunks])

    def _prediction(self, sums: Tensor, num_draws: int) -> Prediction:
        counts = torch.full((len(sums),), num_draws, device=sums.device)
        return self.summary.prediction(sums, counts, self.guide.model.anchor.dtype)
