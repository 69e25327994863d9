"""What the guides of GPs share: a start from the data."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.guides.base import Guide
from pyrobcnn.models.gp import GaussianProcess


class GPGuide(Guide):
    def __init__(self, model: GaussianProcess, restarts: int | None) -> None:
        super().__init__(model)
        checks.optional_counts(restarts=restarts)
        self.restarts, self.started = restarts, False

    def start(self, x: Tensor, y: Tensor) -> None:
        """Set the units and the first guess of everything from the data.

        `fit` does this itself, and also tries restarts. Call it before a training loop of your own.
        """
        next(self.starts(x, y))

    def starts(self, x: Tensor, y: Tensor) -> Iterator[int]:
        """Put the model and guide at each candidate start in turn. Yields the number of candidates."""
        candidates = self.model.starts(x, y, self.restarts)
        for start in candidates:
            with torch.no_grad():
                self.model.apply_start(start)
                self.reset(x, y)
            self.started = True
            yield len(candidates)

    def reset(self, x: Tensor, y: Tensor) -> None:
        """Start the variational parameters, once the model's hyperparameters are set."""
        raise NotImplementedError

    def get_extra_state(self) -> bool:
        return self.started

    def set_extra_state(self, state: bool) -> None:
        self.started = state

    def settings(self) -> dict[str, Any]:
        return {"restarts": self.restarts}
