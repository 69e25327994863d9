"""Training on a table by the name of a method, for the estimators and the command line alike."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from pyrobcnn.estimators.methods import CLASSIFIER_METHODS, GP_METHODS
from pyrobcnn.estimators.tables import auto, named, series
from pyrobcnn.estimators.tables.drift import looking_forward
from pyrobcnn.estimators.tables.task import TableTask, Trained
from pyrobcnn.estimators.tables.text import with_text_scored
from pyrobcnn.estimators.tables.wild import wild_rows
from pyrobcnn.messages import option, warn
from pyrobcnn.prediction.imputation import Imputer


def train(method: str, task: TableTask) -> Trained:
    """Train a posterior that reads raw tables, imputes their unknown cells, and scores their novelty.

    Args:
        method: One of `REGRESSOR_METHODS`, or for classes of `CLASSIFIER_METHODS`.
        task: The table and the settings.
    """
    if method in GP_METHODS and task.likelihood not in ("auto", "gaussian"):
        raise ValueError(
            f"A GP's noise is Gaussian and constant. For another likelihood, use one of {CLASSIFIER_METHODS}."
        )
    if task.weights is not None:
        task = task.of_rows(task.weights > 0)
    is_forecast = forecasts(method, task)
    if not is_forecast:
        task = task.as_table()
    task = with_text_scored(task, is_forecast=is_forecast)
    if task.num_classes is None:
        task = _checked(task, leave_out=method == "auto", is_forecast=is_forecast)

    if is_forecast:
        trained, task = series.choose(task, or_table=method == "auto")
    else:
        trained = _train_cases(method, task)

    posterior = trained.posterior.fit_novelty(task.x)
    posterior.encoder = task.encoder
    posterior.imputer = Imputer.of(task.encoder, task.x)
    return trained


def forecasts(method: str, task: TableTask) -> bool:
    """Whether that method takes the table for series. It raises if the method is "series", and cannot."""
    if method == "series" and (lacking := series.obstacle(task)):
        raise ValueError(f"The model of a series needs {lacking}. Leave out " + option("method") + ".")
    return method == "series" or (method == "auto" and series.suits(task))


def _train_cases(method: str, task: TableTask) -> Trained:
    if method == "auto":
        return looking_forward(auto.choose, task)
    weights = None if task.weights is None else task.weights / task.weights.mean()
    task = replace(task, weights=weights)
    if series.suits(task):  # then the time is all that the model should make of its dates
        return named.train(method, task, dates=False).on_encoded_rows()
    return looking_forward(partial(named.train, method, dates=True), task)


def _checked(task: TableTask, *, leave_out: bool, is_forecast: bool) -> TableTask:
    """Point out targets that are constant or wild."""
    if (task.y == task.y[0]).all(0).any():
        warn(
            "The target has one value in every row, so there is nothing to learn. Check that "
            "it is the right one."
        )
    if task.encoder.keys:  # series differ in size, and their model finds the outliers of each
        return task
    wild = wild_rows(task.x, task.y)
    left_out = wild.mistakes & (leave_out and task.likelihood == "auto")
    kept = wild.suspects & ~left_out
    if is_forecast:  # its model finds outliers too, and the latest row may be the start of a new level
        time = task.x[:, series.columns_of(task).time]
        left_out &= time < time.max()
        kept = kept & (task.y == 0).any()  # but not among counts that are often zero
    if kept.any():
        advice = "They are kept. If they are mistakes, correct them, since they can spoil the fit."
        warn(f"{_far_targets(task, kept)} {advice}")
    if not left_out.any():
        return task
    advice = "They are left out of training. To keep them, pass " + option("likelihood", "student_t") + "."
    warn(f"{_far_targets(task, left_out)} {advice}")
    return task.of_rows(~left_out)


def _far_targets(task: TableTask, far: Tensor) -> str:
    """A sentence that names the first few of the rows that `far` marks."""
    rows = far.nonzero()[:, 0].tolist()
    listed = ", ".join(f"{_value(task.y[row])} in {task.place(row)}" for row in rows[:5])
    more = f" and {len(rows) - 5} more" if len(rows) > 5 else ""
    return f"Some targets lie far from all the others, and no input explains it: {listed}{more}."


def _value(targets: Tensor) -> str:
    return "/".join(f"{value:g}" for value in targets.tolist())
