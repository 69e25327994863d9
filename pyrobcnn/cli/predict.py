"""`pyrobcnn predict`."""

import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from pyrobcnn.cli.console import check_output, kept_names, say
from pyrobcnn.cli.saved import SavedModel
from pyrobcnn.data.output import write_rows
from pyrobcnn.inference.prediction import RegressionPrediction
from pyrobcnn.storage.atomic import atomic_path


def run(args: Namespace) -> None:
    if args.out is not None:
        check_output(args.out, args.data, args.model)
    model = SavedModel(args)
    header = ["mean", "std", "epistemic_std", "lower", "upper"]
    if model.classes is not None:
        header = ["label", "confidence", "entropy", "mutual_information", *(f"p_{c}" for c in model.classes)]
    header, rows = ["file"] * model.takes_images + header, _rows(model, args.level)
    header += kept_names(model.keep, header)

    if args.out is not None:
        with (
            atomic_path(args.out) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            write_rows(file, header, rows, len(model.keep))
        say(f"Saved {args.out}")
        return
    # By way of the disk, so that a bad cell late in the file leaves no half-written output.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="") as file:
        write_rows(file, header, rows, len(model.keep))
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout)


def _rows(model: SavedModel, level: float) -> Iterator[list[Any]]:
    classes = model.classes or []
    for p, _, names, kept in model.blocks(labelled=False):
        if isinstance(p, RegressionPrediction):
            numbers = torch.cat([p.mean, p.std, p.epistemic_std, *p.interval(level)], 1).tolist()
            for row, *cells in zip(numbers, *kept, strict=True):
                yield [*(float(f"{value:.12g}") for value in row), *cells]
            continue
        numbers = torch.column_stack([p.confidence, p.entropy, p.mutual_information, p.probs]).tolist()
        for index, (label, row, *cells) in enumerate(zip(p.labels.tolist(), numbers, *kept, strict=True)):
            first = [] if names is None else [names[index]]
            yield [*first, classes[label], *(float(f"{value + 0.0:.7g}") for value in row), *cells]
