"""Labelled images with a network for them, and what the two ways of training it share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from pyrobcnn import checks
from pyrobcnn.data.images import ImageDataset, ImageEncoder
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS
from pyrobcnn.estimators.tables.task import Trained
from pyrobcnn.locks import cached_property
from pyrobcnn.prediction.predictor import AnyPrediction, Predictor
from pyrobcnn.progress import progress_bar
from pyrobcnn.training.folds import fold_of_each_row


@dataclass
class ImageTask:
    """Labelled images, and a network for them that each method starts from."""

    dataset: ImageDataset
    encoder: ImageEncoder
    net: nn.Module
    reason: str  # for that network, as a sentence, unless the user named it
    seed: int
    device: str
    epochs: int | None
    augment: bool
    progress: bool

    @property
    def labels(self) -> Tensor:
        """The position of each image's class, [N]."""
        return torch.as_tensor(self.dataset.labels)

    def subset(self, rows: Tensor) -> Subset:
        """The images at these positions, with their labels."""
        return Subset(self.dataset, rows.tolist())

    def folds(self, rows: Tensor, count: int, seed: int) -> Tensor:
        """The fold of each of those rows. Copies share theirs, and a class of one image gets −1."""
        first, groups = self._originals[rows].unique(return_inverse=True)
        return fold_of_each_row(None, self.labels[first], count, seed, stratify=True)[groups]

    def train(self, method: str, rows: Tensor) -> Trained:
        """Train and calibrate the network on those rows. For images, "auto" is "bernoulli"."""
        checks.choice("For images, the method", method, CLASSIFIER_METHODS)
        trained = self._train("bernoulli" if method == "auto" else method, rows)
        trained.posterior.encoder = self.encoder
        return replace(trained, chosen=f"{trained.chosen} {self.reason}".rstrip())

    def predict(self, posterior: Predictor, rows: Tensor) -> AnyPrediction:
        """The prediction of those rows, by a posterior that `train` gave."""
        return posterior.predict(self.subset(rows), seed=0)

    def _train(self, method: str, rows: Tensor) -> Trained:
        raise NotImplementedError

    @cached_property
    def _originals(self) -> Tensor:
        """For each image, the position of the one that it copies, or else its own, [N]."""
        raise NotImplementedError

    def _distinct(self, rows: Tensor) -> Tensor:
        """Those rows, with only the first of each image and its copies."""
        groups, group_of_row = self._originals[rows].unique(return_inverse=True)
        return torch.empty_like(groups).scatter_reduce(0, group_of_row, rows, "amin", include_self=False)

    @torch.no_grad()
    def _map_images(self, name: str, function: Callable[[Tensor], Tensor], at_once: int) -> Tensor:
        """The vectors, [N, F], that `function` makes of all the images, a few at a time."""
        parts = []
        with progress_bar(name, len(self.dataset), shown=self.progress, unit="image", brief=True) as bar:
            for images, _ in DataLoader(self.dataset, at_once, generator=torch.Generator()):
                parts.append(function(images))
                bar.update(len(images))
        return torch.cat(parts)
