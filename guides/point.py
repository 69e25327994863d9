"""The point estimate."""

from pyrobcnn.guides.network import NetworkGuide


class PointGuide(NetworkGuide):
    """Maximum a posteriori: one value for each weight. It is the baseline with no model uncertainty."""
