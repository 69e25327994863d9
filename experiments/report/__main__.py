"""Rebuild the tables in the manual, and the figures of the talk's experiments, from the result files."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from experiments.report import figures, gps, nuts, speed, tables, talk, uses
from experiments.report.markdown import Results
from pyrobcnn.evaluation import plots

ROOT = Path(__file__).parents[2]
PAGES = tuple(ROOT / f"docs/{name}.md" for name in ("results", "speed", "serving"))
TABLES: dict[str, Callable[[Results], str]] = (
    talk.TABLES | uses.TABLES | gps.TABLES | nuts.TABLES | tables.TABLES | speed.TABLES
)


def read_results() -> Results:
    return {path.stem: json.loads(path.read_text("utf-8")) for path in ROOT.glob("*/results/*.json")}


def rebuilt(page: str, results: Results) -> str:
    """The page, with a fresh table between each <!-- name --> and its <!-- end -->."""
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{TABLES[match[1]](results)}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def main() -> None:
    results = read_results()
    for page in PAGES:
        page.write_text(rebuilt(page.read_text("utf-8"), results), "utf-8")
        print(f"Wrote {page}")
    for name, figure in figures.every_figure(results):
        plots.save(figure, ROOT / f"experiments/results/{name}.png")
        print(f"Drew {name}.png")


if __name__ == "__main__":
    main()
