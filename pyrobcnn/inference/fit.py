"""`fit`: check the arguments and the data, then run SVI."""

import copy
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from pyrobcnn import checks
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.gp import GPGuide
from pyrobcnn.inference.advice import warn_if_unscaled
from pyrobcnn.inference.batches import Batches
from pyrobcnn.inference.inputs import check_pair, labelled_blocks
from pyrobcnn.inference.optimisers import OptimizerLike, ScheduleLike, make_optimizer, make_schedule
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.inference.ranks import Ranks, resolve_device
from pyrobcnn.inference.restarts import choose_start
from pyrobcnn.inference.run import Run
from pyrobcnn.inference.step import Stepper
from pyrobcnn.models.base import Model
from pyrobcnn.seeding import fresh_seed, seeded
from pyrobcnn.storage import container
from pyrobcnn.storage.atomic import PathLike


def fit(
    model: Model,
    guide: Guide,
    data: Any,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: OptimizerLike = None,
    schedule: ScheduleLike = None,
    max_grad_norm: float | None = None,
    micro_batch_size: int | None = None,
    validation: Any = None,
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    callback: Callable[[Posterior], object] | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    mixed_precision: bool = False,
    progress: bool = True,
) -> Posterior:
    """Train `model` and `guide` in place by SVI. Returns a copy of them, which no later training changes.

    Args:
        model: The Pyro model.
        guide: A guide built on that model. It supplies the defaults of the next four arguments.
        data: A pair of arrays `(x, y)`, or a Dataset or DataLoader of pairs.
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
        device: "auto" takes a GPU if there is one.
        mixed_precision: Run the network in bfloat16.
        progress: Show a bar on standard error.
    """
    posterior = Posterior(model, guide)
    checks.optional_counts(
        epochs=epochs, batch_size=batch_size, micro_batch_size=micro_batch_size, patience=patience
    )
    if max_grad_norm is not None:
        checks.positive("max_grad_norm", max_grad_norm)
    if patience is not None and validation is None:
        raise ValueError("Early stopping needs held-out data. Pass validation=(x, y) with `patience`.")
    if mixed_precision and isinstance(guide, GPGuide):
        raise ValueError("bfloat16 is too coarse for a GP. Leave out `mixed_precision`.")
    if isinstance(data, DataLoader) and batch_size not in (None, data.batch_size):
        raise ValueError("A DataLoader has its own batch size. Leave out `batch_size`.")

    device = resolve_device(device)
    ranks = Ranks.join(device)
    posterior.to(device)
    path = None if checkpoint is None else Path(checkpoint)
    saved = ranks.agree(_read_checkpoint(path) if ranks.leads else None)
    if seed is None:
        seed = saved["training"]["identity"]["seed"] if saved else fresh_seed()
    seed = ranks.agree(checks.count("seed", seed, minimum=0))

    was_training, recipe = model.training, guide.recipe()
    with seeded(seed, device), torch.enable_grad():
        batches = Batches.of(data, batch_size or recipe.batch_size, guide, ranks, seed)
        _count_rows(model, batches.num_rows)
        for x, y in () if validation is None else labelled_blocks(validation):
            check_pair(guide, model.inputs(x), y, None)
        epochs = epochs or max(recipe.min_epochs, -(-recipe.steps // batches.num_steps))
        stepper = Stepper(
            guide,
            make_optimizer(optimizer, lr, guide),
            ranks,
            micro_batch_size=micro_batch_size,
            max_grad_norm=max_grad_norm,
            mixed_precision=mixed_precision,
        )
        rates = make_schedule(schedule, stepper.optimizer, epochs * batches.num_steps)
        run = Run(
            posterior,
            batches,
            stepper,
            rates,
            epochs,
            validation,
            patience,
            path,
            checkpoint_seconds,
            callback,
        )
        if saved:
            run.resume(saved)
        elif isinstance(guide, GPGuide) and not guide.started:
            began = time.perf_counter()
            choose_start(guide, batches, progress and ranks.leads)
            run.seconds += time.perf_counter() - began
        ranks.follow([*model.parameters(), *model.buffers(), *guide.parameters(), *guide.buffers()])
        try:
            if not was_training:
                model.train()
            run.train(progress)
        finally:
            if not was_training:
                model.eval()
    warn_if_unscaled(posterior, *batches.example)
    return copy.deepcopy(posterior)


def _read_checkpoint(path: Path | None) -> dict[str, Any] | None:
    if path is None or not path.exists():
        return None
    saved = container.read(path)
    if "training" not in saved:
        raise ValueError(f"{path} is a finished model and not a checkpoint. Choose another path.")
    return saved


def _count_rows(model: Model, num_rows: int) -> None:
    model.check_size(num_rows)
    if model.num_data is None:
        model.num_data = num_rows
    elif model.num_data != num_rows:
        warnings.warn(
            f"The model has num_data={model.num_data}, but the data has {num_rows} rows, so the likelihood "
            f"gets the weight of {model.num_data}. Unless you mean that, set model.num_data = {num_rows}.",
            stacklevel=3,
        )
