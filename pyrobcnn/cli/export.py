"""`pyrobcnn export`."""

from argparse import Namespace

import torch

from pyrobcnn.cli.console import check_output, say
from pyrobcnn.cli.saved import draws_of
from pyrobcnn.messages import rows_notice
from pyrobcnn.prediction.loading import load


def run(args: Namespace) -> None:
    """Write a saved model as an ONNX file, and say what input it takes."""
    check_output(args.out, args.model)
    posterior = load(args.model)
    encoder = posterior.encoder
    if encoder is None:
        raise ValueError(
            f"{args.model} was saved from Python without an encoder, so it does not know a row's shape. "
            "In Python, give it a few: pyrobcnn.load(MODEL).export(FILE, x)."
        )
    example = encoder.example()
    num_samples, seed = draws_of(posterior, args)
    posterior.export(args.out, torch.from_numpy(example), num_samples, seed=seed, level=args.level)
    shape = ", ".join(map(str, example.shape[1:]))
    say(
        f"Saved {args.out}. Its input x is {example.dtype} of shape [rows, {shape}], "
        "made as the file's metadata says under 'inputs'."
    )
    if posterior.holds_rows:
        say(rows_notice(args.out))
