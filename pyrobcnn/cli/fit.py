"""`pyrobcnn fit`."""

from argparse import Namespace

import torch

from pyrobcnn.cli.console import SCORE_NAMES, check_output, counted, format_score, say
from pyrobcnn.cli.problems import Problem, open_problem
from pyrobcnn.estimators.folds import fold_of_each_row
from pyrobcnn.estimators.summary import HeldOutScores, held_out_scores
from pyrobcnn.estimators.task import Trained
from pyrobcnn.messages import warn

_FEWEST_ROWS = 20  # for a second fit that holds some out
_SHOWN = ("error", "nll", "rmse", "crps")


def run(args: Namespace) -> None:
    check_output(args.out, args.data)
    problem = open_problem(args)
    problem.check_method(args.method)
    trained = problem.train(args.method, torch.arange(len(problem.y)))
    trained.posterior.save(args.out)
    say(f"Saved {args.out}")
    say(f"Model: {trained.chosen}")
    if (held_out := _held_out_scores(problem, trained, args)) is None:
        say("There are too few rows to hold some out, so the model is unchecked.")
    else:
        _say_scores(held_out)


def _held_out_scores(problem: Problem, trained: Trained, args: Namespace) -> HeldOutScores | None:
    if trained.held_out is not None:
        return held_out_scores(*trained.held_out)
    if len(problem.y) < _FEWEST_ROWS:
        return None
    say("That model trained on every row. To check it, a second one trains without a fifth of them.")
    held = fold_of_each_row(problem.x, problem.y, 5, args.seed, stratify=problem.classes is not None) == 0
    if not held.any():
        return None
    posterior = problem.train(args.method, (~held).nonzero()[:, 0]).posterior
    return held_out_scores(posterior.predict(problem.inputs(held.nonzero()[:, 0]), seed=0), problem.y[held])


def _say_scores(held_out: HeldOutScores) -> None:
    def listed(scores: dict[str, float]) -> str:
        return ", ".join(
            f"{SCORE_NAMES[n]} {format_score(n, value)}" for n, value in scores.items() if n in _SHOWN
        )

    say(f"On {counted(held_out.rows, 'held-out row')}: {listed(held_out.scores)}.")
    say(f"A baseline that ignores the inputs: {listed(held_out.baseline)}.")
    if "coverage" in held_out.scores:
        say(f"The 95% intervals hold {held_out.scores['coverage']:.1%} of those rows.")
    if not held_out.beats_baseline:
        warn("The model is no better than that baseline, as far as these rows can tell.")
