"""A comparison as one self-contained page."""

import base64
import io
from collections.abc import Iterator
from html import escape
from typing import cast

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from pyrobcnn.cli import figures
from pyrobcnn.cli.problems import ImageProblem, TableProblem
from pyrobcnn.cli.report import Report
from pyrobcnn.cli.series_plot import Forecasts
from pyrobcnn.evaluation import plots
from pyrobcnn.likelihoods.class_prediction import ClassPrediction

_SIDE = 144  # pixels, as wide as a figure
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .35rem .8rem; text-align: left; border-bottom: 1px solid #d5dae1 }
h1 + .scroll tbody tr:first-child { background: #eaf3fb; font-weight: 600 }
img { max-width: 100% }
figure { display: inline-block; vertical-align: top; width: 9rem; margin: 0 1rem 1rem 0; font-size: .85rem }
figure img { width: 100%; image-rendering: pixelated }
h2 { margin: 2rem 0 .3rem; font-size: 1.2rem }
"""


def to_html(report: Report) -> str:
    """The whole page, with its pictures inside it."""
    title = escape(f"Methods compared on {report.name}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        _table(report.table()),
        *(f"<p>{escape(note)}</p>" for note in report.notes()),
        *(f"<h2>{escape(name)}</h2><p>{text}</p>{body}" for name, text, body in _sections(report)),
    ]
    return "\n".join([*parts, "</html>\n"])


def _sections(report: Report) -> Iterator[tuple[str, str, str]]:
    """Each title, with its text and its HTML."""
    y = report.problem.y[report.rows]
    best = report.results[0]
    if report.problem.is_series:
        yield from _series_sections(report)

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for result in [*report.results, *report.references[:-1]]:
        plots.reliability(left, result.prediction, y, label=result.method, bins=10)
        plots.error_by_share_kept(right, result.prediction, y, label=result.method)
    text = (
        "On the left, an honest model follows the diagonal, and an overconfident one falls below it. "
        "On the right, useful uncertainty makes the error fall as the most doubtful rows are set aside."
    )
    yield "Can the uncertainty be trusted?", text, _plot("Reliability, and error by the share kept", figure)

    if report.problem.classes is not None:
        text = "Recall is the share of a class's rows that get its label. AUC is against all other classes."
        for result in (best, *report.references[:-1]):
            yield f"Each class, for {result.method}", text, _table(report.class_table(result))
    for title, text, figure in figures.sections(report):
        yield title, text, _plot(title, figure)
    if isinstance(report.problem, ImageProblem):
        yield from _image_sections(report)

    if best.history.nll:
        figure = Figure(figsize=(10, 3), layout="constrained")
        plots.training_curves(figure.subplots(), best.history)
        yield f"How {best.method} trained", "On the first split.", _plot("The losses in each epoch", figure)


def _series_sections(report: Report) -> Iterator[tuple[str, str, str]]:
    best = report.results[0]
    forecasts = Forecasts(cast(TableProblem, report.problem), report.num_splits, best, report.references[-1:])
    text = "Each forecast was made at the dotted line before it. The band is its 95% interval."
    if forecasts.count == 1:
        body = _plot("The series and its forecasts", forecasts.whole_and_end())
        yield f"The series, and the forecasts of {best.method}", text, body
        return
    worst = (
        "These have the largest CRPS for their size, which is the mean change from one row to the next. "
        f"{best.method} beats the seasonal naive forecast on {forecasts.share_won():.0%} of all the series."
    )
    for title, words, chosen in (
        (f"The largest series, and the forecasts of {best.method}", text, forecasts.largest()),
        ("The worst forecast series", worst, forecasts.worst()),
    ):
        yield title, words, _plot(title, forecasts.grid(chosen)) + _table(forecasts.table(chosen))


def _image_sections(report: Report) -> Iterator[tuple[str, str, str]]:
    method = report.results[0].method
    prediction = cast(ClassPrediction, report.results[0].prediction)
    is_wrong = prediction.labels != report.problem.y[report.rows]
    if is_wrong.any():
        by_confidence = prediction.confidence.argsort(descending=True)
        text = "Check these labels first: a mistake that the model is sure of is often a wrong label."
        yield (
            f"The surest mistakes of {method}",
            text,
            _gallery(report, by_confidence[is_wrong[by_confidence]]),
        )

    text = "Each has its file and its label, and then its two likeliest classes."
    body = _gallery(report, prediction.entropy.argsort(descending=True))
    yield f"The images that {method} doubts most", text, body

    text = "Look here for broken files, and for kinds of image that the data has too few of."
    body = _gallery(report, cast(Tensor, prediction.novelty).argsort(descending=True))
    yield "The images least like the training ones", text, body


def _gallery(report: Report, order: Tensor) -> str:
    """The test images at the first 12 of these positions.

    The captions are text, since a browser has fonts for scripts that matplotlib lacks.
    """
    prediction = cast(ClassPrediction, report.results[0].prediction)
    images = cast(ImageProblem, report.problem).task.dataset
    classes = report.problem.classes or []
    figures = []
    for at in order[:12].tolist():
        row = int(report.rows[at])
        picture = Image.fromarray((255 * plots.picture(images[row])).byte().numpy())
        picture.thumbnail((_SIDE, _SIDE))
        png = io.BytesIO()
        picture.save(png, "png")

        probs, codes = prediction.probs[at].topk(2)
        lines = [
            images.name(row),
            f"labelled {classes[images.labels[row]]}",
            *(f"{classes[code]}: {p:.0%}" for code, p in zip(codes.tolist(), probs.tolist(), strict=True)),
            f"novelty {cast(Tensor, prediction.novelty)[at]:.2f}",
        ]
        caption = "<br>".join(map(escape, lines))
        figures.append(f"<figure>{_image('A test image', png)}<figcaption>{caption}</figcaption></figure>")
    return "".join(figures)


def _table(rows: list[list[str]]) -> str:
    head = _row("th", rows[0])
    body = "".join(_row("td", cells) for cells in rows[1:])
    return f'<div class="scroll"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _plot(name: str, figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120, metadata={"Software": None})
    return _image(name, png)


def _image(name: str, png: io.BytesIO) -> str:
    data = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{escape(name)}" src="data:image/png;base64,{data}">'
