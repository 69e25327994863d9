"""`Noise` under its released name. It lives in `pyrobcnn.passes.noise`."""

from pyrobcnn.passes.noise import Noise

__all__ = ["Noise"]
