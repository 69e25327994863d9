"""`pyrobcnn evaluate`."""

import json
from argparse import Namespace
from typing import Any

import torch

from pyrobcnn.cli.console import SCORE_NAMES, aligned, format_score
from pyrobcnn.cli.saved import SavedModel
from pyrobcnn.evaluation import scores


def run(args: Namespace) -> None:
    model = SavedModel(args)
    blocks: list[Any] = list(model.blocks(labelled=True))
    prediction = blocks[0].prediction.join([block.prediction for block in blocks])
    y = torch.cat([block.y for block in blocks])
    summary = scores.summary(prediction, y)
    if args.json:
        print(json.dumps(summary | {"rows": len(y), "rows_without_target": model.num_unlabelled}, indent=1))
    else:
        lines = [(SCORE_NAMES[name], format_score(name, value)) for name, value in summary.items()]
        print(aligned([("rows", f"{len(y):,}"), *lines]))
