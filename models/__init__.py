"""Pyro models, which hold a prior and a likelihood, and the plain networks that they can wrap."""

from pyrobcnn.models.lenet import LeNet
from pyrobcnn.models.likelihoods import (
    CategoricalLikelihood,
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    HingeLikelihood,
)
from pyrobcnn.models.mlp import MLP
from pyrobcnn.models.network import BayesianNetwork
from pyrobcnn.models.nin import DSN, NIN

__all__ = [
    "DSN",
    "MLP",
    "NIN",
    "BayesianNetwork",
    "CategoricalLikelihood",
    "GaussianLikelihood",
    "HeteroscedasticLikelihood",
    "HingeLikelihood",
    "LeNet",
]
