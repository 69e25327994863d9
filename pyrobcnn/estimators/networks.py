"""Training a network by the name of its guide, with early stopping and calibration."""

from typing import TypedDict, Unpack

from torch import Tensor

from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, MeanFieldGuide, PointGuide
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.models import BayesianNetwork
from pyrobcnn.prediction.inputs import Labelled
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.training.fit import fit
from pyrobcnn.training.optimisers import OptimizerLike


class MaskOptions(TypedDict, total=False):
    """Where a dropout guide puts its masks. See `BernoulliGuide`."""

    layers: list[str]
    by: str
    on: str


class FitOptions(TypedDict, total=False):
    """The arguments that are passed on to `fit`."""

    seed: int
    device: str
    progress: bool
    batch_size: int
    micro_batch_size: int
    optimizer: OptimizerLike
    schedule: str


def network_guide(
    method: str, model: BayesianNetwork, drop_prob: float, **masks: Unpack[MaskOptions]
) -> NetworkGuide:
    """The guide that `method` names. Only the dropout guides use `drop_prob` and `masks`."""
    if method == "bernoulli":
        return BernoulliGuide(model, drop_prob, **masks)
    if method == "concrete":
        return ConcreteGuide(model, drop_prob, **masks)
    return MeanFieldGuide(model) if method == "meanfield" else PointGuide(model)


def fit_calibrated(
    guide: Guide,
    train: Labelled,
    held: Labelled | None,
    *,
    epochs: int,
    lr: float | None = None,
    weights: Tensor | None = None,
    **options: Unpack[FitOptions],
) -> Posterior:
    """Train a network. If there are `held` rows, keep the epoch that does best on them, and calibrate."""
    patience = None if held is None else epochs
    posterior = fit(
        guide.model,
        guide,
        train,
        sample_weight=weights,
        epochs=epochs,
        lr=lr,
        validation=held,
        patience=patience,
        **options,
    )
    return posterior if held is None else posterior.calibrate(held, seed=options["seed"])
