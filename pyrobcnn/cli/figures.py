"""The figures of a report that look at a rare class, and at the columns of a table."""

from collections.abc import Iterator
from html import escape
from typing import cast

from matplotlib.figure import Figure

from pyrobcnn.cli.report import Report
from pyrobcnn.evaluation import plots
from pyrobcnn.evaluation.class_scores import by_class, rarest
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.prediction.explanation import Explanation

Section = tuple[str, str, Figure]  # a title, the HTML of its text, and what that describes

_ROWS_A_POINT = 10  # of the rare class, in its reliability
_MOST_POINTS = 8
_MOST_COLUMNS = 12


def sections(report: Report) -> Iterator[Section]:
    """Those that suit the report's data."""
    if report.problem.classes is not None:
        yield from _rare_class(report, report.problem.classes)
    if report.explanation is not None:
        yield _columns(report, report.explanation)


def _rare_class(report: Report, names: list[str]) -> Iterator[Section]:
    """The rarer of two classes. Of more, the rarest if it has under half of an even share of the rows."""
    y = report.problem.y[report.rows]
    classes = by_class(cast(ClassPrediction, report.results[0].prediction), y)
    rare = rarest(classes)
    count = classes[rare].rows
    if count < _ROWS_A_POINT:  # curves from so few would show only chance
        return
    if len(classes) > 2 and 2 * count * len(classes) >= len(y):
        return

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    bins = min(max(count // _ROWS_A_POINT, 2), _MOST_POINTS)
    for result in [*report.results, *report.references[:-1]]:
        prediction = cast(ClassPrediction, result.prediction)
        plots.precision_recall(left, prediction, y, rare, label=result.method)
        plots.class_reliability(right, prediction, y, rare, label=result.method, bins=bins)
    text = (
        f"It has {count:,} of the {len(y):,} rows. On the left, ever more rows are flagged, the likeliest "
        "first. Recall is the share of the class that is found, and precision the share of flags that are "
        "right. Guessing gives the dashed line. On the right, true probabilities follow the diagonal, give "
        f"or take chance: each point rests on about {max(1, round(count / bins)):,} of the class's rows."
    )
    yield f"The rarest class, {names[rare]}", text, figure


def _columns(report: Report, explanation: Explanation) -> Section:
    shares, _ = explanation.by_target()[""]
    classes = report.problem.classes
    if classes is None:
        centre = "the predicted mean"
        width = "the standard deviation of the prediction"
    else:
        centre = "the probability of " + (escape(classes[1]) if len(classes) == 2 else "the likeliest class")
        width = "the entropy, in nats"

    names = explanation.columns
    labels = [name if plots.has_font(name) else f"column {place}" for place, name in enumerate(names, 1)]
    num_shown = min(len(names), _MOST_COLUMNS)
    figure = Figure(figsize=(10, 1.2 + 0.3 * num_shown), layout="constrained")
    left, right = figure.subplots(1, 2)
    plots.column_shares(left, shares, labels, count=num_shown)
    plots.column_shares(right, explanation.width_shares[..., 0], labels, count=num_shown)
    left.set_xlabel("share in the prediction")
    right.set_xlabel("share in its width")
    text = (
        f"On the left are the columns' shares in {centre}, and on the right their shares in {width}. "
        f"Each dot is one of {len(shares):,} held-out rows, and a bar is the mean size of a column's shares. "
        "They show what the model relies on, which need not be a cause."
    )
    if num_shown < len(names):
        text += f" Each side has the first {num_shown} of {len(names):,} columns."
    shown = {tick.get_text() for ax in (left, right) for tick in ax.get_yticklabels()}
    for label, name in zip(labels, names, strict=True):
        if label != name and label in shown:  # a browser has fonts that matplotlib lacks
            text += f" {label.capitalize()} is {escape(name)}."
    return f"What drives the predictions of {report.results[0].method}", text, figure
