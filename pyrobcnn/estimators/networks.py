"""Training a network by the name of its guide, with early stopping and calibration."""

from typing import Any

from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, MeanFieldGuide, PointGuide
from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.fit import fit
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.models import BayesianNetwork


def network_guide(method: str, model: BayesianNetwork, drop_prob: float, **masks: Any) -> Guide:
    if method == "bernoulli":
        return BernoulliGuide(model, drop_prob, **masks)
    if method == "concrete":
        return ConcreteGuide(model, drop_prob, **masks)
    return MeanFieldGuide(model) if method == "meanfield" else PointGuide(model)


def fit_calibrated(guide: Guide, train: Any, held: Any, *, epochs: int, **options: Any) -> Posterior:
    """Keep the epoch that does best on `held`, and calibrate on it. `held` may be None."""
    if held is None:
        return fit(guide.model, guide, train, epochs=epochs, **options)
    posterior = fit(guide.model, guide, train, epochs=epochs, validation=held, patience=epochs, **options)
    return posterior.calibrate(held, seed=options["seed"])
