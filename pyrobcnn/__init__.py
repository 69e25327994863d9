"""Bayesian convnets and sparse-spectrum GPs in Pyro, with swappable guides."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyrobcnn.estimators.scikit import BayesianClassifier, BayesianRegressor
    from pyrobcnn.inference.fit import fit
    from pyrobcnn.inference.muon import Muon
    from pyrobcnn.inference.posterior import Posterior, load
    from pyrobcnn.inference.prediction import ClassPrediction, RegressionPrediction

__all__ = [
    "BayesianClassifier",
    "BayesianRegressor",
    "ClassPrediction",
    "Muon",
    "Posterior",
    "RegressionPrediction",
    "fit",
    "load",
]
__version__ = "0.1.0"

# Imported on first use, so that `pyrobcnn --help` need not wait for torch.
_HOMES = {
    "BayesianClassifier": "estimators.scikit",
    "BayesianRegressor": "estimators.scikit",
    "ClassPrediction": "inference.prediction",
    "Muon": "inference.muon",
    "Posterior": "inference.posterior",
    "RegressionPrediction": "inference.prediction",
    "fit": "inference.fit",
    "load": "inference.posterior",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"pyrobcnn.{_HOMES[name]}"), name)
    if name in ("evaluation", "guides", "models"):
        return import_module(f"pyrobcnn.{name}")
    raise AttributeError(f"module 'pyrobcnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
