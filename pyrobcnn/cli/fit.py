"""`pyrobcnn fit`."""

import warnings
from argparse import Namespace

import torch

from pyrobcnn.cli.console import SCORE_NAMES, check_output, class_lines, counted, format_score, say
from pyrobcnn.cli.problems import Problem, open_problem
from pyrobcnn.estimators.summary import HeldOutScores, held_out_scores
from pyrobcnn.estimators.tables.task import Trained, Trial
from pyrobcnn.messages import rows_notice, warn
from pyrobcnn.prediction.novelty import NoveltyWarning

_FEWEST_ROWS = 20  # for a second fit that holds some out
_SHOWN = ("error", "nll", "auc", "average_precision", "rmse", "crps")
_MOST_CLASSES = 12  # that are listed


def run(args: Namespace) -> None:
    """Train a model, save it, and say how it does on held-out rows."""
    check_output(args.out, args.data)
    problem = open_problem(args)
    problem.check_method(args.method)
    trained = problem.train(args.method, torch.arange(len(problem.y)))
    trained.posterior.default_draws = (None, 0)  # those of `pyrobcnn predict`
    trained.posterior.save(args.out)
    say(f"Saved {args.out}")
    if trained.posterior.holds_rows:
        say(rows_notice(args.out))
    say(f"Model: {trained.chosen}")
    held_out = _held_out_scores(problem, trained, args)
    if held_out is None:
        say("There are too few rows to hold some out, so the model is unchecked.")
    else:
        _say_scores(held_out, problem.classes, is_series=problem.is_series or callable(trained.held_out))


def _held_out_scores(problem: Problem, trained: Trained, args: Namespace) -> HeldOutScores | None:
    if callable(trained.held_out):
        return held_out_scores(*trained.held_out())
    trial = trained.held_out and Trial(*trained.held_out)
    if trial is not None and (trial.baseline is not None or not problem.is_series):
        return held_out_scores(*trial)
    if len(problem.y) < _FEWEST_ROWS:
        return None
    say("That model trained on every row. To check it, a second one trains without some of them.")
    ((kept, held),) = problem.splits(1, args.seed)
    if not len(held):
        return None
    posterior = problem.train(args.method, kept).posterior
    with warnings.catch_warnings(action="ignore", category=NoveltyWarning):  # a series' latest rows are novel
        prediction = problem.predict(posterior, held)
    return held_out_scores(prediction, problem.y[held], problem.baseline(kept, held, prediction))


def _listed(scores: dict[str, float]) -> str:
    shown = [name for name in scores if name in _SHOWN]
    return ", ".join(f"{SCORE_NAMES[name]} {format_score(name, scores[name])}" for name in shown)


def _say_scores(held_out: HeldOutScores, classes: list[str] | None, *, is_series: bool) -> None:
    kind = "latest row" if is_series else "held-out row"
    baseline = (
        "The seasonal naive forecast, as a baseline" if is_series else "A baseline that ignores the inputs"
    )
    rows = f"{counted(held_out.rows, kind)} {held_out.kind}".strip()
    say(f"On {rows}: {_listed(held_out.scores)}.")
    say(f"{baseline}: {_listed(held_out.baseline)}.")
    if classes is not None:
        say(class_lines(classes, held_out.classes, _MOST_CLASSES))
    if "coverage" in held_out.scores:
        say(f"The 95% intervals hold {held_out.scores['coverage']:.1%} of those rows.")
    for part in held_out.parts.values():
        if part.kind != held_out.kind:
            coverage = f", coverage {part.scores['coverage']:.1%}" if "coverage" in part.scores else ""
            say(f"On {counted(part.rows, 'held-out row')} {part.kind}: {_listed(part.scores)}{coverage}.")
    if not held_out.beats_baseline:
        warn("The model may be no better than that baseline: on these rows, any gain is within chance.")
