"""The loop over steps and epochs."""

import math
import time
from collections.abc import Callable, Iterator

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from tqdm.auto import tqdm

from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs
from pyrobcnn.storage.state import restore
from pyrobcnn.training.checkpoints import Checkpoints
from pyrobcnn.training.state import RunState
from pyrobcnn.training.step import Stepper

_GLANCE = 50  # steps between two reads of the loss, each of which makes a GPU wait


class Run:
    """Takes a run from where it stands to its end. Other threads may predict between two of its steps.

    Args:
        state: Where it stands.
        stepper: Takes each step.
        checkpoints: Writes the state.
        callback: Called with the posterior after each epoch.
        progress: Whether to show bars.
    """

    def __init__(
        self,
        state: RunState,
        stepper: Stepper,
        checkpoints: Checkpoints,
        callback: Callable[[Posterior], object] | None,
        progress: bool,
    ) -> None:
        self._state = state
        self._stepper = stepper
        self._checkpoints = checkpoints
        self._callback = callback
        self._progress = progress
        self._guide = state.posterior.family
        self._clock = time.perf_counter()

    def train(self) -> None:
        """Run the remaining epochs, and then let the guide finish."""
        state = self._state
        model = self._guide.model
        total = state.epochs * state.batches.num_steps
        done = state.epoch * state.batches.num_steps + state.step
        was_training = model.training
        try:
            if not was_training:
                model.train()
            with progress_bar("fit", total, initial=done, shown=self._progress and total > 0) as bar:
                while not state.is_over:
                    self._train_epoch(bar)
                    self._end_epoch(bar)
        finally:
            if not was_training:
                model.eval()
        self._finish()

    def _train_epoch(self, bar: tqdm) -> None:
        state = self._state
        self._clock = time.perf_counter()
        for batch in state.batches.epoch(state.epoch, state.step):
            with self._guide.model.lock:
                self._guide.take_model(trains=True)
                state.sums += self._stepper(batch)
            state.step += 1
            if not isinstance(state.schedule, ReduceLROnPlateau):
                state.schedule.step()
            bar.update()
            if self._checkpoints.is_due():
                self._mean_terms()
                self._checkpoints.write(state)
            elif state.step % _GLANCE == 0:
                bar.set_postfix(epoch=state.epoch + 1, loss=sum(self._mean_terms()), refresh=False)

    def _end_epoch(self, bar: tqdm) -> None:
        state = self._state
        ranks = state.batches.ranks
        nll, kl = self._mean_terms()
        ranks.follow(self._guide.model.buffers())

        history = state.posterior.history
        history.nll.append(nll)
        history.kl.append(kl)
        history.seconds.append(state.seconds)
        state.step = 0
        state.sums.zero_()

        shown = {"epoch": state.epoch, "loss": nll + kl}
        if state.validation is not None:
            shown["validation"] = state.validation.record(state.posterior, ranks)
        if isinstance(state.schedule, ReduceLROnPlateau):
            state.schedule.step(shown.get("validation", nll + kl))
        bar.set_postfix(shown, refresh=False)
        self._checkpoints.write(state)
        if self._callback is not None:
            self._callback(state.posterior)

    def _finish(self) -> None:
        guide = self._guide
        validation = self._state.validation
        with guide.model.lock, self._state.batches.stream:
            guide.take_model(trains=True)
            if validation is not None and validation.best is not None:
                restore(guide, validation.best)
            guide.finish(self._last_pass())
            guide.model.ledger.close(guide.model)

    def _last_pass(self) -> Iterator[tuple[Inputs, ...]]:
        batches = self._state.batches
        with progress_bar("finish", batches.num_steps, shown=self._progress, brief=True) as bar:
            for batch in batches.epoch(self._state.epoch):
                if batch.share:
                    yield batch.data
                bar.update()

    def _mean_terms(self) -> list[float]:
        """The epoch's mean NLL and KL so far. Stops the run if they or the weights are not finite."""
        state = self._state
        means = state.sums / max(state.step, 1)
        largest = self._stepper.largest_parameter()
        values = torch.cat([means, largest[None]]).tolist()

        now = time.perf_counter()
        state.seconds += now - self._clock
        self._clock = now
        if not all(map(math.isfinite, values)):
            path = self._checkpoints.path
            raise FloatingPointError(
                f"The loss became non-finite (NaN or infinite) in epoch {state.epoch + 1}. Lower the "
                "learning rate, standardise x and y, or set max_grad_norm."
                + (f" The last good checkpoint is {path}." if path is not None and path.exists() else "")
            )
        return values[:2]
