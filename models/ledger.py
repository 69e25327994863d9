"""Keeping apart what different guides teach one model.

A guide holds the weights that have a prior. But training also changes the model itself: its noise level,
its other point estimates, and BatchNorm's statistics. So the model holds one guide's values at a time,
and a guide that is new to it starts from the values that it had before any training.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

StateDict = dict[str, object]


class Learner(Protocol):
    """What the ledger needs of a model."""

    def learned_state(self) -> StateDict:
        """The values that training changes in the model itself."""

    def load_learned_state(self, state: Mapping[str, object]) -> None:
        """Take some of those values back."""


@dataclass(eq=False)
class Claim:
    """One guide's values, while the model holds another's."""

    state: StateDict | None = None


@dataclass(eq=False)
class Ledger:
    """Records which guide's values a model holds, and what they were before any training."""

    untrained: StateDict | None = None
    holder: Claim | None = None
    sums: dict[str, float] | None = None  # of the values as `fit` left them, which shows later edits

    def serve(self, model: Learner, claim: Claim, *, trains: bool) -> None:
        """Give the model the claim's values. A guide that has never trained takes it as it is to predict."""
        if trains and self.untrained is None:
            self.untrained = _snapshot(model)
        if claim is not self.holder and (trains or claim.state is not None):
            self._hand_over(model, claim)
        if trains:
            self.sums = None

    def close(self, model: Learner) -> None:
        """Training is over, so whatever changes from now on is the user's own choice, and is kept."""
        self.sums = _sums(model.learned_state())

    def _hand_over(self, model: Learner, claim: Claim) -> None:
        if self.holder is not None and self.untrained is not None:
            current = _snapshot(model)
            self.holder.state = current
            if self.sums is not None:
                edited = [key for key, total in _sums(current).items() if total != self.sums.get(key)]
                self.untrained |= {key: current[key] for key in edited}
            wanted = self.untrained if claim.state is None else claim.state
            model.load_learned_state({key: value for key, value in wanted.items() if key in current})
        self.holder = claim
        claim.state = None
        self.sums = None


def copied(value: object) -> object:
    """A detached copy of a tensor, or any other value as it is."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def _snapshot(model: Learner) -> StateDict:
    return {key: copied(value) for key, value in model.learned_state().items()}


def _sums(state: StateDict) -> dict[str, float]:
    """On the CPU, since another device's rounding would look like an edit."""
    return {
        key: float(value.detach().cpu().double().sum())
        for key, value in state.items()
        if isinstance(value, Tensor)
    }
