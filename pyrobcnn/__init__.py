"""Bayesian convnets and sparse-spectrum GPs in Pyro, with swappable guides."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyrobcnn import evaluation as evaluation
    from pyrobcnn import guides as guides
    from pyrobcnn import models as models
    from pyrobcnn.estimators.image_classifier import BayesianImageClassifier
    from pyrobcnn.estimators.scikit import BayesianClassifier, BayesianRegressor
    from pyrobcnn.inference.acquisition import acquire
    from pyrobcnn.inference.ensemble import Ensemble
    from pyrobcnn.inference.fit import fit
    from pyrobcnn.inference.loading import load
    from pyrobcnn.inference.muon import Muon
    from pyrobcnn.inference.novelty import NoveltyWarning
    from pyrobcnn.inference.posterior import Posterior
    from pyrobcnn.likelihoods.class_prediction import ClassPrediction
    from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction

__all__ = [
    "BayesianClassifier",
    "BayesianImageClassifier",
    "BayesianRegressor",
    "ClassPrediction",
    "Ensemble",
    "Muon",
    "NoveltyWarning",
    "Posterior",
    "RegressionPrediction",
    "acquire",
    "fit",
    "load",
]
__version__ = "0.3.0"

# Imported on first use, so that `pyrobcnn --help` need not wait for torch.
_HOMES = {
    "BayesianClassifier": "estimators.scikit",
    "BayesianImageClassifier": "estimators.image_classifier",
    "BayesianRegressor": "estimators.scikit",
    "ClassPrediction": "likelihoods.class_prediction",
    "Ensemble": "inference.ensemble",
    "Muon": "inference.muon",
    "NoveltyWarning": "inference.novelty",
    "Posterior": "inference.posterior",
    "RegressionPrediction": "likelihoods.regression_prediction",
    "acquire": "inference.acquisition",
    "fit": "inference.fit",
    "load": "inference.loading",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(_imported(_HOMES[name]), name)
    if name in ("evaluation", "guides", "models"):
        return _imported(name)
    raise AttributeError(f"module 'pyrobcnn' has no attribute {name!r}")


def _imported(module: str) -> ModuleType:
    try:
        return import_module(f"pyrobcnn.{module}")
    except AttributeError as error:  # `from pyrobcnn import fit` would report it as a missing name
        raise ImportError(f"A package that pyrobcnn needs failed to import: {error}") from error


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
