"""The loop over epochs: progress, validation, early stopping and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from tqdm.auto import tqdm

from pyrobcnn.inference.batches import Batches
from pyrobcnn.inference.history import History
from pyrobcnn.inference.inputs import labelled_blocks
from pyrobcnn.inference.posterior import Posterior, contents
from pyrobcnn.inference.step import Stepper
from pyrobcnn.storage import container
from pyrobcnn.storage import state as storage

_GLANCE = 50  # steps between two reads of the loss, each of which makes a GPU wait
_VALIDATION_DRAWS = 10


@dataclass
class Run:
    posterior: Posterior
    batches: Batches
    stepper: Stepper
    schedule: LRScheduler
    epochs: int
    validation: Any = None
    patience: int | None = None
    checkpoint: Path | None = None
    checkpoint_seconds: float = 60.0
    callback: Callable[[Posterior], object] | None = None
    # What a checkpoint holds beyond the posterior, the optimiser and the schedule:
    step: int = field(init=False, default=0)  # within the epoch
    seconds: float = field(init=False, default=0.0)
    best: dict[str, Any] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.sums = self.posterior.model.anchor.new_zeros(2)  # of the epoch's two loss terms
        self.identity = {
            "model or guide": [
                storage.describe(self.posterior.model),
                storage.describe(self.posterior.guide),
            ],
            "optimiser": type(self.stepper.optimizer).__name__,
            "learning rate": [
                float(g.get("initial_lr", g["lr"])) for g in self.stepper.optimizer.param_groups
            ],
            "schedule": type(self.schedule).__name__,
            "number of rows": self.batches.num_rows,
            "batch size": self.batches.num_steps,
            "seed": self.batches.seed,
        }
        self.fingerprint = self.batches.fingerprint()

    @property
    def epoch(self) -> int:
        return len(self.posterior.history.nll)

    def train(self, progress: bool) -> None:
        steps = self.batches.num_steps
        shown = progress and self.batches.ranks.leads
        done = self.epoch * steps + self.step
        self.saved_at = time.monotonic()
        with tqdm(desc="fit", total=self.epochs * steps, initial=done, unit="step", disable=not shown) as bar:
            while self.epoch < self.epochs and not self._out_of_patience():
                self._train_epoch(bar)
                self._end_epoch(bar)
        if self.best is not None:
            storage.restore(self.posterior.guide, self.best)

    def resume(self, saved: dict[str, Any]) -> None:
        training = saved["training"]
        changed = [name for name, value in self.identity.items() if training["identity"][name] != value]
        pairs = zip(training["fingerprint"], self.fingerprint, strict=True)
        if not changed and not all(math.isclose(a, b, rel_tol=1e-7) for a, b in pairs):
            changed = ["data set"]
        if len(saved["history"]["nll"]) > self.epochs:
            changed.append("and greater number of epochs")
        try:
            if changed:
                raise ValueError(f"it had a different {', '.join(changed)}")
            storage.restore(self.posterior.guide, saved)
        except (ValueError, RuntimeError) as error:
            raise ValueError(
                f"The checkpoint {self.checkpoint} is from another run: {error}. "
                "Repeat that run's settings, or choose another path."
            ) from error
        self.posterior.history = History(**saved["history"])
        self.stepper.optimizer.load_state_dict(training["optimizer"])
        self.schedule.load_state_dict(training["schedule"])
        if isinstance(self.schedule, LambdaLR):  # more epochs stretch the schedule
            for group, shape in zip(
                self.stepper.optimizer.param_groups, self.schedule.lr_lambdas, strict=True
            ):
                group["lr"] = group["initial_lr"] * shape(self.schedule.last_epoch)
        self.sums.copy_(training["sums"])
        self.step, self.seconds, self.best = training["step"], training["seconds"], training["best"]

    def _train_epoch(self, bar: tqdm) -> None:
        self.clock = time.perf_counter()
        for batch in self.batches.epoch(self.epoch, self.step):
            self.sums += self.stepper(batch)
            self.step += 1
            if not isinstance(self.schedule, ReduceLROnPlateau):
                self.schedule.step()
            bar.update()
            if time.monotonic() - self.saved_at > self.checkpoint_seconds and self.checkpoint:
                self._save()
            elif self.step % _GLANCE == 0:
                bar.set_postfix(epoch=self.epoch + 1, loss=sum(self._mean_terms()), refresh=False)

    def _end_epoch(self, bar: tqdm) -> None:
        history, ranks = self.posterior.history, self.batches.ranks
        nll, kl = self._mean_terms()
        ranks.follow(self.posterior.model.buffers())
        history.nll.append(nll)
        history.kl.append(kl)
        history.seconds.append(self.seconds)
        self.step = 0
        self.sums.zero_()
        shown = {"epoch": self.epoch, "loss": nll + kl}
        if self.validation is not None:
            history.validation_nll.append(ranks.agree(self._validation_nll() if ranks.leads else 0.0))
            shown["validation"] = history.validation_nll[-1]
            if self.patience is not None and history.best_epoch == len(history.validation_nll) - 1:
                self.best = storage.state(self.posterior.guide)
        if isinstance(self.schedule, ReduceLROnPlateau):
            self.schedule.step(shown.get("validation", nll + kl))
        bar.set_postfix(shown, refresh=False)
        self._save()
        if self.callback is not None:
            self.callback(self.posterior)

    def _mean_terms(self) -> list[float]:
        """The epoch's mean NLL and KL so far. Stops the run if they or the weights are not finite."""
        largest = torch.stack([p.detach().abs().max() for p in self.stepper.parameters if p.numel()]).max()
        *terms, largest_value = torch.cat([self.sums / max(self.step, 1), largest[None]]).tolist()
        self.seconds, self.clock = self.seconds + time.perf_counter() - self.clock, time.perf_counter()
        if not all(map(math.isfinite, [*terms, largest_value])):
            kept = self.checkpoint is not None and self.checkpoint.exists()
            raise FloatingPointError(
                f"The loss became non-finite (NaN or infinite) in epoch {self.epoch + 1}. Lower the learning "
                "rate, standardise x and y, or set max_grad_norm."
                + (f" The last good checkpoint is {self.checkpoint}." if kept else "")
            )
        return terms

    def _validation_nll(self) -> float:
        scores = [
            self.posterior.predict(x, _VALIDATION_DRAWS, seed=self.batches.seed, progress=False).log_prob(y)
            for x, y in labelled_blocks(self.validation)
        ]
        return -torch.cat(scores).double().mean().item()

    def _out_of_patience(self) -> bool:
        history = self.posterior.history
        if self.patience is None or history.best_epoch is None:
            return False
        return len(history.validation_nll) - 1 - history.best_epoch >= self.patience

    def _save(self) -> None:
        if self.checkpoint is not None and self.batches.ranks.leads:
            if self.step:
                self._mean_terms()
            training = {
                "identity": self.identity,
                "fingerprint": self.fingerprint,
                "optimizer": self.stepper.optimizer.state_dict(),
                "schedule": self.schedule.state_dict(),
                **{name: getattr(self, name) for name in ("sums", "step", "seconds", "best")},
            }
            container.write(self.checkpoint, contents(self.posterior) | {"training": training})
        self.saved_at = time.monotonic()
