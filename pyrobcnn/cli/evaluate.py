"""`pyrobcnn evaluate`."""

import json
from argparse import Namespace

import torch

from pyrobcnn.cli.console import SCORE_NAMES, aligned, format_score
from pyrobcnn.cli.saved import SavedModel
from pyrobcnn.evaluation import scores
from pyrobcnn.likelihoods.prediction import Prediction


def run(args: Namespace) -> None:
    model = SavedModel(args)
    blocks = list(model.blocks(labelled=True))
    parts: list[Prediction] = [block.prediction for block in blocks]
    y = torch.cat([block.y for block in blocks if block.y is not None])
    summary = scores.summary(parts[0].join(parts), y)
    if args.json:
        print(json.dumps(summary | {"rows": len(y), "rows_without_target": model.num_unlabelled}, indent=1))
    else:
        lines = [(SCORE_NAMES[name], format_score(name, value)) for name, value in summary.items()]
        print(aligned([("rows", f"{len(y):,}"), *lines]))
