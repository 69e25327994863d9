"""A user's table or images, as something that any method can be trained and tested on."""

from argparse import Namespace

import numpy as np
import torch
from sklearn.utils import check_random_state
from torch import Tensor
from torch.utils.data import Subset

from pyrobcnn.cli.console import counted, read_options, say, say_unlabelled
from pyrobcnn.data.images import open_images
from pyrobcnn.data.kinds import is_images
from pyrobcnn.data.tables import read_training_table
from pyrobcnn.devices import resolve_device
from pyrobcnn.estimators.images.task import ImageTask
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS, GP_METHODS
from pyrobcnn.estimators.tables import series
from pyrobcnn.estimators.tables.task import TableTask, Trained
from pyrobcnn.estimators.tables.training import train
from pyrobcnn.training.folds import fold_of_each_row


class Problem:
    x: Tensor | None = None  # of a table
    y: Tensor
    classes: list[str] | None  # None for regression

    def inputs(self, rows: Tensor) -> Tensor | Subset:
        raise NotImplementedError

    def train(self, method: str, rows: Tensor) -> Trained:
        raise NotImplementedError

    @property
    def is_series(self) -> bool:
        return False

    def splits(self, count: int, seed: int) -> list[tuple[Tensor, Tensor]]:
        """The rows to train on and those to test on: that many fifths in turn."""
        folds = fold_of_each_row(self.x, self.y, 5, seed, stratify=self.classes is not None)
        return [((folds != fold).nonzero()[:, 0], (folds == fold).nonzero()[:, 0]) for fold in range(count)]

    def check_method(self, method: str) -> None:
        if self.classes is not None and method not in CLASSIFIER_METHODS:
            raise ValueError(
                f"The method {method} is for regression, but the task is classification. Choose from "
                f"{', '.join(CLASSIFIER_METHODS)}; or, if the target is a quantity, pass --task regression."
            )


class TableProblem(Problem):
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
            options=read_options(args),
        )
        encoder, self.x, self.y = table.encoder, torch.from_numpy(table.x), torch.from_numpy(table.y)
        self.classes, self.table = encoder.classes if encoder.task == "classification" else None, table
        if self.classes is not None and args.likelihood != "auto":
            raise ValueError(
                "--likelihood is for regression. If the target is a quantity, pass --task regression."
            )
        if args.kernel and getattr(args, "method", GP_METHODS[0]) not in GP_METHODS:
            raise ValueError(f"--kernel is for a GP. Name one with --method: {', '.join(GP_METHODS)}.")
        self.task = TableTask(
            encoder=encoder,
            x=self.x,
            y=self.y[:, None] if self.classes is None else self.y,
            weights=None if table.weights is None else torch.from_numpy(table.weights),
            places=np.array(table.places),
            seed=int(
                check_random_state(args.seed).randint(2**31 - 1)
            ),  # as an estimator's random_state gives
            device=args.device,
            progress=True,
            epochs=args.epochs,
            likelihood=args.likelihood,
            kernel=args.kernel,
        )
        rows, columns = counted(len(self.x), "row"), counted(len(encoder.columns), "column")
        say(f"Read {rows}, to predict {encoder.target!r} from {columns}.")
        say_unlabelled(table.num_unlabelled)
        say(
            f"The task is {encoder.task} because {table.task_reason}."
            + ("" if args.task else " --task changes it.")
        )
        if args.command == "compare" and self.is_series:  # so that every method gets the same inputs
            self.task = series.dated(self.task)
            self.x = self.task.x
            self.y = self.task.y[:, 0]

    @property
    def is_series(self) -> bool:
        return series.suits(self.task)

    def splits(self, count: int, seed: int) -> list[tuple[Tensor, Tensor]]:
        """A series is tested on its latest stretches, each after training on all that came before."""
        return series.latest(self.task, count) if self.is_series else super().splits(count, seed)

    def inputs(self, rows: Tensor) -> Tensor:
        return self.task.x[rows]

    def train(self, method: str, rows: Tensor) -> Trained:
        return train(method, self.task.of_rows(rows))


class ImageProblem(Problem):
    def __init__(self, args: Namespace) -> None:
        if (
            args.target
            or args.task == "regression"
            or args.drop
            or args.categorical
            or args.weight
            or args.kernel
            or args.likelihood != "auto"
        ):
            raise ValueError(
                "--target, --task, --drop, --categorical, --weight, --kernel and --likelihood are for "
                f"tables, but {args.data} holds images to classify."
            )
        source = open_images(args.data, split="train")
        if source.classes is None:
            raise ValueError(
                f"The images in {args.data} have no labels. Put each class in a subfolder of its own."
            )
        self.task = ImageTask.of(
            source,
            args.arch or "lenet",
            args.image_size,
            seed=args.seed,
            device=args.device,
            epochs=args.epochs,
            augment=args.augment,
        )
        self.y, self.classes, size = self.task.labels, source.classes, self.task.encoder.format
        say(
            f"Read {counted(len(self.y), 'image')} of {len(self.classes)} classes, at "
            f"{size.width} × {size.height}."
        )
        say_unlabelled(source.num_unlabelled)

    def inputs(self, rows: Tensor) -> Subset:
        return self.task.subset(rows)

    def train(self, method: str, rows: Tensor) -> Trained:
        return self.task.train(method, rows)


def open_problem(args: Namespace) -> Problem:
    resolve_device(args.device)
    return ImageProblem(args) if is_images(args.data) else TableProblem(args)
