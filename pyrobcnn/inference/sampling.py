"""Drawing f in chunks that fit the cache, so that the network's memory grows with neither N nor T."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.guides.base import Draws, Guide
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import derive, reseed

# Bytes in a chunk's widest tensor. On a CPU, just under the largest block that the allocator reuses.
_CPU_CHUNK, _GPU_CHUNK = 28_000_000, 2**29


@dataclass(frozen=True)
class Request:
    """How to predict."""

    num_samples: int | None = None
    joint_seed: int | None = None  # if given, every row meets the same functions
    return_samples: bool = False
    adaptive: bool = False
    at_mean: bool = False
    advance: Callable[[float], object] = float  # told how many more rows are done
    watch: Callable[[int], AbstractContextManager[object]] = nullcontext  # the first pass on that many rows


def chunks(
    guide: Guide, x: Inputs, request: Request, wanted: range | None = None
) -> Iterator[tuple[slice, Iterator[Tensor]]]:
    """Each chunk of rows, with its chunks of draws: all that were requested, or those `wanted`."""
    total = 1 if request.at_mean else guide.num_draws(request.num_samples)
    wanted = range(total) if wanted is None else wanted
    most_rows, at_once = chunk_shape(guide, x, len(wanted), joint=request.joint_seed is not None)

    def draws_of(chunk: Inputs) -> Iterator[Tensor]:
        for first in wanted[::at_once]:
            if request.joint_seed is not None:
                reseed(derive(request.joint_seed, first), rows.device(x))
            draws = Draws(
                range(first, min(first + at_once, wanted.stop)), total, request.joint_seed is not None
            )
            with nullcontext() if first else request.watch(rows.count(chunk)):
                f = guide.at_mean(chunk)[None] if request.at_mean else guide.draw(chunk, draws)
            yield f
        request.advance(0 if wanted.start else rows.count(chunk))

    return ((some, draws_of(rows.take(x, some))) for some in rows.slices(rows.count(x), most_rows))


def chunk_shape(guide: Guide, x: Inputs, num_draws: int, *, joint: bool = False) -> tuple[int, int]:
    """The rows and the draws to run at a time."""
    size = guide.footprint(x, joint=joint)
    budget = (
        _GPU_CHUNK if rows.device(x).type == "cuda" else _CPU_CHUNK
    ) // guide.model.anchor.element_size()
    # Many draws at once share the work before the first random layer. But if a draw samples
    # weights, it takes many rows to pay for them.
    least_rows = 32 if size.per_draw else 1
    most_draws = max(1, budget // max(least_rows * size.per_row_and_draw, size.per_draw))
    rounds = -(-num_draws // most_draws)
    draws = -(-num_draws // rounds)
    return max(1, budget // max(size.per_row, draws * size.per_row_and_draw)), draws
