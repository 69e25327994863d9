"""`fit`: check the arguments and the data, then run SVI."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.data import DataLoader

from pyrobcnn import checks
from pyrobcnn.devices import advising_on_memory, resolve_device
from pyrobcnn.messages import warn_caller
from pyrobcnn.models.base import Model
from pyrobcnn.prediction.inputs import Labelled
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.rows import Array
from pyrobcnn.seeding import fresh_seed
from pyrobcnn.storage.atomic import PathLike
from pyrobcnn.training.advice import warn_if_unscaled
from pyrobcnn.training.batches import Batches
from pyrobcnn.training.checkpoints import Checkpoints
from pyrobcnn.training.optimisers import OptimizerLike, ScheduleLike, make_optimizer, make_schedule
from pyrobcnn.training.ranks import Ranks
from pyrobcnn.training.restarts import choose_start
from pyrobcnn.training.run import Run
from pyrobcnn.training.state import RunState
from pyrobcnn.training.step import Stepper
from pyrobcnn.training.validation import Validation


@advising_on_memory("Pass a smaller batch_size or micro_batch_size, or train a smaller model.")
def fit(
    model: Model,
    guide: nn.Module,
    data: Labelled,
    *,
    sample_weight: Array | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: OptimizerLike = None,
    schedule: ScheduleLike = None,
    max_grad_norm: float | None = None,
    micro_batch_size: int | None = None,
    validation: Labelled | None = None,
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    callback: Callable[[Posterior], object] | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    mixed_precision: bool = False,
    progress: bool = True,
) -> Posterior:
    """Train `model` and `guide` in place by SVI.

    Args:
        model: The Pyro model.
        guide: A guide built on that model, ours or Pyro's. It has defaults for `epochs` to `optimizer`.
        data: A pair of arrays `(x, y)`, or a Dataset or DataLoader of pairs. x may be a tuple or dict.
        sample_weight: How many times each row counts in the likelihood.
        epochs: Passes over the data.
        batch_size: Rows in a step, over all processes.
        lr: The peak learning rate.
        optimizer: A torch optimiser, or a class or function that makes one from the parameters.
        schedule: "cosine" (with a warm-up), "linear", "constant", or a function that makes a torch
            scheduler from the optimiser and the number of steps.
        max_grad_norm: Clips the gradient of the loss per row.
        micro_batch_size: Takes a batch through the model in pieces, to save memory.
        validation: Held-out data in any form that `data` takes, scored after each epoch.
        patience: Stop after this many epochs without a better validation score, and keep the best.
        checkpoint: A file to write after each epoch. If it exists, training resumes from it.
        checkpoint_seconds: How often to write it within an epoch.
        callback: Called after each epoch with the posterior so far.
        seed: Repeats the run, and leaves torch's random stream alone.
        device: Where to train, and where the returned posterior stays. "auto" takes a GPU if there is one.
            `model` and `guide` end where they began.
        mixed_precision: Run the network in bfloat16.
        progress: Show a bar on standard error.

    Returns:
        A copy of the trained model and guide, which no later training changes.
    """
    posterior = Posterior(model, guide)
    checks.optional_counts(
        epochs=epochs, batch_size=batch_size, micro_batch_size=micro_batch_size, patience=patience
    )
    if max_grad_norm is not None:
        checks.positive("max_grad_norm", max_grad_norm)
    if patience is not None and validation is None:
        raise ValueError("Early stopping needs held-out data. Pass validation=(x, y) with `patience`.")
    if mixed_precision and not model.takes_bfloat16:
        raise ValueError("bfloat16 is too coarse for a GP. Leave out `mixed_precision`.")
    if isinstance(data, DataLoader) and batch_size not in (None, data.batch_size):
        raise ValueError("A DataLoader has its own batch size. Leave out `batch_size`.")

    family = posterior.family
    recipe = family.recipe()
    device = resolve_device(device)
    ranks = Ranks.join(device)
    progress = progress and ranks.leads
    checkpoints = Checkpoints(checkpoint, checkpoint_seconds, ranks)
    if seed is None:
        seed = fresh_seed() if checkpoints.saved is None else checkpoints.seed
    seed = ranks.agree(checks.count("seed", seed, minimum=0))

    with _visiting(posterior, device), torch.enable_grad():
        with model.lock:
            batches = Batches.of(data, sample_weight, batch_size or recipe.batch_size, family, ranks, seed)
            held_out = None if validation is None else Validation(validation, patience, family, seed)
            needs_start = not family.started or family.doubts_start(batches.num_rows)
            _count_rows(model, batches.num_rows)
            with batches.stream:
                family.build()

            epochs = epochs or max(recipe.min_epochs, math.ceil(recipe.steps / batches.num_steps))
            descent = make_optimizer(optimizer, lr, family)
            rates = make_schedule(schedule, descent, max(1, epochs * batches.num_steps))
            state = RunState(posterior, batches, descent, rates, epochs, held_out, model.anchor.new_zeros(2))
            _begin(state, checkpoints, needs_start, progress)
            stepper = Stepper(
                family,
                descent,
                batches.stream,
                ranks,
                example=batches.example,
                micro_batch_size=micro_batch_size,
                max_grad_norm=max_grad_norm,
                mixed_precision=mixed_precision,
            )
        Run(state, stepper, checkpoints, callback, progress).train()
        warn_if_unscaled(posterior, *batches.example)
        return posterior.detached()


@contextmanager
def _visiting(posterior: Posterior, device: torch.device) -> Iterator[None]:
    """Move the user's model and guide to `device` for a while, and leave them where they were."""
    home = posterior.device
    try:
        posterior.to(device)
        yield
    finally:
        posterior.to(home)


def _begin(state: RunState, checkpoints: Checkpoints, needs_start: bool, progress: bool) -> None:
    """Resume from the checkpoint, carry on from where the guide stands, or start it."""
    guide = state.posterior.family
    checkpoints.identify(state)
    guide.take_model(trains=True)
    if checkpoints.saved is not None:
        checkpoints.resume(state)
    elif needs_start:
        began = time.perf_counter()
        choose_start(guide, state.batches, progress)
        state.seconds += time.perf_counter() - began
    for module in (guide.model, guide):
        state.batches.ranks.follow([*module.parameters(), *module.buffers()])


def _count_rows(model: Model, num_rows: int) -> None:
    model.check_size(num_rows)
    if model.counts_rows:
        model.count_rows(num_rows)
    elif model.num_data != num_rows:
        warn_caller(
            f"The model has num_data={model.num_data}, but the data has {num_rows} rows, so the likelihood "
            f"gets the weight of {model.num_data}. Unless you mean that, set model.num_data = None."
        )
