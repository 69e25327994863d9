"""A user's table or images, as something that any method can be trained and tested on."""

from argparse import Namespace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from pyrobcnn.cli.console import counted, read_options, say, say_unlabelled
from pyrobcnn.data.images import ImageEncoder, open_images
from pyrobcnn.data.kinds import is_images
from pyrobcnn.data.tables import read_training_table
from pyrobcnn.estimators.images import ImageTask
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS
from pyrobcnn.estimators.scikit import BayesianClassifier, BayesianRegressor
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.inference.ranks import resolve_device


class Problem:
    y: Tensor
    classes: list[str] | None  # None for regression
    metadata: dict[str, object]  # all the preprocessing, to be saved with the model

    def inputs(self, rows: Tensor) -> np.ndarray | Subset:
        raise NotImplementedError

    def train(self, method: str, rows: Tensor) -> Posterior:
        raise NotImplementedError

    def check_method(self, method: str) -> None:
        if self.classes is not None and method not in CLASSIFIER_METHODS:
            raise ValueError(
                f"The method {method} is for regression, but the task is classification. Choose from "
                f"{', '.join(CLASSIFIER_METHODS)}; or, if the target is a quantity, pass --task regression."
            )


class TableProblem(Problem):
    def __init__(self, args: Namespace) -> None:
        if args.arch or args.image_size:
            raise ValueError(f"--arch and --image-size are for images, but {args.data} is a table.")
        table = read_training_table(
            args.data,
            target=args.target,
            task=args.task,
            drop=args.drop,
            categorical=args.categorical,
            options=read_options(args),
        )
        encoder, self.x, self.y = table.encoder, table.x, torch.from_numpy(table.y)
        self.classes = encoder.classes if encoder.task == "classification" else None
        self.metadata = {"table": encoder.to_json()}
        self.options = {"epochs": args.epochs, "random_state": args.seed, "device": args.device}
        rows, columns = counted(len(self.x), "row"), counted(len(encoder.columns), "column")
        say(f"Read {rows}, to predict {encoder.target!r} from {columns}.")
        say_unlabelled(table.num_unlabelled)
        say(
            f"The task is {encoder.task} because {table.task_reason}."
            + ("" if args.task else " --task changes it.")
        )

    def inputs(self, rows: Tensor) -> np.ndarray:
        return self.x[rows.numpy()]

    def train(self, method: str, rows: Tensor) -> Posterior:
        estimator = BayesianRegressor if self.classes is None else BayesianClassifier
        return estimator(method, **self.options).fit(self.inputs(rows), self.y[rows].numpy()).posterior_


class ImageProblem(Problem):
    def __init__(self, args: Namespace) -> None:
        if args.target or args.task == "regression" or args.drop or args.categorical:
            raise ValueError(
                "--target, --task, --drop and --categorical are for tables, "
                f"but {args.data} holds images to classify."
            )
        source = open_images(args.data, split="train")
        if source.classes is None:
            raise ValueError(
                f"The images in {args.data} have no labels. Put each class in a subfolder of its own."
            )
        self.task = ImageTask.of(
            source, args.arch or "lenet", args.image_size, args.seed, args.device, args.epochs
        )
        self.y, self.classes, size = self.task.labels, source.classes, self.task.format
        self.metadata = {"images": ImageEncoder(size, source.classes).to_json()}
        say(f"Read {len(self.y):,} images of {len(self.classes)} classes, at {size.width} × {size.height}.")
        say_unlabelled(source.num_unlabelled)

    def inputs(self, rows: Tensor) -> Subset:
        return self.task.subset(rows)

    def train(self, method: str, rows: Tensor) -> Posterior:
        return self.task.train(method, rows)


def open_problem(args: Namespace) -> Problem:
    resolve_device(args.device)
    return ImageProblem(args) if is_images(args.data) else TableProblem(args)
