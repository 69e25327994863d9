"""Each named method's model and defaults for a table."""

import math

from pyrobcnn.estimators.methods import GP_METHODS
from pyrobcnn.estimators.networks import fit_calibrated, network_guide
from pyrobcnn.estimators.tables.heads import head_of
from pyrobcnn.estimators.tables.task import TableTask, Trained
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, VSSGPGuide
from pyrobcnn.guides.base import Guide
from pyrobcnn.models import MLP, SGPR, SVGP, BayesianNetwork, ExactGP, SpectralGP
from pyrobcnn.models.gp.baseline import Options
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.seeding import Stream
from pyrobcnn.training.fit import fit
from pyrobcnn.training.folds import hold_out

_EXACT_FIT_ROWS = 1000  # enough to learn hyperparameters, in seconds


def train(method: str, task: TableTask) -> Trained:
    """A posterior that takes and returns the user's units."""
    return (
        Trained(_train_gp(method, task), f"{method}.")
        if method in GP_METHODS
        else _train_network(method, task)
    )


def _train_network(method: str, task: TableTask) -> Trained:
    regresses, weights = task.num_classes is None, task.weights
    name = "gaussian" if task.likelihood == "auto" else task.likelihood
    head = head_of(
        name, task.x, task.y, task.x.new_ones(len(task.x)) if weights is None else weights, task.num_classes
    )
    x, y = head.units.inputs(task.x), head.targets(task.y)
    with Stream(task.seed):
        net = MLP(x.shape[1], len(head.start), widths=(100, 100) if task.widths is None else task.widths)
    model, default_rate = BayesianNetwork(net, head.likelihood), 0.02 if regresses else 0.2
    guide = network_guide(method, model, default_rate if task.drop_prob is None else task.drop_prob)

    steps = min(max((25 if regresses else 12) * math.sqrt(len(x)), 150), 4000)
    batch_size = 128 if len(x) < 5000 else 256
    kept, held = hold_out(task.x, task.y, task.seed, stratify=not regresses)
    posterior = fit_calibrated(
        guide,
        (x[kept], y[kept]),
        (x[held], y[held]) if len(held) else None,
        epochs=task.num_epochs(steps, batch_size),
        lr=0.01,
        weights=None if weights is None else weights[kept],
        **task.fit_options() | {"batch_size": batch_size},
    )
    posterior.units = head.units
    # In float64, a row's prediction does not depend on which rows it is batched with.
    posterior.model.double(), posterior.guide.double()
    held_out = (posterior.predict(task.x[held], 10, seed=task.seed), task.y[held]) if len(held) else None
    return Trained(posterior, f"{method}. {head.words}".strip(), held_out)


def _train_gp(method: str, task: TableTask) -> Posterior:
    with Stream(task.seed):
        guide, epochs = _gp_guide(method, task), task.epochs
    if method == "fvssgp":
        epochs = task.num_epochs(min(max(20 * math.sqrt(len(task.x)), 400), 2500), 512)
    return fit(
        guide.model, guide, (task.x, task.y), sample_weight=task.weights, epochs=epochs, **task.fit_options()
    )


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
    if not isinstance(task.kernel, str | None):
        raise ValueError(f"{method} takes a kernel's name. A GPyTorch kernel needs exact, sgpr or svgp.")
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
