"""`pyrobcnn compare`: swap the guide, and try the GPs, on the same splits of the user's data."""

import json
import time
import warnings
from argparse import Namespace
from pathlib import Path

import torch
from torch import Tensor

from pyrobcnn.cli.console import aligned, check_output, say
from pyrobcnn.cli.page import to_html
from pyrobcnn.cli.problems import ImageProblem, Problem, TableProblem, open_problem
from pyrobcnn.cli.report import Report
from pyrobcnn.estimators.methods import NETWORK_METHODS
from pyrobcnn.evaluation.comparison import Result
from pyrobcnn.evaluation.references import REFERENCES
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.messages import for_command_line
from pyrobcnn.prediction.history import History
from pyrobcnn.prediction.novelty import NoveltyWarning
from pyrobcnn.prediction.predictor import Predictor
from pyrobcnn.storage.atomic import atomic_path

Splits = list[tuple[Tensor, Tensor]]

_FEWEST_ROWS = 10
_MOST_FOR_EXACT = 6000  # beyond this it is slow, and runs only if asked for


def run(args: Namespace) -> None:
    """Train and test each method, print their ranking, and write the report."""
    page = args.out / "report.html"
    numbers = args.out / "results.json"
    for path in (page, numbers):
        check_output(path, args.data)
    problem = open_problem(args)
    methods = list(dict.fromkeys(args.methods or _default_methods(problem)))
    if not problem.is_series and sum(len(test) for _, test in problem.splits(5, args.seed)) < _FEWEST_ROWS:
        raise ValueError(f"There are too few rows to hold some out. Comparing needs {_FEWEST_ROWS} or more.")
    num_splits = args.splits or (1 if isinstance(problem, ImageProblem) else 3)
    splits = problem.splits(num_splits, args.seed)
    tested = torch.cat([test for _, test in splits])

    report = Report(args.data.name, problem, tested, len(splits), args.seed)
    for method in methods:
        try:
            result, posterior = _result(problem, method, splits, tested)
            report.add(result, posterior, *splits[-1])
            if not report.references:
                report.references = _references(problem, splits, tested, args.seed)
        except Exception as error:  # whatever stops one method, the others' results stand
            report.failures[method] = for_command_line(error) or type(error).__name__
            say(f"pyrobcnn: warning: {method} failed: {report.failures[method]}")
        if report.results:  # after each method, so that Ctrl-C loses only the one that is running
            _write(numbers, json.dumps(report.to_json(), indent=1))
            _write(page, to_html(report))
    if not report.results:
        raise ValueError("Every method failed, for the reasons above.")
    print(aligned(report.table()), *report.notes(), sep="\n")
    if problem.classes is not None:
        best = report.results[0]
        print(f"\nBy class, for {best.method}:")
        print(aligned(report.class_table(best)))
    say(f"Saved {page} and {numbers}")


def _default_methods(problem: Problem) -> list[str]:
    if isinstance(problem, ImageProblem):
        return [*NETWORK_METHODS]
    if problem.classes is not None:
        return ["auto", *NETWORK_METHODS]
    if isinstance(problem, TableProblem) and problem.task.encoder.keys:  # no other tells series apart
        return ["auto"]
    gp = "exact" if len(problem.y) <= _MOST_FOR_EXACT else "svgp"
    if problem.is_series:  # the others cannot carry a trend on, and two of them show that well enough
        return ["auto", gp, "bernoulli"]
    return ["auto", gp, "fvssgp", *NETWORK_METHODS]


def _result(problem: Problem, method: str, splits: Splits, tested: Tensor) -> tuple[Result, Predictor]:
    """A method's result, and its model of the last split."""
    problem.check_method(method)
    began = time.perf_counter()
    histories = []
    parts: list[Prediction] = []
    for index, (train, test) in enumerate(splits, 1):
        say(f"{method}, split {index} of {len(splits)}")
        posterior = problem.train(method, train).posterior
        with warnings.catch_warnings(action="ignore", category=NoveltyWarning):  # the report counts them
            parts.append(problem.predict(posterior, test))
        histories.append(posterior.history)
    seconds = (time.perf_counter() - began) / len(splits)
    prediction = parts[0].join(parts)
    prediction.check_finite()
    return Result.of(method, prediction, problem.y[tested], histories[0], seconds), posterior


def _references(problem: Problem, splits: Splits, tested: Tensor, seed: int) -> list[Result]:
    """The results of the models from outside the library, which the methods have to beat."""
    y = problem.y
    num_classes = len(problem.classes or ())
    names = ["baseline"] if problem.x is None else list(REFERENCES)
    results = []
    for name in names:
        began = time.perf_counter()
        parts = []
        for train, test in splits:
            x_train, x_test = problem.numbers(train, test)
            parts.append(REFERENCES[name](x_train, y[train], x_test, num_classes, seed))
        if name == "baseline" and problem.is_series:
            name = "seasonal naive"
            parts = [problem.baseline(*split, part) for split, part in zip(splits, parts, strict=True)]
        seconds = (time.perf_counter() - began) / len(splits)
        results.append(Result.of(name, parts[0].join(parts), y[tested], History(), seconds))
    return results


def _write(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")
