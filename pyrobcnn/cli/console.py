"""What the commands share in talking to the user."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pyrobcnn.data.tables import ReadOptions

SCORE_NAMES = {
    "error": "error",
    "nll": "NLL",
    "brier": "Brier score",
    "calibration_error": "calibration error",
    "rmse": "RMSE",
    "log_likelihood": "log-likelihood",
    "crps": "CRPS",
    "coverage": "95% coverage",
}


def say(message: str) -> None:
    """Standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)


def say_unlabelled(count: int) -> None:
    if count:
        say(f"Left out for having no target: {count:,} {'row' if count == 1 else 'rows'}.")


def read_options(args: Namespace) -> ReadOptions:
    return ReadOptions(
        delimiter=args.delimiter, decimal=args.decimal, encoding=args.encoding, day_first=args.day_first
    )


def check_output(out: Path, *inputs: Path) -> None:
    """Refuse now what would fail, or destroy an input, once the work is done."""
    if out.is_dir():
        raise ValueError(f"--out names the folder {out}. Give the name of a file to write.")
    if out.is_file() and any(path.exists() and out.samefile(path) for path in inputs):
        raise ValueError(f"--out would overwrite the input {out}. Give another name.")
    if not next(parent for parent in out.absolute().parents if parent.exists()).is_dir():
        raise ValueError(f"Cannot write {out}, because a part of that path is a file and not a folder.")


def format_score(name: str, value: float, digits: int = 4) -> str:
    if name in ("error", "coverage"):
        return f"{value:.1%}"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
