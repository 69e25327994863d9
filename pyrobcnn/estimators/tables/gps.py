"""A GP for each fold. Their hyperparameters differ, so their mixture carries the doubt about those."""

from typing import cast

from pyrobcnn.estimators.tables.candidate import Candidate
from pyrobcnn.estimators.tables.task import TableTask
from pyrobcnn.guides import BaselineGuide
from pyrobcnn.models import ExactGP
from pyrobcnn.models.gp.inducing import without_rows
from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.units import Units
from pyrobcnn.seeding import Stream, derive
from pyrobcnn.training.fit import fit
from pyrobcnn.training.folds import Folds

_FEWEST_ROWS = 10
_MOST_ROWS = 500
_FIT_ROWS = 250  # that the hyperparameters are learned from
_MOST_INPUTS = 30
_ROWS_AN_INPUT = 5  # that its length-scale needs
_MOST_TARGETS = 3


def suits(folds: Folds) -> bool:
    """Whether the table is small enough for exact GPs, and has enough rows for each input's length-scale."""
    num_rows, num_inputs = folds.x.shape
    return (
        _FEWEST_ROWS <= num_rows <= _MOST_ROWS
        and num_inputs <= min(num_rows / _ROWS_AN_INPUT, _MOST_INPUTS)
        and folds.y.shape[1] <= _MOST_TARGETS
    )


def train(task: TableTask, folds: Folds, units: Units) -> Candidate:
    """Learn an exact GP without each fold, and keep sparse approximations that hold no training rows.

    Args:
        task: Gives the kernel, the seed and the device.
        folds: The rows, and which fold holds out each.
        units: How the inputs and the targets are standardised.

    Returns:
        The mixture of the GPs, each given all the rows, and each one given only the rows outside its fold.
    """
    # These units warp the targets, alike for every candidate. Each GP then standardises by its own rows.
    x = units.inputs(folds.x)
    y = units.targets(folds.y)
    options = task.fit_options() | {"progress": False}
    wholes = []
    without = []
    for fold, held in enumerate(folds.held.T):
        kept = held < 1
        weights = folds.weights * (1 - held)
        kernel = task.kernel or "matern52"
        model = ExactGP(x.shape[1], y.shape[1], kernel=kernel, max_fit_rows=_FIT_ROWS, average=False)
        guide = BaselineGuide(model, restarts=2 if x.shape[1] <= 2 else 1)
        exact = fit(model, guide, (x[kept], y[kept]), sample_weight=weights[kept], epochs=1, **options)

        with Stream(derive(task.seed, "inducing", fold)):
            without.append(_sparse(exact, units))
            exact.family.condition(x, y, folds.weights)
            wholes.append(_sparse(exact, units))
    return Candidate(Ensemble(wholes), without)


def _sparse(exact: Posterior, units: Units) -> Posterior:
    model = without_rows(cast(ExactGP, exact.model))
    guide = BaselineGuide(model)
    guide.started = True  # so that further training goes on from here
    guide.own_model()
    posterior = Posterior(model, guide)
    posterior.units = units
    posterior.history = exact.history
    return posterior
