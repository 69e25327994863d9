"""A user's table or images, as something that any method can be trained and tested on."""

from argparse import Namespace
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.utils.data import Subset

from pyrobcnn.cli.console import counted, read_options, say, say_unlabelled
from pyrobcnn.data.images import open_images
from pyrobcnn.data.kinds import is_images
from pyrobcnn.data.names import listing, quote
from pyrobcnn.data.tables import TableEncoder, read_training_table
from pyrobcnn.devices import resolve_device
from pyrobcnn.estimators.images.choice import image_task
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS, GP_METHODS
from pyrobcnn.estimators.tables import series
from pyrobcnn.estimators.tables.design import Design
from pyrobcnn.estimators.tables.drift import timeline_of
from pyrobcnn.estimators.tables.entities import entities_of
from pyrobcnn.estimators.tables.task import TableTask, Trained, draw_seed
from pyrobcnn.estimators.tables.text import inputs_under, with_text_scored
from pyrobcnn.estimators.tables.training import forecasts, train
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.predictor import AnyPrediction, Predictor
from pyrobcnn.training.folds import fold_of_each_row

_MOST_LISTED = 8
_KINDS = {
    "number": "Numbers",
    "date": "Dates",
    "category": "Categories",
    "level": "Levels",
    "key": "Keys of the series",
    "prose": "Free text",
}


