"""Pyro models, which hold a prior and a likelihood, and the plain networks that they can wrap."""

import warnings

from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.binary import BinaryLikelihood
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.gaussian import GaussianLikelihood
from pyrobcnn.likelihoods.heteroscedastic import HeteroscedasticLikelihood
from pyrobcnn.likelihoods.hinge import HingeLikelihood
from pyrobcnn.likelihoods.mixture import MixtureLikelihood
from pyrobcnn.likelihoods.negative_binomial import NegativeBinomialLikelihood
from pyrobcnn.likelihoods.poisson import PoissonLikelihood
from pyrobcnn.likelihoods.student_t import StudentTLikelihood
from pyrobcnn.models.gp.spectral import SpectralGP
from pyrobcnn.models.networks.backbone import Backbone, Dinov2
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.models.networks.fastnet import FastNet
from pyrobcnn.models.networks.lenet import LeNet
from pyrobcnn.models.networks.mlp import MLP
from pyrobcnn.models.networks.nin import DSN, NIN
from pyrobcnn.models.networks.unet import UNet

with warnings.catch_warnings():  # importing GPyTorch warns of a torch feature that only it uses
    warnings.filterwarnings("ignore", ".*torch.jit.script.*")
    from pyrobcnn.models.gp.exact import SGPR, ExactGP
    from pyrobcnn.models.gp.svgp import SVGP

__all__ = [
    "DSN",
    "MLP",
    "NIN",
    "SGPR",
    "SVGP",
    "Backbone",
    "BayesianNetwork",
    "BinaryLikelihood",
    "CategoricalLikelihood",
    "Dinov2",
    "ExactGP",
    "FastNet",
    "GaussianLikelihood",
    "HeteroscedasticLikelihood",
    "HingeLikelihood",
    "LeNet",
    "Likelihood",
    "MixtureLikelihood",
    "NegativeBinomialLikelihood",
    "PoissonLikelihood",
    "SpectralGP",
    "StudentTLikelihood",
    "UNet",
]
