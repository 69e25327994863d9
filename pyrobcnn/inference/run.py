"""The loop over steps and epochs."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from tqdm.auto import tqdm

from pyrobcnn.inference.batches import Batch, Batches
from pyrobcnn.inference.checkpoints import Checkpoints
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.inference.step import Stepper
from pyrobcnn.inference.validation import Validation
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import TURN
from pyrobcnn.storage.state import restore

_GLANCE = 50  # steps between two reads of the loss, each of which makes a GPU wait


@dataclass
class Run:
    posterior: Posterior
    batches: Batches
    stepper: Stepper
    schedule: LRScheduler
    epochs: int
    validation: Validation | None
    checkpoints: Checkpoints
    callback: Callable[[Posterior], object] | None
    step: int = field(init=False, default=0)  # within the epoch
    seconds: float = field(init=False, default=0.0)

    def __post_init__(self) -> None:
        self.sums = self.posterior.model.anchor.new_zeros(2)  # of the epoch's two loss terms
        self.checkpoints.identify(self)

    @property
    def epoch(self) -> int:
        return len(self.posterior.history.nll)

    def train(self, progress: bool) -> None:
        model, steps = self.posterior.model, self.batches.num_steps
        done, was_training = self.epoch * steps + self.step, model.training
        try:
            if not was_training:
                model.train()
            shown = progress and self.epochs > 0
            with progress_bar("fit", self.epochs * steps, initial=done, shown=shown) as bar:
                while not self._is_over():
                    self._train_epoch(bar)
                    self._end_epoch(bar)
        finally:
            if not was_training:
                model.eval()
        self._finish(progress)

    def _is_over(self) -> bool:
        stops_early = self.validation is not None and self.validation.is_exhausted(self.posterior.history)
        return stops_early or self.epoch >= self.epochs

    def _train_epoch(self, bar: tqdm) -> None:
        self.clock = time.perf_counter()
        batches = self.batches.epoch(self.epoch, self.step)
        while self._take_step(batches):
            bar.update()
            if self.checkpoints.is_due():
                self._mean_terms()
                self.checkpoints.write(self)
            elif self.step % _GLANCE == 0:
                bar.set_postfix(epoch=self.epoch + 1, loss=sum(self._mean_terms()), refresh=False)

    def _take_step(self, batches: Iterator[Batch]) -> bool:
        """False at the end of the epoch. Other threads may predict between two steps."""
        with TURN:
            if (batch := next(batches, None)) is None:
                return False
            self.posterior.family.take_model(trains=True)
            self.sums += self.stepper(batch)
        self.step += 1
        if not isinstance(self.schedule, ReduceLROnPlateau):
            self.schedule.step()
        return True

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
            shown["validation"] = self.validation.record(self.posterior, ranks, self.batches.seed)
        if isinstance(self.schedule, ReduceLROnPlateau):
            self.schedule.step(shown.get("validation", nll + kl))
        bar.set_postfix(shown, refresh=False)
        self.checkpoints.write(self)
        if self.callback is not None:
            self.callback(self.posterior)

    def _finish(self, progress: bool) -> None:
        guide = self.posterior.family
        with TURN:
            guide.take_model(trains=True)
            if self.validation is not None and self.validation.best is not None:
                restore(guide, self.validation.best)
            guide.finish(self._last_pass(progress))
            guide.model.ledger.close(guide.model)

    def _last_pass(self, progress: bool) -> Iterator[tuple[Inputs, ...]]:
        with progress_bar("finish", self.batches.num_steps, shown=progress, brief=True) as bar:
            for batch in self.batches.epoch(self.epoch):
                if batch.share:
                    yield batch.data
                bar.update()

    def _mean_terms(self) -> list[float]:
        """The epoch's mean NLL and KL so far. Stops the run if they or the weights are not finite."""
        largest = torch.stack([p.detach().abs().max() for p in self.stepper.parameters if p.numel()]).max()
        *terms, largest_value = torch.cat([self.sums / max(self.step, 1), largest[None]]).tolist()
        self.seconds, self.clock = self.seconds + time.perf_counter() - self.clock, time.perf_counter()
        if not all(map(math.isfinite, [*terms, largest_value])):
            path = self.checkpoints.path
            raise FloatingPointError(
                f"The loss became non-finite (NaN or infinite) in epoch {self.epoch + 1}. Lower the learning "
                "rate, standardise x and y, or set max_grad_norm."
                + (f" The last good checkpoint is {path}." if path is not None and path.exists() else "")
            )
        return terms
