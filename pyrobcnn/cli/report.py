"""A comparison as a table, and as JSON."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from pyrobcnn.cli.console import SCORE_NAMES, class_table, format_score
from pyrobcnn.cli.problems import Problem
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.evaluation.class_scores import ClassScores, by_class
from pyrobcnn.evaluation.comparison import Result, ranked
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.messages import for_command_line, warn
from pyrobcnn.prediction.explanation import Explanation
from pyrobcnn.prediction.novelty import NoveltyWarning
from pyrobcnn.prediction.predictor import Predictor
from pyrobcnn.seeding import Stream, derive

_EXPLAINED_CELLS = 1500
_FEWEST_EXPLAINED = 20  # rows
_MOST_EXPLAINED = 100


@dataclass
class Report:
    """The results of `pyrobcnn compare`, which grow as each method ends."""

    name: str
    problem: Problem
    rows: Tensor  # the test rows, in the order of the predictions
    num_splits: int
    seed: int
    results: list[Result] = field(default_factory=list)  # best first
    references: list[Result] = field(default_factory=list)  # from outside the library, and not ranked
    failures: dict[str, str] = field(default_factory=dict)
    explanation: Explanation | None = None  # by the best method, of some rows of a table

    def add(self, result: Result, posterior: Predictor, trained_on: Tensor, tested_on: Tensor) -> None:
        """Rank a method's result. If it is the best so far, explain some of its predictions.

        Args:
            result: Over all the splits.
            posterior: The method's model of one split.
            trained_on: The positions of that split's training rows.
            tested_on: Those of its test rows.
        """
        self.results = ranked([*self.results, result])
        if self.results[0] is not result or self.problem.x is None or self.problem.is_series:
            return
        self.explanation = None
        try:
            self.explanation = self._explained(posterior, trained_on, tested_on)
        except (ValueError, FloatingPointError) as error:  # the method's scores still stand
            warn(f"The report does not explain {result.method}. {for_command_line(error)}")

    def table(self) -> list[list[str]]:
        """The cells of the ranking: a header, and then a row for each method and reference."""
        best = self.results[0]
        table = [["rank", "method", *(SCORE_NAMES[name] for name in best.scores), "seconds"]]
        for rank, result in enumerate([*self.results, *self.references], 1):
            cells = (
                f"{format_score(name, value)} ± {format_score(name, result.standard_errors[name], 2)}"
                for name, value in result.scores.items()
            )
            tie = "*" if result is not best and result.ties_with(best) else ""
            place = str(rank) if rank <= len(self.results) else "-"
            table.append([place + tie, result.method, *cells, f"{result.seconds:.1f}"])
        return table

    def class_table(self, result: Result) -> list[list[str]]:
        """The cells of one method's scores by class: a header, and then a row for each class."""
        classes = self._by_class(result)
        return class_table([*classes], [*classes.values()])

    def notes(self) -> Iterator[str]:
        """The sentences that go under the ranking."""
        yield (
            f"Ranked by log-likelihood on {len(self.rows):,} held-out rows, from {self.num_splits} split(s). "
            "± is one standard error over those rows. Times are for one split."
        )
        if note := self.problem.split_note():
            yield f"{note} Such rows' errors go together, so those standard errors are too small."
        if any(result.ties_with(self.results[0]) for result in [*self.results[1:], *self.references]):
            yield "* Not clearly worse than rank 1: at most two standard errors behind, compared row by row."
        baseline = "The baseline ignores the inputs."
        if self.problem.is_series:
            baseline = (
                "The seasonal naive forecast repeats the last cycle or, with no season, the last value."
            )
        yield f"The rows without a rank are for reference. {baseline}"
        if self.references and ranked([self.results[0], self.references[-1]])[0] is self.references[-1]:
            yield f"No method beats the reference {self.references[-1].method!r} on these rows."
        y = self.problem.y
        if self.problem.classes is None and (y == 0).any() and any(r.method == "auto" for r in self.results):
            yield "auto may give zeros a probability, and the others a density. CRPS is fair to both."
        novelty = self.results[0].prediction.novelty
        if novelty is not None and not self.problem.is_series:
            yield self._novelty_note(novelty > 1)
        yield from (f"{method} failed: {reason}" for method, reason in self.failures.items())

    def to_json(self) -> dict[str, object]:
        """The contents of results.json."""
        return {
            "format_version": 1,
            "data": self.name,
            "task": "regression" if self.problem.classes is None else "classification",
            "test_rows": len(self.rows),
            "splits": self.num_splits,
            "seed": self.seed,
            "results": [self._json(result) for result in self.results],
            "references": [self._json(result) for result in self.references],
            "failures": self.failures,
        }

    def _explained(self, posterior: Predictor, trained_on: Tensor, tested_on: Tensor) -> Explanation:
        """The cost of a row grows with the columns, so a wide table has fewer rows explained."""
        num_columns = len(cast(TableEncoder, posterior.encoder).columns)
        count = min(max(_EXPLAINED_CELLS // num_columns, _FEWEST_EXPLAINED), _MOST_EXPLAINED)
        with Stream(derive(self.seed, "explained")):
            chosen = tested_on[torch.randperm(len(tested_on))[:count]]
        with warnings.catch_warnings(action="ignore", category=NoveltyWarning):  # the notes count them
            background = self.problem.inputs_for(posterior, trained_on)
            return posterior.explain(
                self.problem.inputs_for(posterior, chosen), background=background, seed=0
            )

    def _novelty_note(self, is_novel: Tensor) -> str:
        best = self.results[0]
        note = f"For {best.method}, {int(is_novel.sum()):,} of the rows have a novelty above 1."
        if is_novel.all() or not is_novel.any():
            return note
        prediction = best.prediction
        name = prediction.error_name
        losses = prediction.errors(self.problem.y[self.rows]).loss
        novel = format_score(name, float(prediction.error_from(losses[is_novel].mean())))
        others = format_score(name, float(prediction.error_from(losses[~is_novel].mean())))
        return f"{note} Its {name} is {novel} on those, and {others} on the others."

    def _by_class(self, result: Result) -> dict[str, ClassScores]:
        if self.problem.classes is None:
            return {}
        found = by_class(cast(ClassPrediction, result.prediction), self.problem.y[self.rows])
        return dict(zip(self.problem.classes, found, strict=True))

    def _json(self, result: Result) -> dict[str, object]:
        own = result.to_json(self.results[0])
        classes = {name: scores._asdict() for name, scores in self._by_class(result).items()}
        if classes:
            own["classes"] = classes
        if result.prediction.novelty is not None:
            own["novel_share"] = float((result.prediction.novelty > 1).double().mean())
        return own
