"""`pyrobcnn predict`."""

import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence

from pyrobcnn.cli.console import check_output, kept_names, say
from pyrobcnn.cli.output import write_rows
from pyrobcnn.cli.saved import SavedModel
from pyrobcnn.cli.totals import total_lines
from pyrobcnn.data.names import quote
from pyrobcnn.likelihoods.prediction import rounded
from pyrobcnn.prediction.conformal import threshold
from pyrobcnn.prediction.explanation import Explainer, Explanation
from pyrobcnn.storage.atomic import atomic_path


def run(args: Namespace) -> None:
    """Write a line of CSV for each row or image, to --out or to standard output."""
    if (args.data is None) == (args.horizon is None):
        raise ValueError(
            "Give either DATA, the rows to predict, or for series --horizon, the periods to come."
        )
    if args.sum_by is not None and args.keep:
        raise ValueError(
            "A total has no one row to keep cells from. Leave out --keep, or add its columns to --sum-by."
        )
    if args.sum_by is not None and args.explain:
        raise ValueError("--explain is for single rows. Leave out --sum-by, and add up the rows' shares.")
    if args.out is not None:
        check_output(args.out, args.model, *filter(None, [args.data]))
    model = SavedModel(args)
    if model.posterior.familiar is None:
        say(
            f"{args.model} does not know its training data, so there is no `novelty` column. To add it, fit "
            "the model again, or in Python: pyrobcnn.load(MODEL).fit_novelty(TRAINING_DATA).save(MODEL)"
        )
    rows = _lines(model, args.level) if args.sum_by is None else total_lines(model, args.level)
    header = [str(name) for name in next(rows)]

    if args.out is not None:
        with (
            atomic_path(args.out) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            write_rows(file, header, rows)
        say(f"Saved {args.out}")
        return
    # By way of the disk, so that a bad cell late in the file leaves no half-written output.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="") as file:
        write_rows(file, header, rows)
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout)


def _lines(model: SavedModel, level: float) -> Iterator[Sequence[str | float]]:
    """The header, then a line for each row."""
    limit = None if model.posterior.conformal is None else threshold(model.posterior.conformal, level)
    explainer = _explainer(model) if model.args.explain else None
    for index, (prediction, x, _, names, kept) in enumerate(model.blocks(labelled=False)):
        columns = prediction.columns(level, model.encoder.classes, limit)
        if names is not None:
            columns = {"file": names, **columns}
        if prediction.novelty is not None:
            columns["novelty"] = rounded(prediction.novelty.double(), 5)
        shares = {} if explainer is None else _share_columns(explainer.explain(x, prediction))
        if index == 0:
            yield [*columns, *kept_names(model.keep, [*columns, *shares]), *shares]
        yield from zip(*columns.values(), *kept, *shares.values(), strict=True)


def _explainer(model: SavedModel) -> Explainer:
    """It also says what the shares are of."""
    explainer = Explainer(model.posterior)
    classes = model.encoder.classes
    total = "mean" if not classes else f"p_{classes[1]}" if len(classes) == 2 else "confidence"
    say(f"In each row, the base and the shares add up to {quote(total)}.")
    return explainer


def _share_columns(explanation: Explanation) -> dict[str, list[float]]:
    columns = {}
    for suffix, (shares, base) in explanation.by_target().items():
        columns[f"base{suffix}"] = rounded(base, 12)
        for name, own in zip(explanation.columns, shares.T, strict=True):
            columns[f"share_{name}{suffix}"] = rounded(own, 12)
    return columns
