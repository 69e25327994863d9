"""Drawing f in chunks that fit the cache, so that the network's memory grows with neither N nor T."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.devices import sized_for
from pyrobcnn.guides.base import Draws, Guide
from pyrobcnn.passes.moments.points import NUM_POINTS
from pyrobcnn.passes.portable import DrawingOnCpu
from pyrobcnn.passes.runner import ENOUGH_ROWS
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import derive, reseed

_CPU_CHUNK = 28_000_000  # bytes in the widest tensor: just under the largest block that the allocator reuses


@dataclass(frozen=True)
class Request:
    """How to predict."""

    num_samples: int | None = None
    joint_seed: int | None = None  # if given, every row meets the same functions
    return_samples: bool = False
    adaptive: bool = False
    at_mean: bool = False
    by_moments: bool = False
    checks_values: bool = True  # which an exported graph cannot
    advance: Callable[[float], object] = float  # told how many more rows are done
    watch: Callable[[int], AbstractContextManager[object]] = nullcontext  # the first pass on that many rows


def chunks(
    guide: Guide, x: Inputs, request: Request, wanted: range | None = None
) -> Iterator[tuple[slice, Iterator[Tensor]]]:
    """Each chunk of rows, with its chunks of draws: all that were requested, or those `wanted`."""
    carries = request.by_moments and not guide.draws_are_fixed
    single = guide.at_mean if request.at_mean else guide.by_moments if carries else None
    total = 1 if single else guide.num_draws(request.num_samples)
    wanted = range(total) if wanted is None else wanted
    most_rows, at_once = chunk_shape(guide, x, len(wanted), joint=request.joint_seed is not None)
    if carries:
        most_rows = _rows_by_moments(guide, x)

    randomness = (
        DrawingOnCpu if request.joint_seed is not None and not guide.model.anchor.is_cpu else nullcontext
    )

    def draws_of(chunk: Inputs) -> Iterator[Tensor]:
        for first in wanted[::at_once]:
            if request.joint_seed is not None:
                reseed(derive(request.joint_seed, first), rows.device(x))
            draws = Draws(
                range(first, min(first + at_once, wanted.stop)), total, request.joint_seed is not None
            )
            with nullcontext() if first else request.watch(rows.count(chunk)), randomness():
                f = single(chunk) if single else guide.draw(chunk, draws)
            yield f
        request.advance(0 if wanted.start else rows.count(chunk))

    return ((some, draws_of(rows.take(x, some))) for some in rows.slices(rows.count(x), most_rows))


def chunk_shape(guide: Guide, x: Inputs, num_draws: int, *, joint: bool = False) -> tuple[int, int]:
    """The rows and the draws to run at a time."""
    size = guide.footprint(x, joint=joint)
    budget = _budget(guide)
    # Many draws at once share the work before the first random layer. But if a draw samples
    # weights, it takes many rows to pay for them.
    least_rows = ENOUGH_ROWS if size.per_draw else 1
    # The grouping of the draws decides their random numbers, and joint ones are the same on every device.
    for_draws = _CPU_CHUNK // guide.model.anchor.element_size() if joint else budget
    most_draws = max(1, for_draws // max(least_rows * size.per_row_and_draw, size.per_draw))
    rounds = -(-num_draws // most_draws)
    draws = -(-num_draws // rounds)
    widest = max(size.per_row, size.per_row_and_draw * (1 if size.in_turns else draws))
    return max(1, budget // widest), draws


def _rows_by_moments(guide: Guide, x: Inputs) -> int:
    """A rule holds about ten tensors at once. The last layer's covariance is a row's too."""
    width, outputs = guide.footprint(x, joint=False).per_row, guide.model.output_shape(x)
    covariance = outputs[0] * max(outputs[0], min(width, 4096)) if len(outputs) == 1 else 0
    return max(1, _budget(guide) // max(10 * width, NUM_POINTS * outputs.numel(), covariance))


def _budget(guide: Guide) -> int:
    """In values."""
    anchor = guide.model.anchor
    return sized_for(anchor.device, _CPU_CHUNK) // anchor.element_size()
