"""Pyro models, which hold a prior and a likelihood, and the plain networks that they can wrap."""

import warnings

from pyrobcnn.models.backbone import Backbone
from pyrobcnn.models.fastnet import FastNet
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
from pyrobcnn.models.spectral import SpectralGP

with warnings.catch_warnings():  # importing GPyTorch warns of a torch feature that only it uses
    warnings.filterwarnings("ignore", ".*torch.jit.script.*")
    from pyrobcnn.models.exact import SGPR, ExactGP
    from pyrobcnn.models.svgp import SVGP

__all__ = [
    "DSN",
    "MLP",
    "NIN",
    "SGPR",
    "SVGP",
    "Backbone",
    "BayesianNetwork",
    "CategoricalLikelihood",
    "ExactGP",
    "FastNet",
    "GaussianLikelihood",
    "HeteroscedasticLikelihood",
    "HingeLikelihood",
    "LeNet",
    "SpectralGP",
]
