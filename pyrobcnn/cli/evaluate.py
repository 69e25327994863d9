"""`pyrobcnn evaluate`."""

import json
import math
from argparse import Namespace
from typing import NamedTuple

from pyrobcnn.cli.by_group import Groups
from pyrobcnn.cli.console import SCORE_NAMES, aligned, class_lines, counted, format_score, say
from pyrobcnn.cli.saved import SavedModel
from pyrobcnn.cli.scored import Scored
from pyrobcnn.evaluation import scores
from pyrobcnn.evaluation.comparison import for_json
from pyrobcnn.evaluation.naive import NaiveForecaster
from pyrobcnn.messages import warn


class _Baseline(NamedTuple):
    """The seasonal naive forecast's scores on the rows that it reaches, and the model's on the same."""

    rows: int
    scores: dict[str, float]
    model: dict[str, float]


def run(args: Namespace) -> None:
    """Print a saved model's scores on labelled data."""
    model = SavedModel(args)
    naive = NaiveForecaster.beside(model.posterior)
    scored = Scored(model, keeps_inputs=naive is not None)
    summary = scored.summary()
    if not all(map(math.isfinite, summary.values())):
        warn("Some targets are impossible under the model, as a negative or a fraction is for counts.")
    baseline = None if naive is None else _baseline(naive, scored)
    groups = Groups(scored, model.keep) if args.by else None
    classes = dict(zip(model.encoder.classes, scored.classes, strict=True))

    if args.json:
        counts = {"rows": len(scored.y), "rows_without_target": model.num_unlabelled}
        result: dict[str, object] = {**for_json(summary), **counts}
        if classes:
            result["classes"] = {name: own._asdict() for name, own in classes.items()}
        if baseline is not None:
            beside = {"rows": baseline.rows, "model": for_json(baseline.model)}
            result["seasonal_naive"] = for_json(baseline.scores) | beside
        if groups is not None:
            result["groups"] = groups.to_json()
        print(json.dumps(result, indent=1))
        return

    lines = [(SCORE_NAMES[name], format_score(name, value)) for name, value in summary.items()]
    parts = [aligned([("rows", f"{len(scored.y):,}"), *lines])]
    if classes:
        parts.append(class_lines([*classes], scored.classes))
    if baseline is not None:
        parts.append(_baseline_lines(baseline, len(scored.y)))
    if groups is not None:
        parts.append(groups.to_text())
    print("\n\n".join(parts))


def _baseline(naive: NaiveForecaster, scored: Scored) -> _Baseline | None:
    assert scored.x is not None
    rows = naive.reaches(scored.x).nonzero()[:, 0]
    if not len(rows):
        say("No row follows the training rows of its series, so there is no seasonal naive baseline.")
        return None
    forecast = naive.predict(scored.x[rows])
    return _Baseline(len(rows), scores.summary(forecast, scored.y[rows]), scored.summary(rows))


def _baseline_lines(baseline: _Baseline, num_rows: int) -> str:
    def listed(summary: dict[str, float]) -> str:
        return ", ".join(
            f"{SCORE_NAMES[name]} {format_score(name, summary[name])}" for name in ("rmse", "crps")
        )

    line = f"The seasonal naive forecast, as a baseline: {listed(baseline.scores)}."
    if baseline.rows == num_rows:
        return line
    return (
        f"{line}\nThat is on the {counted(baseline.rows, 'row')} after the training rows of a known series, "
        f"where the model has {listed(baseline.model)}."
    )
