"""`pyrobcnn fit`."""

from argparse import Namespace

import torch

from pyrobcnn.cli.console import check_output, say
from pyrobcnn.cli.problems import open_problem


def run(args: Namespace) -> None:
    check_output(args.out, args.data)
    problem = open_problem(args)
    problem.check_method(args.method)
    posterior = problem.train(args.method, torch.arange(len(problem.y)))
    posterior.metadata = problem.metadata
    posterior.save(args.out)
    say(f"Saved {args.out}")
