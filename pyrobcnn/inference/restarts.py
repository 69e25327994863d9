"""Choosing a GP's start: train each candidate briefly, and keep the one with the best bound."""

import math

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyrobcnn.guides.gp import GPGuide
from pyrobcnn.inference.batches import Batch, Batches
from pyrobcnn.inference.optimisers import make_optimizer, make_schedule
from pyrobcnn.inference.ranks import Ranks
from pyrobcnn.inference.step import Stepper
from pyrobcnn.storage import state as storage

_MEASURED_ROWS = 20_000  # for the units and the centres
_TRIAL_ROWS = 1000
_TRIAL_SHARE = 0.15  # of the guide's usual number of steps
_MOST_TRIAL_STEPS = 100


def choose_start(guide: GPGuide, batches: Batches, progress: bool) -> None:
    x, y = batches.sample(_MEASURED_ROWS)
    rows = torch.randperm(len(x))[:_TRIAL_ROWS]
    best_loss, best = math.inf, None
    with tqdm(desc="restarts", delay=3, leave=False, disable=not progress) as bar:
        for bar.total in guide.starts(x, y):
            if bar.total == 1:
                return
            if (loss := _trial(guide, x[rows], y[rows])) < best_loss:
                best_loss, best = loss, storage.state(guide)
            bar.update()
    if best is None:
        raise FloatingPointError(
            "The loss was non-finite from every start. Check x and y for extreme values."
        )
    storage.restore(guide, best)


def _trial(guide: GPGuide, x: Tensor, y: Tensor) -> float:
    """The loss after a short run on these rows alone."""
    steps = min(math.ceil(_TRIAL_SHARE * guide.recipe().steps), _MOST_TRIAL_STEPS)
    stepper = Stepper(guide, make_optimizer(None, None, guide), Ranks())
    schedule, batch = make_schedule(None, stepper.optimizer, steps), Batch(x, y, 1.0)
    num_data, guide.model.num_data = guide.model.num_data, len(x)
    try:
        for _ in range(steps):
            stepper(batch)
            schedule.step()
        return float(stepper.evaluate(batch).sum())
    finally:
        guide.model.num_data = num_data
        stepper.optimizer.zero_grad()
