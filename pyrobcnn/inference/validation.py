"""Scoring held-out data after each epoch, and stopping early."""

import torch
from torch.utils.data import DistributedSampler

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.history import History
from pyrobcnn.inference.inputs import Labelled, check_pair, labelled_blocks
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.inference.ranks import Ranks
from pyrobcnn.storage.state import state
from pyrobcnn.storage.tree import Learned

_DRAWS = 10


class Validation:
    def __init__(self, data: Labelled, patience: int | None, guide: Guide) -> None:
        for x, y in labelled_blocks(data):
            check_pair(guide, guide.model.inputs(x), y, None)
        self.data, self.patience = data, patience
        self.best: Learned | None = None  # kept only with `patience`

    def record(self, posterior: Posterior, ranks: Ranks, seed: int) -> float:
        """Add this epoch's score to the history."""
        history = posterior.history
        history.validation_nll.append(self._nll(posterior, ranks, seed))
        if self.patience is not None and history.best_epoch == len(history.validation_nll) - 1:
            self.best = state(posterior.family)
        return history.validation_nll[-1]

    def is_exhausted(self, history: History) -> bool:
        if self.patience is None or history.best_epoch is None:
            return False
        return len(history.validation_nll) - 1 - history.best_epoch >= self.patience

    def _nll(self, posterior: Posterior, ranks: Ranks, seed: int) -> float:
        """Each rank scores its share of the rows, so that none waits long enough to time out."""
        is_dealt = isinstance(getattr(self.data, "sampler", None), DistributedSampler)
        sums = torch.zeros(2, dtype=torch.float64, device=posterior.device)
        for index, (x, y) in enumerate(labelled_blocks(self.data)):
            own = slice(None) if is_dealt else slice((ranks.rank + index) % ranks.size, None, ranks.size)
            if len(y[own]):
                scores = posterior.predict(rows.take(x, own), _DRAWS, seed=seed, progress=False).log_prob(
                    y[own]
                )
                sums += sums.new_tensor([scores.double().sum(), len(scores)])
        ranks.add_up([sums])
        return -float(sums[0] / sums[1])
