"""Scoring held-out data after each epoch, and stopping early."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.prediction.history import History
from pyrobcnn.prediction.inputs import Labelled, check_pair, labelled_blocks
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream
from pyrobcnn.storage.state import state
from pyrobcnn.storage.tree import Learned
from pyrobcnn.training.ranks import Ranks

_DRAWS = 10


class Validation:
    """Held-out data, which it checks at once.

    Args:
        data: Rows with their targets.
        patience: How many epochs may pass without a better score. With None, training never stops early.
        guide: The guide in training.
        seed: Chooses the draws, which are the same in each epoch.

    Attributes:
        best: With `patience`, what the model and the guide had learned at the best epoch.
    """

    def __init__(self, data: Labelled, patience: int | None, guide: Guide, seed: int) -> None:
        self.best: Learned | None = None
        self._data = data
        self._patience = patience
        self._seed = seed
        for x, y in self._blocks():
            check_pair(guide, guide.model.inputs(x), y, None)

    def record(self, posterior: Posterior, ranks: Ranks) -> float:
        """Add this epoch's score to the history, and return it."""
        history = posterior.history
        history.validation_nll.append(self._nll(posterior, ranks))
        if self._patience is not None and history.best_epoch == len(history.validation_nll) - 1:
            self.best = state(posterior.family)
        return history.validation_nll[-1]

    def is_exhausted(self, history: History) -> bool:
        """Whether patience has run out."""
        if self._patience is None or history.best_epoch is None:
            return False
        return len(history.validation_nll) - 1 - history.best_epoch >= self._patience

    def _nll(self, posterior: Posterior, ranks: Ranks) -> float:
        """Each rank scores its share of the rows, so that none waits long enough to time out."""
        is_dealt = isinstance(getattr(self._data, "sampler", None), DistributedSampler)
        sums = torch.zeros(2, dtype=torch.float64, device=posterior.device)
        for index, (x, y) in enumerate(self._blocks()):
            own = slice(None) if is_dealt else slice((ranks.rank + index) % ranks.size, None, ranks.size)
            if len(y[own]):
                prediction = posterior.predict(rows.take(x, own), _DRAWS, seed=self._seed, progress=False)
                scores = prediction.log_prob(y[own])
                sums += sums.new_tensor([scores.double().sum(), len(scores)])
        ranks.add_up([sums])
        return -float(sums[0] / sums[1])

    def _blocks(self) -> Iterator[tuple[Inputs, Tensor]]:
        return Stream(self._seed).reading(labelled_blocks(self._data))