class Problem:
    """Labelled data, with the command's settings for training on it."""

    x: Tensor | None = None  # of a table, [N, Q]
    y: Tensor  # [N]
    classes: list[str] | None  # None for regression

    def inputs(self, rows: Tensor) -> Tensor | Subset:
        """The inputs at these positions, as they were read."""
        raise NotImplementedError

    def inputs_for(self, posterior: Predictor, rows: Tensor) -> Tensor | Subset:
        """The inputs at these positions, as a posterior that `train` gave takes them."""
        return self.inputs(rows)

    def train(self, method: str, rows: Tensor) -> Trained:
        """Train by that method on the rows at these positions."""
        raise NotImplementedError

    def predict(self, posterior: Predictor, rows: Tensor) -> AnyPrediction:
        """The prediction of the rows at these positions, by a posterior that `train` gave."""
        return posterior.predict(self.inputs_for(posterior, rows), seed=0)

    def numbers(self, kept: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs of the rows to train on and of those to test on, for a model from another library."""
        return torch.empty(len(kept), 0), torch.empty(len(held), 0)

    def baseline(self, kept: Tensor, held: Tensor, prediction: Prediction) -> Prediction:
        """What that prediction of the `held` rows has to beat, from the `kept` ones."""
        return prediction.ignoring_inputs(self.y[kept])

    @property
    def is_series(self) -> bool:
        """Whether the rows are the steps of series, and so are tested by forecasting."""
        return False

    def splits(self, count: int, seed: int) -> list[tuple[Tensor, Tensor]]:
        """The rows to train on and those to test on: that many fifths in turn."""
        folds = self._folds(seed)
        count = min(count, 1 + max(int(folds.max()), 0))
        return [((folds != fold).nonzero()[:, 0], (folds == fold).nonzero()[:, 0]) for fold in range(count)]

    def split_note(self) -> str:
        """A sentence on how `splits` parts the rows, if that is not at random."""
        return ""

    def _folds(self, seed: int) -> Tensor:
        """The fifth that each row is in, [N], or −1 if it is never held out."""
        raise NotImplementedError

    def check_method(self, method: str) -> None:
        """Refuse a method of regression if the task is classification."""
        if self.classes is not None and method not in CLASSIFIER_METHODS:
            raise ValueError(
                f"The method {method} is for regression, but the task is classification. Choose from "
                f"{', '.join(CLASSIFIER_METHODS)}; or, if the target is a quantity, pass --task regression."
            )


class TableProblem(Problem):
    """A table, read as the command's options say."""

    def __init__(self, args: Namespace) -> None:
        if args.arch or args.image_size or not args.augment:
            raise ValueError(
                f"--arch, --image-size and --no-augment are for images, but {args.data} is a table."
            )
        table = read_training_table(
            args.data,
            target=args.target,
            task=args.task,
            weight=args.weight,
            drop=args.drop,
            categorical=args.categorical,
            group=args.group,
            time=args.time,
            options=read_options(args),
        )
        encoder = table.encoder
        self.classes = encoder.classes if encoder.task == "classification" else None
        if self.classes is not None and args.likelihood != "auto":
            raise ValueError(
                "--likelihood is for regression. If the target is a quantity, pass --task regression."
            )
        if args.kernel and getattr(args, "method", GP_METHODS[0]) not in GP_METHODS:
            raise ValueError(f"--kernel is for a GP. Name one with --method: {', '.join(GP_METHODS)}.")
        seed = draw_seed(args.seed)
        task = TableTask.of(table, seed=seed, device=args.device, progress=True, epochs=args.epochs)
        self.task = replace(task, likelihood=args.likelihood, kernel=args.kernel)
        self._is_series = forecasts("auto", self.task)
        if not self._is_series:
            self.task = self.task.as_table()

        rows = counted(len(table.x), "row")
        columns = counted(len(self.task.encoder.columns), "column")
        say(f"Read {rows}, to predict {encoder.target!r} from {columns}.")
        say(_columns_in_words(self.task.encoder))
        say_unlabelled(table.num_unlabelled)
        hint = "" if args.task else " --task changes it."
        say(f"The task is {encoder.task} because {table.task_reason}.{hint}")

        if args.command == "compare" and self.is_series:  # so that every method gets the same inputs
            self.task = series.dated(self.task)
        self.x = self.task.x
        self.y = self.task.y.flatten()

    @property
    def is_series(self) -> bool:
        return self._is_series

    def splits(self, count: int, seed: int) -> list[tuple[Tensor, Tensor]]:
        """Rows with a time are tested in their latest stretches, each after training on all before it.

        Other rows are dealt as `fit` deals them, with the rows of an entity together.
        """
        if self.is_series:
            return [*series.latest(self.task, count)]
        timeline = timeline_of(self.task)
        if timeline is not None and (stretches := timeline.stretches(count)):
            return stretches
        return super().splits(count, seed)

    def _folds(self, seed: int) -> Tensor:
        entities = entities_of(self.task)
        groups = None if entities is None else entities.groups
        return fold_of_each_row(self.x, self.y, 5, seed, stratify=self.classes is not None, groups=groups)

    def split_note(self) -> str:
        if self.is_series:
            return "Each split forecasts one of the latest stretches of the series, from all before it."
        timeline = timeline_of(self.task)
        if timeline is not None and timeline.stretches(1):
            return f"Each split predicts a late stretch of {quote(timeline.name)} from all before it."
        entities = entities_of(self.task)
        if entities is None:
            return ""
        some = "Some" if (entities.groups < 0).any() else "All"
        return f"{some} values of {entities.name} are held out with all their rows."

    def inputs_for(self, posterior: Predictor, rows: Tensor) -> Tensor:
        return inputs_under(cast(TableEncoder, posterior.encoder), self.task.of_rows(rows))

    def numbers(self, kept: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
        """Levels become their cross-fitted effects, much as the users of trees encode them by the target."""
        own = with_text_scored(self.task.of_rows(kept), is_forecast=self.is_series)
        x_held = inputs_under(own.encoder, self.task.of_rows(held))
        design = Design(own.encoder, own.x, own.y, own.row_weights, embeds=False, dates=not self.is_series)
        return design.cross_fitted(own.seed), design.derived.inputs(x_held)

    def baseline(self, kept: Tensor, held: Tensor, prediction: Prediction) -> Prediction:
        if self.is_series:
            return series.naive(self.task.of_rows(kept).as_series(), self.task.of_rows(held).as_series().x)
        return super().baseline(kept, held, prediction)

    def inputs(self, rows: Tensor) -> Tensor:
        return self.task.x[rows]

    def train(self, method: str, rows: Tensor) -> Trained:
        return train(method, self.task.of_rows(rows))


class ImageProblem(Problem):
    """Images to classify."""

    def __init__(self, args: Namespace) -> None:
        names_columns = args.target or args.drop or args.categorical or args.weight or args.group or args.time
        if names_columns or args.task == "regression" or args.kernel or args.likelihood != "auto":
            raise ValueError(
                "--target, --task, --drop, --categorical, --group, --time, --weight, --kernel and "
                f"--likelihood are for tables, but {args.data} holds images to classify."
            )
        source = open_images(args.data, split="train")
        if source.classes is None:
            raise ValueError(
                f"The images in {args.data} have no labels. Put each class in a subfolder of its own."
            )
        self.task = image_task(
            source,
            args.arch or "auto",
            args.image_size,
            seed=draw_seed(args.seed),
            device=args.device,
            epochs=args.epochs,
            augment=args.augment,
        )
        self.y = self.task.labels
        self.classes = source.classes
        size = self.task.encoder.format
        images = counted(len(self.y), "image")
        say(f"Read {images} of {len(self.classes)} classes, at {size.width} × {size.height}.")
        say_unlabelled(source.num_unlabelled)
        if copies := self.task.num_copies:
            say(
                f"Copies or near copies, which are held out with their originals: {counted(copies, 'image')}."
            )
        self.task.check_labels()

    def inputs(self, rows: Tensor) -> Subset:
        return self.task.subset(rows)

    def train(self, method: str, rows: Tensor) -> Trained:
        return self.task.train(method, rows)

    def predict(self, posterior: Predictor, rows: Tensor) -> AnyPrediction:
        return self.task.predict(posterior, rows)

    def _folds(self, seed: int) -> Tensor:
        """An image and its copies are tested together."""
        return self.task.folds(torch.arange(len(self.y)), 5, seed)


def open_problem(args: Namespace) -> Problem:
    """Check the device, and read the command's data as images or as a table."""
    resolve_device(args.device)
    return ImageProblem(args) if is_images(args.data) else TableProblem(args)


def _columns_in_words(encoder: TableEncoder) -> str:
    """How each column was read, so that an id among the numbers stands out."""
    lists = {
        words: [column.name for column in encoder.columns if column.kind == kind]
        for kind, words in _KINDS.items()
    }
    return " ".join(f"{words}: {listing(names, _MOST_LISTED)}." for words, names in lists.items() if names)
