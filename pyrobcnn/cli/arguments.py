"""The commands and their options."""

import argparse
from pathlib import Path

from pyrobcnn import __version__


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="pyrobcnn", description="Models that say how sure they are.")
    top.add_argument("--version", action="version", version=f"pyrobcnn {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train a Bayesian convnet on small digits, and draw its doubt")
    demo.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")
    return top
