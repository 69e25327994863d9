"""Each method's model and defaults for a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobcnn.estimators.holdout import hold_out
from pyrobcnn.estimators.methods import GP_METHODS
from pyrobcnn.estimators.networks import FitOptions, fit_calibrated, network_guide
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, VSSGPGuide
from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.fit import fit
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.inference.units import Units
from pyrobcnn.models import MLP, SGPR, SVGP, BayesianNetwork, ExactGP, SpectralGP
from pyrobcnn.models.baseline import Options
from pyrobcnn.seeding import seeded

_EXACT_FIT_ROWS = 1000  # enough to learn hyperparameters, in seconds


@dataclass(frozen=True)
class TableTask:
    """A table, and the estimator's settings."""

    x: Tensor
    y: Tensor
    num_classes: int | None  # None for regression
    seed: int
    device: str
    progress: bool
    epochs: int | None
    widths: Sequence[int]
    drop_prob: float | None
    noise: str = "constant"
    num_features: int | None = None
    kernel: str | None = None

    def split(self) -> tuple[Tensor, Tensor]:
        return hold_out(self.y, self.seed, stratify=self.num_classes is not None)

    def fit_options(self) -> FitOptions:
        return {"seed": self.seed, "device": self.device, "progress": self.progress}

    def num_epochs(self, steps: float, batch_size: int) -> int:
        return self.epochs or max(2, round(steps / math.ceil(len(self.x) / batch_size)))


def train(method: str, task: TableTask) -> Posterior:
    """A posterior that takes and returns the user's units."""
    return _train_gp(method, task) if method in GP_METHODS else _train_network(method, task)


def _train_network(method: str, task: TableTask) -> Posterior:
    regresses = task.num_classes is None
    units = Units.of(task.x, task.y if regresses else None)
    x, y = units.inputs(task.x), units.targets(task.y)
    outputs, likelihood = task.num_classes or y.shape[1], "gaussian" if regresses else "categorical"
    if regresses and task.noise == "input":
        outputs, likelihood = 2 * outputs, "heteroscedastic"
    with seeded(task.seed, torch.device("cpu")):
        model = BayesianNetwork(MLP(x.shape[1], outputs, widths=task.widths), likelihood)
    default_rate = 0.02 if regresses else 0.2
    guide = network_guide(method, model, default_rate if task.drop_prob is None else task.drop_prob)

    steps = min(max((25 if regresses else 12) * math.sqrt(len(x)), 150), 4000)
    batch_size = 128 if len(x) < 5000 else 256
    kept, held = task.split()
    posterior = fit_calibrated(
        guide,
        (x[kept], y[kept]),
        (x[held], y[held]) if len(held) else None,
        epochs=task.num_epochs(steps, batch_size),
        lr=0.01,
        **task.fit_options() | {"batch_size": batch_size},
    )
    posterior.units = units
    # In float64, a row's prediction does not depend on which rows it is batched with.
    posterior.model.double(), posterior.guide.double()
    return posterior


def _train_gp(method: str, task: TableTask) -> Posterior:
    with seeded(task.seed, torch.device("cpu")):
        guide, epochs = _gp_guide(method, task), task.epochs
    if method == "fvssgp":
        epochs = task.num_epochs(min(max(20 * math.sqrt(len(task.x)), 400), 2500), 512)
    return fit(guide.model, guide, (task.x, task.y), epochs=epochs, **task.fit_options())


def _gp_guide(method: str, task: TableTask) -> Guide:
    rows, sizes = len(task.x), (task.x.shape[1], task.y[0].numel())
    if method in ("exact", "sgpr", "svgp"):
        options: Options = {"kernel": task.kernel or "matern52"}
        if method == "exact":
            return BaselineGuide(ExactGP(*sizes, max_fit_rows=_EXACT_FIT_ROWS, **options))
        points = (
            min(rows, 100 if method == "sgpr" else 256) if task.num_features is None else task.num_features
        )
        return BaselineGuide((SGPR if method == "sgpr" else SVGP)(*sizes, num_inducing=points, **options))
    features = task.num_features
    if features is None and method != "fvssgp":  # a step of these costs K² a row
        features = 300 if method == "rff" else 50
    model = SpectralGP(
        *sizes, num_features=features, kernel=task.kernel or "squared_exponential", num_data=rows
    )
    model.num_data = None  # it has sized the features, and from here on `fit` counts the rows
    if method == "fvssgp":
        return FactorisedGuide(model)
    return VSSGPGuide(model, frequencies={"vssgp": "gaussian", "ssgp": "point", "rff": "fixed"}[method])
