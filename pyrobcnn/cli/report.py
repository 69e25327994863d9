"""A comparison as a table, as JSON, and as one self-contained page."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import cast

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from pyrobcnn.cli.console import SCORE_NAMES, format_score
from pyrobcnn.cli.problems import ImageProblem, Problem, TableProblem
from pyrobcnn.cli.series_plot import forecasts
from pyrobcnn.evaluation import plots
from pyrobcnn.evaluation.comparison import ClassScores, Result, by_class
from pyrobcnn.likelihoods.class_prediction import ClassPrediction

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


@dataclass
class Report:
    name: str
    problem: Problem
    rows: Tensor  # the test rows, in the order of the predictions
    num_splits: int
    seed: int
    results: list[Result] = field(default_factory=list)  # best first
    references: list[Result] = field(default_factory=list)  # from outside the library, and not ranked
    failures: dict[str, str] = field(default_factory=dict)

    def table(self) -> list[list[str]]:
        best = self.results[0]
        table = [["rank", "method", *(SCORE_NAMES[name] for name in best.scores), "seconds"]]
        for rank, result in enumerate([*self.results, *self.references], 1):
            cells = (
                f"{format_score(name, value)} ± {format_score(name, result.standard_errors[name], 2)}"
                for name, value in result.scores.items()
            )
            tie = "*" if result is not best and result.ties_with(best) else ""
            table.append(
                [
                    f"{rank if rank <= len(self.results) else '-'}{tie}",
                    result.method,
                    *cells,
                    f"{result.seconds:.1f}",
                ]
            )
        return table

    def class_table(self, result: Result) -> list[list[str]]:
        table = [["class", "rows", "recall", "AUC"]]
        for name, (rows, recall, auc) in self._by_class(result).items():
            table.append(
                [
                    name,
                    f"{rows:,}",
                    "" if recall is None else f"{recall:.1%}",
                    "" if auc is None else f"{auc:.3f}",
                ]
            )
        return table

    def notes(self) -> Iterator[str]:
        yield (
            f"Ranked by log-likelihood on {len(self.rows):,} held-out rows, from {self.num_splits} split(s). "
            "± is one standard error over those rows. Times are for one split."
        )
        if self.problem.is_series:
            yield (
                "This is a series, so each split forecasts one of its latest stretches from all before it. "
                "Neighbouring errors go together, so those standard errors are too small."
            )
        if any(result.ties_with(self.results[0]) for result in [*self.results[1:], *self.references]):
            yield "* Better than the best, or within two standard errors of it, compared row by row."
        yield "The rows without a rank are for reference. The baseline ignores the inputs."
        y = self.problem.y
        if self.problem.classes is None and (y == 0).any() and any(r.method == "auto" for r in self.results):
            yield "auto may give zeros a probability, and the others a density. CRPS is fair to both."
        if (novelty := self.results[0].prediction.novelty) is not None and not self.problem.is_series:
            yield self._novelty_note(novelty > 1)
        yield from (f"{method} failed: {reason}" for method, reason in self.failures.items())

    def to_json(self) -> dict[str, object]:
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

    def to_html(self) -> str:
        title = escape(f"Methods compared on {self.name}")
        parts = [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<link rel="icon" href="data:,">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            _table(self.table()),
            *(f"<p>{escape(note)}</p>" for note in self.notes()),
            *(f"<h2>{escape(name)}</h2><p>{text}</p>{body}" for name, text, body in self._sections()),
        ]
        return "\n".join([*parts, "</html>\n"])

    def _novelty_note(self, is_novel: Tensor) -> str:
        best = self.results[0]
        note = f"For {best.method}, {int(is_novel.sum()):,} of the rows have a novelty above 1."
        if is_novel.all() or not is_novel.any():
            return note
        losses, name = best.prediction.errors(self.problem.y[self.rows]).loss, best.prediction.error_name
        novel, others = (
            format_score(name, float(best.prediction.error_from(losses[some].mean())))
            for some in (is_novel, ~is_novel)
        )
        return f"{note} Its {name} is {novel} on those, and {others} on the others."

    def _by_class(self, result: Result) -> dict[str, ClassScores]:
        if self.problem.classes is None:
            return {}
        found = by_class(cast(ClassPrediction, result.prediction), self.problem.y[self.rows])
        return dict(zip(self.problem.classes, found, strict=True))

    def _json(self, result: Result) -> dict[str, object]:
        own = result.to_json(self.results[0])
        if classes := {name: scores._asdict() for name, scores in self._by_class(result).items()}:
            own["classes"] = classes
        if result.prediction.novelty is not None:
            own["novel_share"] = float((result.prediction.novelty > 1).double().mean())
        return own

    def _sections(self) -> Iterator[tuple[str, str, str]]:
        """Each title, with its text and its HTML."""
        y, best = self.problem.y[self.rows], self.results[0]
        if self.problem.is_series:
            yield (
                f"The series, and the forecasts of {best.method}",
                "Each forecast was made at the dotted line before it. The band is its 95% interval.",
                _plot(
                    "The series and its forecasts",
                    forecasts(cast(TableProblem, self.problem), best, self.num_splits),
                ),
            )
        figure = Figure(figsize=(10, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        for result in [*self.results, *self.references[:-1]]:
            plots.reliability(left, result.prediction, y, label=result.method, bins=10)
            plots.error_by_share_kept(right, result.prediction, y, label=result.method)
        text = (
            "On the left, an honest model follows the diagonal, and an overconfident one falls below it. "
            "On the right, useful uncertainty makes the error fall as the most doubtful rows are set aside."
        )
        yield (
            "Can the uncertainty be trusted?",
            text,
            _plot("Reliability, and error by the share kept", figure),
        )

        if self.problem.classes is not None:
            text = (
                "Recall is the share of a class's rows that get its label. AUC is against all other classes."
            )
            for result in (best, *self.references[:-1]):
                yield f"Each class, for {result.method}", text, _table(self.class_table(result))
        if isinstance(self.problem, ImageProblem):
            yield (
                f"The images that {best.method} doubts most",
                "Each has its two likeliest classes.",
                self._gallery(cast(ClassPrediction, best.prediction).entropy),
            )
            yield (
                "The images least like the training ones",
                "Look here for broken files, and for kinds of image that the data has too few of.",
                self._gallery(cast(Tensor, best.prediction.novelty)),
            )

        if best.history.nll:
            figure = Figure(figsize=(10, 3), layout="constrained")
            plots.training_curves(figure.subplots(), best.history)
            yield (
                f"How {best.method} trained",
                "On the first split.",
                _plot("The losses in each epoch", figure),
            )

    def _gallery(self, ranking: Tensor) -> str:
        """The captions are text, since a browser has fonts for scripts that matplotlib lacks."""
        prediction, images = cast(ClassPrediction, self.results[0].prediction), self.problem.inputs(self.rows)
        figures, classes = [], self.problem.classes or []
        for row in ranking.argsort(descending=True)[:12].tolist():
            png, (probs, codes) = io.BytesIO(), prediction.probs[row].topk(2)
            Image.fromarray((255 * plots.picture(images[row])).byte().numpy()).save(png, "png")
            lines = [
                *(
                    f"{escape(classes[c])}: {p:.0%}"
                    for c, p in zip(codes.tolist(), probs.tolist(), strict=True)
                ),
                f"novelty {cast(Tensor, prediction.novelty)[row]:.2f}",
            ]
            figures.append(
                f"<figure>{_image('A test image', png)}<figcaption>{'<br>'.join(lines)}</figcaption></figure>"
            )
        return "".join(figures)


def _table(rows: list[list[str]]) -> str:
    body = "".join(_row("td", cells) for cells in rows[1:])
    return (
        f'<div class="scroll"><table><thead>{_row("th", rows[0])}</thead><tbody>{body}</tbody></table></div>'
    )


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _plot(name: str, figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120, metadata={"Software": None})
    return _image(name, png)


def _image(name: str, png: io.BytesIO) -> str:
    return (
        f'<img alt="{escape(name)}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
    )
