"""How a guide perturbs one pass of a network, beyond its choice of weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.survey import Survey


class Noise:
    """A guide's estimator of each row's output. This base class adds nothing to the weights."""

    own_dropout = False  # whether the network's own dropout is part of the family
    shared = False  # whether all rows of a pass share one draw

    @contextmanager
    def applied(self, net: nn.Module, weights: Weights, survey: Survey, num_rows: int) -> Iterator[None]:
        """A context in which `net` runs once, on `weights`."""
        yield
