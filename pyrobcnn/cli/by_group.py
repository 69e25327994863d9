"""`pyrobcnn evaluate --by`: the scores of each group of rows, with how far chance could move them."""

from collections.abc import Iterator

import numpy as np
import torch

from pyrobcnn.cli.console import SCORE_NAMES, aligned, counted, format_score
from pyrobcnn.cli.scored import Scored
from pyrobcnn.evaluation.comparison import for_json
from pyrobcnn.evaluation.groups import Misses

_MOST_LINES = 40
_MOST_CHARACTERS = 40  # of a group's name in the table
_UNLISTED = ("brier", "calibration_error")  # in the table. In a small group the second is mostly noise


class Groups:
    """The groups of a scored table, from the largest down.

    Args:
        scored: Its rows, grouped by `columns`.
        columns: The names of the columns in --by.
    """

    def __init__(self, scored: Scored, columns: list[str]) -> None:
        self._scored = scored
        self._columns = columns
        self._cells = sorted(scored.groups, key=lambda cells: (-len(scored.groups[cells]), cells))
        self._rows = [scored.groups[cells] for cells in self._cells]
        codes = np.empty(len(scored.y), np.int64)
        for code, rows in enumerate(self._rows):
            codes[rows] = code
        missed, claimed = scored.misses()
        self._misses = Misses.of(codes, missed.numpy(), claimed.numpy())
        self._checked = "coverage" if "coverage" in scored.terms else "error"

    def to_json(self) -> list[dict[str, object]]:
        """An entry for every group. An empty cell is None."""
        entries = []
        for code, (cells, rows) in enumerate(zip(self._cells, self._rows, strict=True)):
            entry: dict[str, object] = {
                "group": {name: cell or None for name, cell in zip(self._columns, cells, strict=True)},
                "rows": len(rows),
                **for_json(self._scored.summary(torch.tensor(rows))),
                f"{self._checked}_range": self._range(code),
                "overconfident": bool(self._misses.too_many[code]),
            }
            if self._checked == "error":
                entry["expected_error"] = float(self._misses.claimed[code])
            entries.append(entry)
        return entries

    def to_text(self) -> str:
        """A table with notes. Of many groups, all but the overconfident and the largest are pooled."""
        names = [name for name in self._scored.summary() if name not in (*_UNLISTED, self._checked)]
        names.append(self._checked)
        header = [", ".join(self._columns), "rows", *(SCORE_NAMES[name] for name in names), "plausible range"]
        table = [[*header, "expected error" * (self._checked == "error")]]
        listed = self._listed()
        for code in listed:
            lower, upper = self._range(code)
            plausible = f"{lower:.1%} to {upper:.1%}" + " *" * int(self._misses.too_many[code])
            expected = f"{self._misses.claimed[code]:.1%}" * (self._checked == "error")
            cells = self._score_cells(self._rows[code], names)
            table.append([_name(self._cells[code]), *cells, plausible, expected])
        others = [rows for code, rows in enumerate(self._rows) if code not in listed]
        if others:
            cells = self._score_cells([row for rows in others for row in rows], names)
            table.append([f"({counted(len(others), 'other group')})", *cells, "", ""])
        return "\n".join([aligned(table), *self._notes(has_others=bool(others))])

    def _listed(self) -> list[int]:
        """The groups that get a line. The most surely overconfident may take half of them."""
        by_evidence = self._misses.p_value.argsort(kind="stable")
        worst = by_evidence[self._misses.too_many[by_evidence]][: _MOST_LINES // 2].tolist()
        largest = [code for code in range(len(self._rows))[:_MOST_LINES] if code not in worst]
        return sorted([*worst, *largest][:_MOST_LINES])

    def _range(self, code: int) -> list[float]:
        lower = float(self._misses.lower[code])
        upper = float(self._misses.upper[code])
        return [1 - upper, 1 - lower] if self._checked == "coverage" else [lower, upper]

    def _score_cells(self, rows: list[int], names: list[str]) -> list[str]:
        summary = self._scored.summary(torch.tensor(rows))
        return [f"{len(rows):,}", *(format_score(name, summary[name]) for name in names)]

    def _notes(self, *, has_others: bool) -> Iterator[str]:
        yield f"The range is a 95% interval for a group's true {self._checked}, if its rows are independent."
        fault = "a coverage below 95%" if self._checked == "coverage" else "an error above the expected one"
        num_flagged = int(self._misses.too_many.sum())
        flagged = f"* {num_flagged:,} of {counted(len(self._rows), 'group')}" if num_flagged else "No group"
        yield f"{flagged} {'have' if num_flagged > 1 else 'has'} {fault} by more than chance explains."
        if has_others:
            yield "--json lists every group."


def _name(cells: tuple[str, ...]) -> str:
    """On one short line."""
    name = ", ".join(" ".join(cell.split()) or "(empty)" for cell in cells)
    return name if len(name) <= _MOST_CHARACTERS else name[: _MOST_CHARACTERS - 3] + "..."
