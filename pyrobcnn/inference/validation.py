"""Scoring held-out data after each epoch, and stopping early."""

import torch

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
        history.validation_nll.append(ranks.agree(self._nll(posterior, seed) if ranks.leads else 0.0))
        if self.patience is not None and history.best_epoch == len(history.validation_nll) - 1:
            self.best = state(posterior.family)
        return history.validation_nll[-1]

    def is_exhausted(self, history: History) -> bool:
        if self.patience is None or history.best_epoch is None:
            return False
        return len(history.validation_nll) - 1 - history.best_epoch >= self.patience

    def _nll(self, posterior: Posterior, seed: int) -> float:
        blocks = labelled_blocks(self.data)
        scores = [posterior.predict(x, _DRAWS, seed=seed, progress=False).log_prob(y) for x, y in blocks]
        return -torch.cat(scores).double().mean().item()
