"""An exact GP for each fold. Their hyperparameters differ, so their mixture carries the doubt about those."""

import copy

from pyrobcnn.estimators.candidate import Candidate
from pyrobcnn.estimators.folds import Folds
from pyrobcnn.estimators.task import TableTask
from pyrobcnn.guides import BaselineGuide
from pyrobcnn.inference.ensemble import Ensemble
from pyrobcnn.inference.fit import fit
from pyrobcnn.inference.units import Units
from pyrobcnn.models import ExactGP

_MOST_ROWS, _FIT_ROWS, _MOST_INPUTS = 500, 250, 30


def suits(folds: Folds) -> bool:
    """A length-scale for each input needs several rows for each."""
    rows, inputs = folds.x.shape
    return 10 <= rows <= _MOST_ROWS and inputs <= min(rows / 5, _MOST_INPUTS) and folds.y.shape[1] <= 3


def train(task: TableTask, folds: Folds, units: Units) -> Candidate:
    x, y, without, wholes = units.inputs(folds.x), units.targets(folds.y), [], []
    for held in folds.held.T:
        model = ExactGP(x.shape[1], y.shape[1], kernel=task.kernel or "matern52", max_fit_rows=_FIT_ROWS)
        guide, kept = BaselineGuide(model, restarts=2 if x.shape[1] <= 2 else 1), held < 1
        weights = (folds.weights * (1 - held))[kept]
        options = task.fit_options() | {"progress": False}
        without.append(fit(model, guide, (x[kept], y[kept]), sample_weight=weights, epochs=1, **options))
        without[-1].units = units
        wholes.append(copy.deepcopy(without[-1]))
        wholes[-1].family.condition(x, y, folds.weights)
    return Candidate(Ensemble(wholes), without)
