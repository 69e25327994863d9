"""Writing a run's whole state, and resuming from it."""

import math
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from pyrobcnn.prediction.history import History
from pyrobcnn.storage import container
from pyrobcnn.storage.atomic import PathLike
from pyrobcnn.storage.state import describe, restore
from pyrobcnn.storage.tree import Saved, Training
from pyrobcnn.training.ranks import Ranks
from pyrobcnn.training.state import RunState


class Checkpoints:
    """The checkpoint file of one run.

    Args:
        path: The file. With none, this does nothing.
        seconds: How often a checkpoint is due within an epoch.
        ranks: The run's processes. Only the leading one touches the file.

    Attributes:
        saved: What the file held at the start, if it existed.
    """

    def __init__(self, path: PathLike | None, seconds: float, ranks: Ranks) -> None:
        self.path = None if path is None else Path(path)
        self.saved = ranks.agree(self._read() if ranks.leads else None)
        self._seconds = seconds
        self._leads = ranks.leads
        self._written_at = time.monotonic()
        self._identity: dict[str, object] = {}
        self._fingerprint: list[float] = []

    @property
    def seed(self) -> int | None:
        """The saved run's."""
        return None if self.saved is None else self.saved["training"]["seed"]

    def identify(self, run: RunState) -> None:
        """Note what tells this run from any other, before the schedule has moved the rates."""
        if self.path is None:
            return
        optimizer = run.optimizer
        self._identity = {
            "model or guide": [describe(run.posterior.model), describe(run.posterior.family)],
            "optimiser": type(optimizer).__name__,
            "learning rate": [
                float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups
            ],
            "schedule": type(run.schedule).__name__,
            "number of rows": run.batches.num_rows,
            "number of steps in an epoch, from the batch size": run.batches.num_steps,
        }
        self._fingerprint = run.batches.fingerprint()

    def is_due(self) -> bool:
        """Whether the last checkpoint is old enough to be replaced within an epoch."""
        return self.path is not None and time.monotonic() - self._written_at > self._seconds

    def write(self, run: RunState) -> None:
        """Replace the file, atomically."""
        if self.path is not None and self._leads:
            training = Training(
                identity=self._identity,
                seed=run.batches.seed,
                fingerprint=self._fingerprint,
                optimizer=run.optimizer.state_dict(),
                schedule=run.schedule.state_dict(),
                sums=run.sums,
                step=run.step,
                seconds=run.seconds,
                best=None if run.validation is None else run.validation.best,
            )
            container.write(self.path, {**run.posterior.contents(), "training": training})
        self._written_at = time.monotonic()

    def resume(self, run: RunState) -> None:
        """Put `run` where the saved one stood, or raise if that was a different run."""
        assert self.saved is not None
        training = self.saved["training"]
        optimizer = run.optimizer
        try:
            if changed := self._differences(self.saved, run):
                raise ValueError(f"it had a different {'; '.join(changed)}")
            restore(run.posterior.family, self.saved)
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                f"The checkpoint {self.path} is from another run: {error}. "
                "Repeat that run's settings, or choose another path."
            ) from error
        run.posterior.history = History(**self.saved["history"])
        optimizer.load_state_dict(training["optimizer"])
        _lay_out_as_parameters(optimizer)
        run.schedule.load_state_dict(training["schedule"])
        if isinstance(run.schedule, LambdaLR):  # more epochs stretch the schedule
            for group, shape in zip(optimizer.param_groups, run.schedule.lr_lambdas, strict=True):
                group["lr"] = group["initial_lr"] * shape(run.schedule.last_epoch)
        run.sums.copy_(training["sums"])
        run.step = training["step"]
        run.seconds = training["seconds"]
        if run.validation is not None:
            run.validation.best = training["best"]

    def _read(self) -> Saved | None:
        if self.path is None or not self.path.exists():
            return None
        saved = container.read(self.path)
        if "training" not in saved:
            raise ValueError(f"{self.path} is a finished model and not a checkpoint. Choose another path.")
        return saved

    def _differences(self, saved: Saved, run: RunState) -> list[str]:
        training = saved["training"]
        changed = [
            name for name, value in self._identity.items() if not _agrees(training["identity"][name], value)
        ]
        if training["seed"] != run.batches.seed:
            changed.append("seed")
        sums = training["fingerprint"]
        same_data = len(sums) == len(self._fingerprint) and all(
            math.isclose(a, b, rel_tol=1e-7) for a, b in zip(sums, self._fingerprint, strict=True)
        )
        if not changed and not same_data:
            changed = ["data set, or other row weights"]
        if len(saved["history"]["nll"]) > run.epochs:
            changed.append("and greater number of epochs")
        return changed


def _agrees(saved: object, now: object) -> bool:
    """A setting that the release of the checkpoint did not have counts as unchanged."""
    saved, now = (value.tolist() if hasattr(value, "tolist") else value for value in (saved, now))
    if isinstance(saved, dict) and isinstance(now, dict):
        return all(key in now and _agrees(value, now[key]) for key, value in saved.items())
    if isinstance(saved, list | tuple) and isinstance(now, list | tuple):
        return len(saved) == len(now) and all(map(_agrees, saved, now))
    return saved == now


def _lay_out_as_parameters(optimizer: Optimizer) -> None:
    """A file's tensors are contiguous, but a fused optimiser walks its state in its parameter's order."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
