"""What every collection of images offers."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from pyrobcnn.data.limits import MAX_CLASSES, check_limit
from pyrobcnn.data.names import listing

Label = str | float | None

_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?)(?![a-z])")


class ImageSource(ABC):
    """Images in a fixed order, decoded on request. `labels` index `classes`, with -1 for none."""

    # For arrays whose type does not say which value is white: the likeliest one.
    scale: float | None = None

    def __init__(self, path: Path, classes: list[str], labels: np.ndarray) -> None:
        if not len(labels):
            raise ValueError(f"{path} holds no images. Check the path and the files' formats.")
        check_limit(len(classes), MAX_CLASSES, str(path), "classes", "Check that the labels are classes.")
        self.path, self.labels = path, labels
        self.num_unlabelled = int((labels < 0).sum())
        self.classes = classes if self.num_unlabelled < len(labels) else None

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def name(self, index: int) -> str:
        """What to call an image in the output."""

    @abstractmethod
    def pixels(self, index: int, side: int) -> np.ndarray:
        """[H, W, C]. The source may shrink an image that is much larger than `side`."""


def code_labels(
    path: Path, labels: Sequence[Label], names: Sequence[str] | None
) -> tuple[list[str], np.ndarray]:
    """Classes and indices for stored labels. With `names`, numbers are positions in it."""
    distinct = sorted({label for label in labels if label is not None and label == label and label != ""})
    numbers = [label for label in distinct if not isinstance(label, str)]
    if any(number % 1 for number in numbers):
        raise ValueError(
            f"The labels in {path} are not whole numbers. Images are classified, so give each a class."
        )
    codes: dict[Label, int]
    if names is None or len(numbers) < len(distinct):
        if distinct == [-1] or distinct[:2] == [-1, 0]:  # the usual mark of no label, but not in ±1
            distinct = distinct[1:]
        classes = [label if isinstance(label, str) else str(int(label)) for label in distinct]
        codes = {label: code for code, label in enumerate(distinct)}
    elif numbers and numbers[-1] >= len(names):
        raise ValueError(
            f"{path} has the label {numbers[-1]}, but names {len(names)} classes. Name them all."
        )
    else:
        classes, codes = list(names), {number: int(number) for number in numbers if number >= 0}
    return classes, np.array([codes.get(label, -1) for label in labels], dtype=np.int64)


def split_of(name: str) -> str | None:
    """The split that a word of the name stands for: train, test or val."""
    match = _SPLIT.search(name.lower())
    return "".join(match.groups("")) if match else None


def choose_split(path: Path, found: Collection[str], wanted: str | None, fix: str) -> str:
    """The one split to read, because a model must never be trained or scored on a mixture."""
    if len(found) == 1:
        return next(iter(found))
    if wanted is None or wanted not in found:
        raise ValueError(f"{path} holds the splits {listing(sorted(found))}, which must not be mixed. {fix}")
    warnings.warn(f"{path} holds the splits {listing(sorted(found))}. Only {wanted!r} is read.", stacklevel=2)
    return wanted
