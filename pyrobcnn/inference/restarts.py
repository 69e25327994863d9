"""Choosing a guide's start: train each candidate briefly, and keep the one with the best bound."""

import math

import torch

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.batches import Batch, Batches
from pyrobcnn.inference.optimisers import make_optimizer, make_schedule
from pyrobcnn.inference.ranks import Ranks
from pyrobcnn.inference.step import Stepper
from pyrobcnn.progress import progress_bar
from pyrobcnn.storage.state import restore, state

_TRIAL_ROWS = 1000
_TRIAL_SHARE = 0.15  # of the guide's usual number of steps
_MOST_TRIAL_STEPS = 100


def choose_start(guide: Guide, batches: Batches, progress: bool) -> None:
    """A guide that has started is a candidate too, as it stands."""
    data = batches.sample(guide.start_rows)
    some = torch.randperm(rows.count(data))[:_TRIAL_ROWS]
    few = Batch(tuple(rows.take(part, some) for part in data), 1.0)
    best_loss, best = math.inf, None
    if guide.started and (loss := _trial(guide, few)) < best_loss:
        best_loss, best = loss, state(guide)
    with progress_bar("restarts", shown=progress, unit="start", brief=True) as bar:
        for bar.total in guide.starts(*data):  # type: ignore[arg-type]
            if bar.total == 1 and best is None:
                return
            if (loss := _trial(guide, few)) < best_loss:
                best_loss, best = loss, state(guide)
            bar.update()
    if best is None:
        raise FloatingPointError(
            "The loss was non-finite from every start. Check x and y for extreme values."
        )
    restore(guide, best)


def _trial(guide: Guide, batch: Batch) -> float:
    """The loss after a short run on these rows alone."""
    steps = min(math.ceil(_TRIAL_SHARE * guide.recipe().steps), _MOST_TRIAL_STEPS)
    stepper = Stepper(guide, make_optimizer(None, None, guide), Ranks())
    schedule, num_data = make_schedule(None, stepper.optimizer, steps), guide.model.num_data
    guide.model.count_rows(rows.count(batch.data))
    try:
        for _ in range(steps):
            stepper(batch)
            schedule.step()
        return float(stepper.evaluate(batch).sum())
    finally:
        guide.model.count_rows(num_data)
        stepper.optimizer.zero_grad()
