"""Each named method's model and defaults for a table."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyrobcnn.estimators.methods import GP_METHODS
from pyrobcnn.estimators.networks import fit_calibrated, network_guide
from pyrobcnn.estimators.tables.design import Design
from pyrobcnn.estimators.tables.entities import entities_of
from pyrobcnn.estimators.tables.heads import head_of
from pyrobcnn.estimators.tables.new_values import Judge, with_new_values
from pyrobcnn.estimators.tables.task import TableTask, Trained, Trial
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, VSSGPGuide
from pyrobcnn.guides.base import Guide
from pyrobcnn.models import MLP, SGPR, SVGP, BayesianNetwork, ExactGP, SpectralGP
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.seeding import Stream
from pyrobcnn.training.fit import fit
from pyrobcnn.training.folds import hold_out

_EXACT_FIT_ROWS = 1000  # enough to learn hyperparameters, in seconds
_FREQUENCIES = {"vssgp": "gaussian", "ssgp": "point", "rff": "fixed"}


def train(method: str, task: TableTask, *, dates: bool) -> Trained:
    """Train the model that `method` names. Its posterior takes and returns the user's units.

    Args:
        method: A network's guide, or a kind of GP.
        task: The table and the settings.
        dates: Whether the model gets the parts of dates, such as the weekday.
    """
    design = Design(task.encoder, task.x, task.y, task.row_weights, embeds=False, dates=dates)
    entities = entities_of(task)
    groups = None if entities is None else entities.groups
    kept, held = hold_out(task.x, task.y, task.seed, stratify=task.num_classes is not None, groups=groups)
    shown = replace(task, x=design.in_order(task.seed))
    if method not in GP_METHODS:
        trained = _train_network(method, shown, kept, held, design.cross_fitted(task.seed)[held])
        judge = Judge(trained.posterior, held if len(held) else kept)
    else:
        trained = Trained(_train_gp(method, shown), f"{method}.")
        judge = Judge(trained.posterior, torch.arange(len(task.x)))
        if entities is not None and len(held):  # only a second GP can meet new entities
            judge = Judge(_train_gp(method, shown.of_rows(kept)), held)
    return with_new_values(trained, task, design, [judge], entities)


def _train_network(method: str, task: TableTask, kept: Tensor, held: Tensor, held_inputs: Tensor) -> Trained:
    regresses = task.num_classes is None
    likelihood = "gaussian" if task.likelihood == "auto" else task.likelihood
    head = head_of(likelihood, task.x, task.y, task.row_weights, task.num_classes)
    x = head.units.inputs(task.x)
    y = head.targets(task.y)

    widths = (100, 100) if task.widths is None else task.widths
    with Stream(task.seed):
        net = MLP(x.shape[1], len(head.start), widths=widths)
    default_rate = 0.02 if regresses else 0.2
    drop_prob = default_rate if task.drop_prob is None else task.drop_prob
    guide = network_guide(method, BayesianNetwork(net, head.likelihood), drop_prob)

    steps = (25 if regresses else 12) * math.sqrt(len(x))
    steps = min(max(steps, 150), 4000)
    batch_size = 128 if len(x) < 5000 else 256
    posterior = fit_calibrated(
        guide,
        (x[kept], y[kept]),
        (head.units.inputs(held_inputs), y[held]) if len(held) else None,
        epochs=task.num_epochs(steps, batch_size),
        lr=0.01,
        weights=None if task.weights is None else task.weights[kept],
        **task.fit_options() | {"batch_size": batch_size},
    )
    posterior.units = head.units
    # In float64, a row's prediction does not depend on which rows it is batched with.
    posterior.model.double()
    posterior.guide.double()
    held_out = None
    if len(held):
        held_out = Trial(posterior.predict(held_inputs, 10, seed=task.seed), task.y[held])
    return Trained(posterior, f"{method}. {head.words}".strip(), held_out)


def _train_gp(method: str, task: TableTask) -> Posterior:
    with Stream(task.seed):
        is_baseline = method in ("exact", "sgpr", "svgp")
        guide = _baseline_guide(method, task) if is_baseline else _spectral_guide(method, task)
    epochs = task.epochs
    if method == "fvssgp":
        steps = min(max(20 * math.sqrt(len(task.x)), 400), 2500)
        epochs = task.num_epochs(steps, 512)
    data = (task.x, task.y)
    return fit(guide.model, guide, data, sample_weight=task.weights, epochs=epochs, **task.fit_options())


def _baseline_guide(method: str, task: TableTask) -> Guide:
    num_rows, num_inputs = task.x.shape
    num_targets = task.y.shape[1]
    kernel = task.kernel or "matern52"
    if method == "exact":
        return BaselineGuide(ExactGP(num_inputs, num_targets, kernel=kernel, max_fit_rows=_EXACT_FIT_ROWS))
    num_inducing = task.num_features
    if num_inducing is None:
        num_inducing = min(num_rows, 100 if method == "sgpr" else 256)
    sparse_gp = SGPR if method == "sgpr" else SVGP
    return BaselineGuide(sparse_gp(num_inputs, num_targets, kernel=kernel, num_inducing=num_inducing))


def _spectral_guide(method: str, task: TableTask) -> Guide:
    if not isinstance(task.kernel, str | None):
        raise ValueError(f"{method} takes a kernel's name. A GPyTorch kernel needs exact, sgpr or svgp.")
    features = task.num_features
    if features is None and method != "fvssgp":  # a step of these costs K² a row
        features = 300 if method == "rff" else 50
    kernel = task.kernel or "squared_exponential"
    model = SpectralGP(task.x.shape[1], task.y.shape[1], num_features=features, kernel=kernel)
    if method == "fvssgp":
        return FactorisedGuide(model)
    return VSSGPGuide(model, frequencies=_FREQUENCIES[method])
