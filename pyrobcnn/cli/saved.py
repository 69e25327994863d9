"""A saved model with an encoder, run over new data a block at a time."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from pyrobcnn import rows
from pyrobcnn.cli.console import read_options, say, say_unlabelled
from pyrobcnn.data.images import ImageEncoder, open_images
from pyrobcnn.data.kinds import is_images
from pyrobcnn.data.names import NameIndex, listing, quote
from pyrobcnn.data.tables import TableEncoder, stream_table
from pyrobcnn.data.tables.columns import Key
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.prediction.future import Future, future
from pyrobcnn.prediction.loading import load
from pyrobcnn.prediction.novelty import NoveltyWarning, warn_if_novel
from pyrobcnn.prediction.predictor import Predictor
from pyrobcnn.progress import progress_bar

_Batch = tuple[Tensor, Tensor | None, list[str] | None, list[list[str]]]  # as in Block
_FUTURE_ROWS = 2**16  # at a time


class Block(NamedTuple):
    """The prediction of some consecutive rows, with what the file says of them."""

    prediction: ClassPrediction | RegressionPrediction
    x: Tensor  # encoded
    y: Tensor | None
    names: list[str] | None  # of images
    kept: list[list[str]]  # the cells of each column in --keep or --by


def draws_of(posterior: Predictor, args: Namespace) -> tuple[int | None, int]:
    """How many draws a command takes, and their seed."""
    if posterior.conformal is None:
        return args.samples, args.seed
    say("The model is conformalized, so it predicts with the draws that its guarantee rests on.")
    return posterior.conformal.num_samples, posterior.conformal.seed


class SavedModel:
    """The model that a command names, checked against the kind of data that it is given."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.posterior = load(args.model, device=args.device)
        encoder = self.posterior.encoder
        if encoder is None:
            raise ValueError(
                f"{args.model} was saved from Python without an encoder, so it does not say how to read a "
                "file. Use pyrobcnn.load, or train with an estimator or `pyrobcnn fit`."
            )
        self.encoder = encoder
        self._takes_images = isinstance(encoder, ImageEncoder)
        has_data = args.data is not None and (args.data.exists() or str(args.data) == "-")
        if has_data and is_images(args.data) != self._takes_images:
            kind = "images" if self._takes_images else "a table"
            raise ValueError(f"{args.model} was trained on {kind}, which {args.data} is not.")
        flag, columns = _kept_columns(args)
        self.keep = list(dict.fromkeys(columns))
        if self.keep and self._takes_images:
            raise ValueError(f"{flag} is for tables, but {args.model} was trained on images.")
        self._future = None if args.data is not None else self._periods_to_come()
        self.num_unlabelled = 0

    def blocks(self, *, labelled: bool) -> Iterator[Block]:
        """Predict the data a block at a time. With `labelled`, take only the rows that have a target.

        All rows meet the same draws, so a row's result does not depend on its place in the file.
        """
        num_samples, seed = draws_of(self.posterior, self.args)
        predict = partial(self.posterior.predict, seed=seed, joint=True, progress=False)
        novelties = []
        with progress_bar("predict", unit="row", brief=True) as bar:
            batches = self._images(labelled, bar) if self._takes_images else self.table(labelled)
            for x, y, names, kept in batches:
                with warnings.catch_warnings(action="ignore", category=NoveltyWarning):  # one is enough
                    prediction = predict(x, num_samples)
                if prediction.novelty is not None:
                    novelties.append(prediction.novelty)
                prediction.check_finite()
                yield Block(prediction, x, y, names, kept)
                bar.update(len(x))
        if novelties and not self.posterior.expects_novelty:
            warn_if_novel(torch.cat(novelties))
        if labelled:
            say_unlabelled(self.num_unlabelled)

    def table(self, labelled: bool) -> Iterator[_Batch]:
        """The rows of a table, or of --horizon, encoded a chunk at a time."""
        encoder = cast(TableEncoder, self.encoder)
        if self._future is not None:
            yield from _future_batches(self._future, encoder, self.keep)
            return
        options = read_options(self.args)
        chunks = stream_table(self.args.data, encoder, with_target=labelled, keep=self.keep, options=options)
        for chunk in chunks:
            self.num_unlabelled += chunk.num_unlabelled
            y = None if chunk.y is None else torch.from_numpy(chunk.y)
            yield torch.from_numpy(chunk.x), y, None, chunk.kept

    def _periods_to_come(self) -> Future:
        """The rows of --horizon. Each is written with its key and its time, unless they are summed."""
        columns = self.encoder.columns if isinstance(self.encoder, TableEncoder) else []
        if self.args.sum_by is None:
            asked = NameIndex(self.keep)
            self.keep += [column.name for column in columns if asked.find(column.name) == -1]
            return future(self.posterior, self.args.horizon)
        summed_by = NameIndex(self.keep)
        keys = [column.name for column in columns if isinstance(column, Key) and column.identifies]
        mixes_series = any(summed_by.find(name) == -1 for name in keys)
        return future(self.posterior, self.args.horizon, together=mixes_series)

    def _images(self, labelled: bool, bar: tqdm) -> Iterator[_Batch]:
        source = open_images(self.args.data, split="test")
        dataset = cast(ImageEncoder, self.encoder).dataset(source, labelled=labelled, cache=False)
        bar.total = len(dataset)
        self.num_unlabelled = source.num_unlabelled
        first = 0
        for batch in DataLoader(dataset, batch_size=128):
            if labelled:
                yield batch[0], batch[1], None, []
            else:
                yield batch, None, list(source.names[first : first + len(batch)]), []
                first += len(batch)


def _kept_columns(args: Namespace) -> tuple[str, list[str]]:
    """The option that asks for the cells of some columns, and those columns."""
    if args.command == "evaluate":
        return "--by", args.by
    return ("--keep", args.keep) if args.sum_by is None else ("--sum-by", args.sum_by)


def _future_batches(ahead: Future, encoder: TableEncoder, keep: list[str]) -> Iterator[_Batch]:
    texts = ahead.texts(encoder)
    names = [*texts]
    found = [NameIndex(names).find(name) for name in keep]
    if -1 in found:
        raise ValueError(
            f"The rows of --horizon have no column {quote(keep[found.index(-1)])}, only {listing(names)}."
        )
    for some in rows.slices(len(ahead.x), _FUTURE_ROWS):
        yield torch.from_numpy(ahead.x[some]), None, None, [texts[names[at]][some] for at in found]
