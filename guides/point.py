"""The point estimate."""

from collections.abc import Collection

from pyrobcnn.guides.network import NetworkGuide


class PointGuide(NetworkGuide):
    """Maximum a posteriori: one value for each weight. It is the baseline with no model uncertainty."""

    def noisy_layers(self) -> Collection[str]:
        return ()
