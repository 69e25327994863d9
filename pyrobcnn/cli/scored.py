"""A saved model's results on labelled data, kept row by row so that any part can be scored."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from pyrobcnn.cli.saved import SavedModel
from pyrobcnn.evaluation import scores
from pyrobcnn.evaluation.class_scores import ClassScores, by_class, ranking_scores, rarest
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.prediction.conformal import threshold

LEVEL = 0.95  # of the intervals or sets whose coverage is scored
_FEWEST_RANKED = 20  # rows in a part, for its AUC and average precision to say anything


class Scored:
    """Runs a model over its command's data. N counts the rows that have a target.

    Args:
        model: With that data.
        keeps_inputs: Whether to hold the encoded rows as well.

    Attributes:
        y: The targets, [N].
        x: The encoded rows, [N, Q], if they are kept.
        terms: Those of each score that is a mean over rows.
        classes: The scores of each class. A regressor has none.
        groups: The positions of the rows that agree in the model's kept columns, by their cells.
    """

    def __init__(self, model: SavedModel, *, keeps_inputs: bool) -> None:
        conformal = model.posterior.conformal
        limit = None if conformal is None else threshold(conformal, LEVEL)
        parts = []
        targets = []
        inputs = []
        of_classes = []
        cells: list[tuple[str, ...]] = []
        for block in model.blocks(labelled=True):
            assert block.y is not None
            parts.append(scores.summary_terms(block.prediction, block.y))
            if limit is not None:  # of the intervals or the sets that `predict` writes
                parts[-1]["coverage"] = scores.Terms(block.prediction.nonconformity(block.y) <= limit)
            targets.append(block.y)
            cells += zip(*block.kept, strict=True)
            if keeps_inputs:
                inputs.append(block.x)
            if isinstance(block.prediction, ClassPrediction):
                of_classes.append(block.prediction.probs)

        self.y = torch.cat(targets)
        self.x = torch.cat(inputs) if inputs else None
        self.terms = {
            name: first._replace(values=torch.cat([part[name].values for part in parts]))
            for name, first in parts[0].items()
        }
        self._probs = torch.cat(of_classes) if of_classes else None
        self.classes = self._by_class(slice(None))
        self.groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row, own in enumerate(cells):
            self.groups[tuple(cell.strip() for cell in own)].append(row)

    def summary(self, rows: Tensor | None = None) -> dict[str, float]:
        """The scores of all the rows, or of those at some positions. One that they cannot give is NaN."""
        chosen = slice(None) if rows is None else rows
        summary = {name: terms.score(chosen) for name, terms in self.terms.items()}
        if not self.classes:
            return summary
        overall = ranking_scores(self.classes)
        if rows is None:
            return summary | overall
        own = (
            ranking_scores(self._by_class(rows), rarest(self.classes)) if len(rows) >= _FEWEST_RANKED else {}
        )
        return summary | {name: own.get(name, math.nan) for name in overall}

    def misses(self) -> tuple[Tensor, Tensor]:
        """Whether each row's interval or set missed, or else its label, [N], and the chance claimed."""
        if "coverage" in self.terms:
            missed = ~self.terms["coverage"].values.flatten()
            return missed, torch.full([len(missed)], 1 - LEVEL, dtype=torch.float64)
        assert self._probs is not None
        return self.terms["error"].values > 0, 1 - self._probs.double().amax(1)

    def _by_class(self, rows: Tensor | slice) -> list[ClassScores]:
        if self._probs is None:
            return []
        return by_class(ClassPrediction.from_probs(self._probs[rows]), self.y[rows])
