"""Bayesian convnets and sparse-spectrum GPs in Pyro, with swappable guides."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyrobcnn import evaluation as evaluation
    from pyrobcnn import guides as guides
    from pyrobcnn import models as models
    from pyrobcnn.estimators.images.classifier import BayesianImageClassifier
    from pyrobcnn.estimators.tables.scikit import BayesianClassifier, BayesianRegressor
    from pyrobcnn.likelihoods.class_prediction import ClassPrediction
    from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
    from pyrobcnn.prediction.acquisition import acquire
    from pyrobcnn.prediction.ensemble import Ensemble
    from pyrobcnn.prediction.loading import load
    from pyrobcnn.prediction.novelty import NoveltyWarning
    from pyrobcnn.prediction.posterior import Posterior
    from pyrobcnn.training.fit import fit
    from pyrobcnn.training.muon import Muon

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
    "BayesianClassifier": "estimators.tables.scikit",
    "BayesianImageClassifier": "estimators.images.classifier",
    "BayesianRegressor": "estimators.tables.scikit",
    "ClassPrediction": "likelihoods.class_prediction",
    "Ensemble": "prediction.ensemble",
    "Muon": "training.muon",
    "NoveltyWarning": "prediction.novelty",
    "Posterior": "prediction.posterior",
    "RegressionPrediction": "likelihoods.regression_prediction",
    "acquire": "prediction.acquisition",
    "fit": "training.fit",
    "load": "prediction.loading",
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
