"""How a guide perturbs one pass of a network, beyond its choice of weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from torch import nn

from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.survey import Survey


class Noise:
    """A guide's estimator of each row's output. This base class adds nothing to the weights."""

    own_dropout = False  # whether the network's own dropout is part of the family
    inner_dropout = False  # and that inside attention and recurrent layers
    shared = False  # whether all rows of a pass must share one draw
    is_alone = False  # whether they share it by each having a pass of their own, from the same seed

    @property
    def is_joint(self) -> bool:
        """Whether a draw is one function across the rows."""
        return self.shared or self.is_alone

    @contextmanager
    def applied(self, net: nn.Module, weights: Weights, survey: Survey, num_rows: int) -> Iterator[None]:
        """A context in which `net` runs once, on `weights`."""
        yield

    def can_share(self, survey: Survey) -> bool:
        """Whether one pass can give all rows one draw. If not, each row gets a pass from the same seed."""
        return True

    def alone(self) -> Self:
        """The same noise for a row that has a pass to itself, and so nothing to share."""
        twin = copy.copy(self)
        vars(twin).update(shared=False, is_alone=True)
        return twin
