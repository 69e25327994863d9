"""Variational families. Every guide works as `Guide(model)`."""

from pyrobcnn.guides.bernoulli import BernoulliGuide
from pyrobcnn.guides.concrete import ConcreteGuide
from pyrobcnn.guides.meanfield import MeanFieldGuide
from pyrobcnn.guides.point import PointGuide

__all__ = ["BernoulliGuide", "ConcreteGuide", "MeanFieldGuide", "PointGuide"]
