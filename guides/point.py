"""The point estimate."""

from collections.abc import Collection

from torch import Tensor

from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.rows import Inputs


class PointGuide(NetworkGuide):
    """Maximum a posteriori: one value for each weight. It is the baseline with no model uncertainty."""

    def noisy_layers(self) -> Collection[str]:
        return ()

    def by_moments(self, x: Inputs) -> Tensor:
        return self.at_mean(x)
