"""`pyrobcnn evaluate`."""

import json
import math
from argparse import Namespace

import torch

from pyrobcnn.cli.console import SCORE_NAMES, aligned, format_score
from pyrobcnn.cli.saved import SavedModel
from pyrobcnn.evaluation import scores
from pyrobcnn.evaluation.comparison import for_json
from pyrobcnn.messages import warn
from pyrobcnn.prediction.conformal import threshold


def run(args: Namespace) -> None:
    """Print a saved model's scores on labelled data."""
    model = SavedModel(args)
    conformal = model.posterior.conformal
    limit = None if conformal is None else threshold(conformal, 0.95)
    parts = []
    for prediction, y, _, _ in model.blocks(labelled=True):
        assert y is not None
        parts.append(scores.summary_terms(prediction, y))
        if limit is not None:  # of the intervals or the sets that `predict` writes
            parts[-1]["coverage"] = scores.Terms(prediction.nonconformity(y) <= limit)
    terms = {}
    for name, first in parts[0].items():
        values = torch.cat([part[name].values for part in parts])
        terms[name] = first._replace(values=values)
    summary = scores.combined(terms)
    rows = len(next(iter(terms.values())).values)

    if not all(map(math.isfinite, summary.values())):
        warn("Some targets are impossible under the model, as a negative or a fraction is for counts.")
    if args.json:
        counts = {"rows": rows, "rows_without_target": model.num_unlabelled}
        print(json.dumps(for_json(summary) | counts, indent=1))
    else:
        lines = [(SCORE_NAMES[name], format_score(name, value)) for name, value in summary.items()]
        print(aligned([("rows", f"{rows:,}"), *lines]))
