"""Everything that a run of `fit` has, and so all that a checkpoint needs."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.training.batches import Batches
from pyrobcnn.training.validation import Validation


@dataclass
class RunState:
    """Where a run stands.

    Attributes:
        posterior: The model and the guide in training, and their history.
        batches: The training data.
        optimizer: What takes the steps.
        schedule: What sets its learning rates.
        epochs: How many to run, at most.
        validation: The held-out data, if there is any.
        sums: Of the two terms of the loss, over this epoch's steps so far.
        step: The steps taken in this epoch.
        seconds: The time spent on training.
    """

    posterior: Posterior
    batches: Batches
    optimizer: Optimizer
    schedule: LRScheduler
    epochs: int
    validation: Validation | None
    sums: Tensor
    step: int = 0
    seconds: float = 0.0

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.posterior.history.nll)

    @property
    def is_over(self) -> bool:
        """Whether the last epoch is done, or patience has run out."""
        stops_early = self.validation is not None and self.validation.is_exhausted(self.posterior.history)
        return stops_early or self.epoch >= self.epochs
