"""Variational families. Every guide works as `Guide(model)`."""

from pyrobcnn.guides.baseline import BaselineGuide
from pyrobcnn.guides.bernoulli import BernoulliGuide
from pyrobcnn.guides.concrete import ConcreteGuide
from pyrobcnn.guides.factorised import FactorisedGuide
from pyrobcnn.guides.laplace import LaplaceGuide
from pyrobcnn.guides.meanfield import MeanFieldGuide
from pyrobcnn.guides.point import PointGuide
from pyrobcnn.guides.vssgp import VSSGPGuide

__all__ = [
    "BaselineGuide",
    "BernoulliGuide",
    "ConcreteGuide",
    "FactorisedGuide",
    "LaplaceGuide",
    "MeanFieldGuide",
    "PointGuide",
    "VSSGPGuide",
]
