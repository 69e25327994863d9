"""Labelled images with a network for them, and what the two ways of training it share."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from pyrobcnn import checks
from pyrobcnn.data.images import ImageDataset, ImageEncoder
from pyrobcnn.data.images.copies import originals
from pyrobcnn.data.names import listing
from pyrobcnn.estimators.images.out_of_fold import Fold
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS
from pyrobcnn.estimators.tables.task import Trained
from pyrobcnn.locks import cached_property
from pyrobcnn.messages import warn
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.predictor import AnyPrediction, Predictor
from pyrobcnn.progress import progress_bar
from pyrobcnn.training.folds import fold_of_each_row

_NUM_FOLDS = 5
_MOST_SCORED = 1000  # images in a fold, which are plenty for one temperature


class Scan(NamedTuple):
    """What one pass over all N images finds."""

    vectors: Tensor  # [N, F], which lie close together for copies
    digests: list[int]  # of the pixels


@dataclass
class ImageTask:
    """Labelled images, and a network for them that each method starts from."""

    copy_tolerance: ClassVar[float]  # as `originals` takes it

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

    @property
    def num_copies(self) -> int:
        """How many of the images repeat an earlier one of their class, exactly or nearly."""
        return len(self._originals) - len(self._originals.unique())

    def check_labels(self) -> None:
        """Warn of classes that have too few images, and of identical images in different classes."""
        classes = self.encoder.classes
        counts = self.labels[self._originals.unique()].bincount(minlength=len(classes)).tolist()
        if few := [name for name, count in zip(classes, counts, strict=True) if count < _NUM_FOLDS]:
            lone = " A class of one image is never held out, so the scores leave it out." * (1 in counts)
            warn(
                f"Some classes have under {_NUM_FOLDS} different images, too few to learn or to check well: "
                f"{listing(few)}. Add images of them.{lone}"
            )
        alike: dict[int, dict[int, int]] = defaultdict(dict)  # for each digest, a row of each label
        for row, (digest, label) in enumerate(zip(self._scan.digests, self.labels.tolist(), strict=True)):
            alike[digest].setdefault(label, row)
        if clashes := [rows.values() for rows in alike.values() if len(rows) > 1]:
            names = listing([self.dataset.name(row) for row in clashes[0]])
            others = f" So do {len(clashes) - 1:,} more sets of images." * (len(clashes) > 1)
            warn(f"These images are identical, but have different labels: {names}.{others} Keep one of each.")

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

    def _trained_folds(
        self, rows: Tensor, train: Callable[[Tensor], Posterior], inputs: Callable[[Tensor], Tensor]
    ) -> list[Fold]:
        """Train without each fifth of those rows in turn. Both functions take the positions of images."""
        fold_of_row = self.folds(rows, _NUM_FOLDS, self.seed)
        used = fold_of_row[fold_of_row >= 0].unique()
        folds = []
        with progress_bar("folds", len(used), shown=self.progress, unit="fit", brief=True) as bar:
            for fold in used:
                held = self._thinned(self._distinct(rows[fold_of_row == fold]), _MOST_SCORED)
                folds.append(Fold(train(rows[fold_of_row != fold]), inputs(held), self.labels[held]))
                bar.update()
        return folds

    def _thinned(self, rows: Tensor, most: int) -> Tensor:
        return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(self.seed))[:most]]

    @cached_property
    def _scan(self) -> Scan:
        raise NotImplementedError

    @cached_property
    def _originals(self) -> Tensor:
        """For each image, the position of the one that it copies, or else its own, [N]."""
        return originals(self._scan.vectors, self.labels, self.copy_tolerance)

    def _distinct(self, rows: Tensor) -> Tensor:
        """Those rows, with only the first of each image and its copies."""
        groups, group_of_row = self._originals[rows].unique(return_inverse=True)
        return torch.empty_like(groups).scatter_reduce(0, group_of_row, rows, "amin", include_self=False)

    @torch.no_grad()
    def _scanned(self, name: str, function: Callable[[Tensor], Tensor], at_once: int) -> Scan:
        """With the vectors that `function` makes of the images, a few at a time."""
        parts = []
        digests = []
        with progress_bar(name, len(self.dataset), shown=self.progress, unit="image", brief=True) as bar:
            for images, _ in DataLoader(self.dataset, at_once, generator=torch.Generator()):
                parts.append(function(images))
                digests += [hash(image.tobytes()) for image in images.numpy()]
                bar.update(len(images))
        return Scan(torch.cat(parts), digests)
