"""A model from `pyrobcnn fit`, run over new data a block at a time."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from pyrobcnn.cli.console import read_options, say_unlabelled
from pyrobcnn.data.images import ImageEncoder, open_images
from pyrobcnn.data.kinds import is_images
from pyrobcnn.data.tables import TableEncoder, stream_table
from pyrobcnn.inference.loading import load
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction

_Batch = tuple[Tensor, Tensor | None, list[str] | None, list[list[str]]]  # inputs, then as in Block


class Block(NamedTuple):
    prediction: ClassPrediction | RegressionPrediction
    y: Tensor | None
    names: list[str] | None  # of images
    kept: list[list[str]]  # the cells of each column in --keep


class SavedModel:
    def __init__(self, args: Namespace) -> None:
        self.args, self.posterior = args, load(args.model, device=args.device)
        metadata = cast(dict[str, dict[str, object]], self.posterior.metadata)
        self.takes_images = "images" in metadata
        if not self.takes_images and "table" not in metadata:
            raise ValueError(
                f"{args.model} was saved from Python, so it does not say how to read a file. "
                "Use pyrobcnn.load, or train with `pyrobcnn fit`."
            )
        if (args.data.exists() or str(args.data) == "-") and is_images(args.data) != self.takes_images:
            kind = "images" if self.takes_images else "a table"
            raise ValueError(f"{args.model} was trained on {kind}, which {args.data} is not.")
        self.keep: list[str] = list(dict.fromkeys(getattr(args, "keep", [])))
        if self.keep and self.takes_images:
            raise ValueError(f"--keep is for tables, but {args.model} was trained on images.")
        self.classes: list[str] | None
        if self.takes_images:
            self.images = ImageEncoder.from_json(metadata["images"])
            self.classes = self.images.classes
        else:
            self.table = TableEncoder.from_json(metadata["table"])
            self.classes = self.table.classes if self.table.task == "classification" else None
        self.num_unlabelled = 0

    def blocks(self, *, labelled: bool) -> Iterator[Block]:
        """All rows meet the same draws, so a row's result does not depend on its place in the file."""
        predict = partial(self.posterior.predict, seed=self.args.seed, joint=True, progress=False)
        with tqdm(desc="predict", unit="row", delay=2) as bar:
            batches = self._images(labelled, bar) if self.takes_images else self._table(labelled)
            for x, y, names, kept in batches:
                yield Block(predict(x, self.args.samples), y, names, kept)
                bar.update(len(x))
        if labelled:
            say_unlabelled(self.num_unlabelled)

    def _table(self, labelled: bool) -> Iterator[_Batch]:
        for chunk in stream_table(
            self.args.data, self.table, with_target=labelled, keep=self.keep, options=read_options(self.args)
        ):
            self.num_unlabelled += chunk.num_unlabelled
            yield (
                torch.from_numpy(chunk.x),
                None if chunk.y is None else torch.from_numpy(chunk.y),
                None,
                chunk.kept,
            )

    def _images(self, labelled: bool, bar: tqdm) -> Iterator[_Batch]:
        source = open_images(self.args.data, split="test")
        dataset = self.images.dataset(source, labelled=labelled, cache=False)
        bar.total, self.num_unlabelled, first = len(dataset), source.num_unlabelled, 0
        for batch in DataLoader(dataset, batch_size=128):
            if labelled:
                yield batch[0], batch[1], None, []
            else:
                yield batch, None, list(source.names[first : first + len(batch)]), []
                first += len(batch)
