"""Choosing a guide's start: train each candidate briefly, and keep the one with the best bound."""

import math
from typing import cast

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream
from pyrobcnn.storage.state import restore, state
from pyrobcnn.training.batches import Batch, Batches
from pyrobcnn.training.optimisers import make_optimizer, make_schedule
from pyrobcnn.training.ranks import Ranks
from pyrobcnn.training.step import Stepper

_TRIAL_ROWS = 1000
_TRIAL_SHARE = 0.15  # of the guide's usual number of steps
_MOST_TRIAL_STEPS = 100


def choose_start(guide: Guide, batches: Batches, progress: bool) -> None:
    """Put the guide at its best start. One that has started already is a candidate too, as it stands."""
    stream = batches.stream
    data = batches.sample(guide.start_rows)
    with stream:
        some = torch.randperm(rows.count(data))[:_TRIAL_ROWS]
    few = Batch(tuple(rows.take(part, some) for part in data), 1.0)

    best = None
    lowest = math.inf
    if guide.started and (loss := _trial(guide, few, stream)) < lowest:
        best = state(guide)
        lowest = loss
    x, y, weights = cast(tuple[Inputs, Tensor, Tensor | None], (*data, None)[:3])
    starts = guide.starts(x, y, weights)
    with progress_bar("restarts", shown=progress, unit="start", brief=True) as bar:
        while True:
            with stream:
                num_starts = next(starts, None)
            if num_starts is None:
                break
            if num_starts == 1 and best is None:
                return
            if (loss := _trial(guide, few, stream)) < lowest:
                best = state(guide)
                lowest = loss
            bar.total = num_starts
            bar.update()
    if best is None:
        raise FloatingPointError(
            "The loss was non-finite from every start. Check x and y for extreme values."
        )
    restore(guide, best)


def _trial(guide: Guide, batch: Batch, stream: Stream) -> float:
    """The loss after a short run on these rows alone."""
    steps = min(math.ceil(_TRIAL_SHARE * guide.recipe().steps), _MOST_TRIAL_STEPS)
    optimizer = make_optimizer(None, None, guide)
    schedule = make_schedule(None, optimizer, steps)
    stepper = Stepper(guide, optimizer, stream, Ranks())
    num_data = guide.model.num_data
    guide.model.count_rows(rows.count(batch.data))
    try:
        for _ in range(steps):
            stepper(batch)
            schedule.step()
        return float(stepper.evaluate(batch).sum())
    finally:
        guide.model.count_rows(num_data)
        optimizer.zero_grad()
