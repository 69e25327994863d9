"""The commands and their options."""

import argparse
from collections.abc import Callable
from pathlib import Path

from pyrobcnn import __version__
from pyrobcnn.estimators.methods import GP_METHODS, KERNELS, LIKELIHOODS, NETWORK_METHODS, REGRESSOR_METHODS

_DATA = (
    "a table, as CSV, TSV, .csv.gz, .xlsx or Parquet, or - for standard input; or images, as a folder "
    "with a subfolder for each class, an .npz file, or Parquet in the Hugging Face layout"
)
_METHODS = f"networks: {', '.join(NETWORK_METHODS)}; GPs, for regression: {', '.join(GP_METHODS)}, series"


def parser() -> argparse.ArgumentParser:
    """The parser of every command. It names the one that was chosen in `command`."""
    top = argparse.ArgumentParser(prog="pyrobcnn", description="Models that say how sure they are.")
    top.add_argument("--version", action="version", version=f"pyrobcnn {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, example, add_options) in _COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        epilog = f"example: pyrobcnn {name} {example}".rstrip()
        add_options(commands.add_parser(name, help=summary, description=sentence, epilog=epilog))
    return top


def _demo(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")


def _fit(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", type=Path, required=True, metavar="MODEL", help="the model file to write")
    command.add_argument(
        "--method", choices=REGRESSOR_METHODS, default="auto", metavar="M", help=f"auto (default); {_METHODS}"
    )
    _training(command)


def _predict(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", type=Path, metavar="FILE.csv", help="default: standard output")
    command.add_argument(
        "--level", type=_level, default=0.95, help="of the interval from lower to upper (default: 0.95)"
    )
    _predicting(command, needs_data=False)
    _columns(command, "--keep", "copy these columns of a table to the output, as text")
    command.add_argument(
        "--horizon", type=_whole(1), metavar="H", help="in place of DATA: the next H periods of each series"
    )
    command.add_argument(
        "--sum-by",
        nargs="*",
        action="extend",
        metavar="COLUMN",
        help="write the total of the rows that agree in these columns or, with none, of all the rows",
    )
    command.add_argument(
        "--explain", action="store_true", help="add a base, and each column's share in the prediction"
    )


def _evaluate(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print the scores as JSON")
    command.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="also score each group of rows that agree in this column; repeat it for several",
    )
    _predicting(command)


def _export(command: argparse.ArgumentParser) -> None:
    _drawing(command)
    command.add_argument("--out", type=Path, required=True, metavar="FILE.onnx", help="the file to write")
    command.add_argument(
        "--level", type=_level, help="add the outputs lower and upper, or a conformal in_set, at this level"
    )
    _seed(command)


def _compare(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--out", type=Path, default=Path("comparison"), metavar="DIR", help="default: comparison"
    )
    command.add_argument(
        "--methods", nargs="+", choices=REGRESSOR_METHODS, metavar="M", help=f"auto; {_METHODS}"
    )
    command.add_argument(
        "--splits",
        type=int,
        choices=range(1, 6),
        metavar="1..5",
        help="how many fifths of the data to test on in turn (default: 3 for a table, 1 for images)",
    )
    _training(command)


# Each command's summary, the arguments of an example, and what adds its options.
_COMMANDS = {
    "demo": ("train a Bayesian convnet on small digits, and draw its doubt", "", _demo),
    "fit": ("train a model on a table or on images", "houses.csv --target price --out houses.model", _fit),
    "predict": ("write a prediction and its uncertainty for each row", "houses.model new.csv", _predict),
    "evaluate": ("score a model on labelled data", "houses.model test.csv", _evaluate),
    "export": (
        "write a model, with its uncertainty, as an ONNX file",
        "houses.model --out houses.onnx",
        _export,
    ),
    "compare": ("rank several methods on the same splits, and write a report", "houses.csv", _compare),
}


def _training(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", type=Path, metavar="DATA", help=_DATA)
    command.add_argument(
        "--epochs", type=_whole(1), metavar="N", help="default: suits the method and the data"
    )
    _running(command)
    tables = _table_options(command)
    tables.add_argument("--target", metavar="COLUMN", help="the column to predict (default: the last)")
    tables.add_argument(
        "--task", choices=("regression", "classification"), help="default: inferred from the target"
    )
    _columns(tables, "--drop", "leave these columns out, such as identifiers")
    _columns(tables, "--categorical", "read these columns as categories, whatever they look like")
    _columns(
        tables, "--group", "the columns that name a customer, say, or one of many series (default: found)"
    )
    tables.add_argument("--time", metavar="COLUMN", help="the rows' time (default: a column of dates)")
    tables.add_argument("--weight", metavar="COLUMN", help="how much each row counts in training")
    tables.add_argument(
        "--likelihood",
        choices=LIKELIHOODS,
        default="auto",
        metavar="NAME",
        help=f"for regression: {', '.join(LIKELIHOODS)}",
    )
    tables.add_argument("--kernel", choices=KERNELS, metavar="NAME", help=f"of a GP: {', '.join(KERNELS)}")
    images = command.add_argument_group("images")
    images.add_argument(
        "--arch",
        help="auto (default); dinov2, which is pretrained and frozen; lenet, fast, nin, dsn or mlp, from "
        "scratch; or a backbone to fine-tune, such as timm/resnet18.a1_in1k",
    )
    images.add_argument(
        "--image-size", type=_whole(4), metavar="PIXELS", help="resize to a square of this side"
    )
    images.add_argument(
        "--no-augment",
        dest="augment",
        action="store_false",
        help="don't shift or mirror the training images, if position, or left and right, decides the class",
    )


def _drawing(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", type=Path, metavar="MODEL", help="a file from `pyrobcnn fit`")
    command.add_argument(
        "--samples",
        type=_whole(1),
        metavar="T",
        help="draws to average (default: 100, or 15 for a table's default networks)",
    )


def _predicting(command: argparse.ArgumentParser, *, needs_data: bool = True) -> None:
    _drawing(command)
    data = command.add_argument("data", type=Path, metavar="DATA" if needs_data else "[DATA]", help=_DATA)
    data.required = needs_data  # with nargs="?", argparse would not take it after an option
    _running(command)
    _table_options(command)


def _seed(command: argparse.ArgumentParser) -> None:
    command.add_argument("--seed", type=_whole(0), default=0, metavar="S", help="default: 0")


def _running(command: argparse.ArgumentParser) -> None:
    _seed(command)
    command.add_argument("--device", default="auto", help="auto (default), cpu, cuda, cuda:1, ...")


def _table_options(command: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = command.add_argument_group(
        "tables", "How a file is written is detected. A message says when to give these."
    )
    group.add_argument("--delimiter", metavar="CHAR", help="between cells; 'tab' names the tab")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma")
    group.add_argument("--encoding", metavar="NAME", help="such as utf-8 or cp1252")
    order = group.add_mutually_exclusive_group()
    order.add_argument("--day-first", action="store_true", default=None, help="01/02/2024 is in February")
    order.add_argument(
        "--month-first", dest="day_first", action="store_false", default=None, help="it is in January"
    )
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row names the columns; if not, they are named 1, 2, 3...",
    )
    return group


def _columns(group: argparse._ActionsContainer, flag: str, summary: str) -> None:
    group.add_argument(flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=summary)


def _whole(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) < 2**32:
            raise argparse.ArgumentTypeError(f"must be a whole number from {minimum} up, not {text!r}")
        return int(text)

    return parse


def _level(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must lie between 0 and 1, such as 0.9, not {text!r}")
