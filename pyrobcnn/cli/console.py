"""What the commands share in talking to the user."""

import math
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from pyrobcnn.data.kinds import expand, is_images
from pyrobcnn.data.names import quote
from pyrobcnn.data.tables import ReadOptions
from pyrobcnn.evaluation.class_scores import ClassScores, ranking_scores, rarest
from pyrobcnn.storage.atomic import atomic_path

SCORE_NAMES = {
    "error": "error",
    "nll": "NLL",
    "brier": "Brier score",
    "calibration_error": "calibration error",
    "auc": "AUC",
    "average_precision": "average precision",
    "recall": "recall",
    "rmse": "RMSE",
    "log_likelihood": "log-likelihood",
    "crps": "CRPS",
    "coverage": "95% coverage",
}


def say(message: str) -> None:
    """Print to standard error, since standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)


def counted(count: int, thing: str) -> str:
    """A count with its noun, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def say_unlabelled(count: int) -> None:
    """Say how many rows were left out for having no target, if any were."""
    if count:
        say(f"Left out for having no target: {counted(count, 'row')}.")


def read_options(args: Namespace) -> ReadOptions:
    """What the command's options say about how its table is written."""
    return ReadOptions(args.delimiter, args.decimal, args.encoding, args.day_first, args.header)


def kept_names(keep: Sequence[str], header: Sequence[str]) -> list[str]:
    """What to call the columns of --keep, so that none hides one of the output's own."""
    for name in keep:
        if name in header:
            say(f"The output has a column {name!r} of its own, so the kept one is named 'kept_{name}'.")
    return [f"kept_{name}" if name in header else name for name in keep]


def check_output(out: Path, *inputs: Path) -> None:
    """Refuse now what would fail, or destroy an input, once the work is done."""
    try:
        target = out.resolve()  # which is where the file is written
        if target.is_dir():
            raise ValueError(f"--out names the folder {out}. Give the name of a file to write.")
        if target.is_file() and any(_is_read(target, path) for path in inputs):
            raise ValueError(f"--out would overwrite the input {out}. Give another name.")
        _try_writing(target)
    except (OSError, RuntimeError) as error:  # the second is for a loop of links, before Python 3.13
        why = getattr(error, "strerror", None) or error
        raise ValueError(f"Cannot write {out} ({why}). Give another --out.") from None


def _is_read(file: Path, data: Path) -> bool:
    if str(data) == "-":
        data = Path("/dev/stdin")
    if data.is_dir():
        return file.is_relative_to(data.resolve()) and is_images(file)
    return any(file.samefile(path) for path in expand(data))


def _try_writing(target: Path) -> None:
    """Write a file of the same name in a scratch folder, as near to the real place as exists."""
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError("it is read-only")
    if target.exists() and not target.is_file():  # a pipe or a device
        return
    folder = next(parent for parent in target.parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    with (
        TemporaryDirectory(prefix=".", dir=folder) as trial,
        atomic_path(trial / target.relative_to(folder)) as scratch,
    ):
        scratch.touch()


def format_score(name: str, value: float | None, digits: int = 4) -> str:
    """A share as a percentage. Any other score has `digits` significant digits, or all its whole ones."""
    if value is None or math.isnan(value):
        return "-"
    if name in ("error", "coverage", "recall"):
        return f"{value:.1%}"
    if name in ("auc", "average_precision"):
        return f"{value:.3f}"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as lines of text, in columns that are aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def class_table(names: Sequence[str], classes: Sequence[ClassScores]) -> list[list[str]]:
    """The cells of the scores by class: a header, and then a row for each class."""
    columns = ("recall", "auc", "average_precision")
    table = [["class", "rows", *(SCORE_NAMES[column] for column in columns)]]
    for name, own in zip(names, classes, strict=True):
        cells = [format_score(column, getattr(own, column)) for column in columns]
        table.append([name, f"{own.rows:,}", *cells])
    return table


def class_lines(names: Sequence[str], classes: Sequence[ClassScores], most: int | None = None) -> str:
    """That table as text, with how to read it. Beyond `most` classes, it keeps those of the lowest recall."""
    header, *rows = class_table(names, classes)
    notes = ["Recall is the share of a class's rows that get its label."]
    if most is not None and len(classes) > most:
        recalls = {code: own.recall for code, own in enumerate(classes) if own.recall is not None}
        rows = [rows[code] for code in sorted(recalls, key=recalls.__getitem__)[:most]]
        notes.append(f"It is lowest for these {len(rows)} of the {len(classes):,} classes.")
    if ranking_scores(classes):
        whose = f"that of {quote(names[rarest(classes)])}" if len(classes) == 2 else "the mean over classes"
        notes.append(f"The overall average precision is {whose}.")
    return aligned([header, *rows]) + "\n" + " ".join(notes)
