"""`pyrobcnn export`."""

from argparse import Namespace

import torch

from pyrobcnn.cli.console import check_output, say
from pyrobcnn.cli.saved import draws_of
from pyrobcnn.messages import rows_notice
from pyrobcnn.prediction.loading import load


def run(args: Namespace) -> None:
    check_output(args.out, args.model)
    posterior = load(args.model)
    if (encoder := posterior.encoder) is None:
        raise ValueError(
            f"{args.model} was saved from Python without an encoder, so it does not know a row's shape. "
            "In Python, give it a few: pyrobcnn.load(MODEL).export(FILE, x)."
        )
    example = torch.from_numpy(encoder.example())
    num_samples, seed = draws_of(posterior, args)
    posterior.export(args.out, example, num_samples, seed=seed, level=args.level)
    say(
        f"Saved {args.out}. Its input x is {encoder.example().dtype} of shape [rows, "
        f"{', '.join(map(str, example.shape[1:]))}], made as the file's metadata says under 'inputs'."
    )
    if posterior.holds_rows:
        say(rows_notice(args.out))
