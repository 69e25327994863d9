"""A comparison as a table, as JSON, and as one self-contained page."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape

from matplotlib.figure import Figure
from torch import Tensor

from pyrobcnn.cli.console import SCORE_NAMES, format_score
from pyrobcnn.cli.problems import ImageProblem, Problem
from pyrobcnn.evaluation import plots
from pyrobcnn.evaluation.comparison import Result

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .35rem .8rem; text-align: left; border-bottom: 1px solid #d5dae1 }
tbody tr:first-child { background: #eaf3fb; font-weight: 600 }
img { max-width: 100% }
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
    failures: dict[str, str] = field(default_factory=dict)

    def table(self) -> list[list[str]]:
        best = self.results[0]
        table = [["rank", "method", *(SCORE_NAMES[name] for name in best.scores), "seconds"]]
        for rank, result in enumerate(self.results, 1):
            cells = (
                f"{format_score(name, value)} ± {format_score(name, result.standard_errors[name], 2)}"
                for name, value in result.scores.items()
            )
            tie = "*" if result is not best and result.ties_with(best) else ""
            table.append([f"{rank}{tie}", result.method, *cells, f"{result.seconds:.1f}"])
        return table

    def notes(self) -> Iterator[str]:
        yield (
            f"Ranked by log-likelihood on {len(self.rows):,} held-out rows, from {self.num_splits} split(s). "
            "± is one standard error over those rows. Times are for one split."
        )
        if any(result.ties_with(self.results[0]) for result in self.results[1:]):
            yield "* Within two standard errors of the best, compared row by row."
        yield from (f"{method} failed: {reason}" for method, reason in self.failures.items())

    def to_json(self) -> dict[str, object]:
        return {
            "format_version": 1,
            "data": self.name,
            "task": "regression" if self.problem.classes is None else "classification",
            "test_rows": len(self.rows),
            "splits": self.num_splits,
            "seed": self.seed,
            "results": [result.to_json(self.results[0]) for result in self.results],
            "failures": self.failures,
        }

    def to_html(self) -> str:
        header, *body = self.table()
        title = escape(f"Methods compared on {self.name}")
        parts = [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<link rel="icon" href="data:,">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            f'<div class="scroll"><table><thead>{_row("th", header)}</thead><tbody>',
            *(_row("td", cells) for cells in body),
            "</tbody></table></div>",
            *(f"<p>{escape(note)}</p>" for note in self.notes()),
            *(
                f"<h2>{escape(name)}</h2><p>{text}</p>{_image(name, figure)}"
                for name, text, figure in self._figures()
            ),
        ]
        return "\n".join([*parts, "</html>\n"])

    def _figures(self) -> Iterator[tuple[str, str, Figure]]:
        y, best = self.problem.y[self.rows], self.results[0]
        figure = Figure(figsize=(10, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        for result in self.results:
            plots.reliability(left, result.prediction, y, label=result.method, bins=10)
            plots.error_by_share_kept(right, result.prediction, y, label=result.method)
        text = (
            "On the left, an honest model follows the diagonal, and an overconfident one falls below it. "
            "On the right, useful uncertainty makes the error fall as the most doubtful rows are set aside."
        )
        yield "Can the uncertainty be trusted?", text, figure

        if isinstance(self.problem, ImageProblem):
            figure, prediction = Figure(figsize=(10, 4.2), layout="constrained"), best.prediction
            images = self.problem.inputs(self.rows)
            plots.most_uncertain(figure.subplots(), images, prediction, classes=self.problem.classes)  # type: ignore[arg-type]
            yield f"The images that {best.method} doubts most", "Each has its two likeliest classes.", figure

        figure = Figure(figsize=(10, 3), layout="constrained")
        plots.training_curves(figure.subplots(), best.history)
        yield f"How {best.method} trained", "On the first split.", figure


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _image(name: str, figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120, metadata={"Software": None})
    return (
        f'<img alt="{escape(name)}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
    )
