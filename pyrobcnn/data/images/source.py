"""A collection of images, and its labels."""

import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pyrobcnn.data.images.decode import Picture, decode
from pyrobcnn.data.limits import MAX_CLASSES, check_limit
from pyrobcnn.data.names import Label, listing
from pyrobcnn.messages import warn

_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?)(?![a-z])")


@dataclass(eq=False, repr=False)
class ImageSource:
    """Images in a fixed order, decoded on request. `labels` index `classes`, with -1 for none."""

    origin: Path | str
    pictures: Sequence[Picture] | np.ndarray
    names: Sequence[str]  # what to call each in the output
    classes: list[str] | None  # None where no image has a label
    labels: np.ndarray
    scale: float | None = None  # for arrays whose type does not say which value is white: the likeliest one
    own_labels: list[Label] = field(default_factory=list)  # the classes, where they were given in Python

    def __post_init__(self) -> None:
        if not len(self):
            raise ValueError(f"{self.origin} holds no images. Check the path and the files' formats.")
        count = len(self.classes or [])
        check_limit(count, MAX_CLASSES, str(self.origin), "classes", "Check that the labels are classes.")
        self.num_unlabelled = int((self.labels < 0).sum())
        if self.num_unlabelled == len(self):
            self.classes = None

    def __len__(self) -> int:
        return len(self.pictures)

    def sample(self, most: int) -> list[int]:
        """The positions of up to that many images, which are chosen at random, but the same each time."""
        return np.random.default_rng(0).choice(len(self), min(len(self), most), replace=False).tolist()

    def pixels(self, index: int, side: int) -> np.ndarray:
        """The image at `index`, as [H, W, C]. One that is much larger than `side` may be shrunk."""
        picture = self.pictures[index]
        name = str(picture) if isinstance(picture, Path) else f"{self.names[index]} in {self.origin}"
        return decode(picture, name, side)


def distinct_labels(labels: Sequence[Label | None]) -> list[Label]:
    """In order, without None, NaN and "", which are no label."""
    return sorted({label for label in labels if label is not None and label == label and label != ""})


def code_labels(
    path: Path, labels: Sequence[Label | None], names: Sequence[str] | None = None
) -> tuple[list[str], np.ndarray]:
    """Turn stored labels into classes.

    Args:
        path: The file or folder, for messages.
        labels: One for each of N images.
        names: The classes' names. With them, a label that is a number is a position among them.

    Returns:
        The classes, and each image's position among them as int64 [N], with -1 for no label.
    """
    distinct = distinct_labels(labels)
    numbers = [label for label in distinct if not isinstance(label, str)]
    if any(number % 1 for number in numbers):
        raise ValueError(f"The labels in {path} are not whole numbers. Give each image a class.")
    codes: dict[Label | None, int]
    if names is None or len(numbers) < len(distinct):
        if distinct == [-1] or distinct[:2] == [-1, 0]:  # the usual mark of no label, but not in ±1
            distinct = distinct[1:]
        classes = [label if isinstance(label, str) else str(int(label)) for label in distinct]
        codes = {label: code for code, label in enumerate(distinct)}
    elif numbers and numbers[-1] >= len(names):
        raise ValueError(f"{path} has the label {numbers[-1]}, but names {len(names)} classes. Name all.")
    else:
        classes = list(names)
        codes = {number: int(number) for number in numbers if number >= 0}
    return classes, np.array([codes.get(label, -1) for label in labels], dtype=np.int64)


def split_of(name: str) -> str | None:
    """The split that a word of the name stands for: train, test or val."""
    match = _SPLIT.search(name.lower())
    return "".join(match.groups("")) if match else None


def choose_split(path: Path, found: Collection[str], wanted: str | None, fix: str) -> str:
    """The one split to read, because a model must never be trained or scored on a mixture.

    Args:
        path: The file or folder, for messages.
        found: The splits that it holds.
        wanted: The one to take if there are several.
        fix: The advice to give if that one is not among them.
    """
    if len(found) == 1:
        return next(iter(found))
    if wanted is None or wanted not in found:
        raise ValueError(f"{path} holds the splits {listing(sorted(found))}, which must not be mixed. {fix}")
    warn(f"{path} holds the splits {listing(sorted(found))}. Only {wanted!r} is read.")
    return wanted


def spool(chunks: Iterable[bytes]) -> np.ndarray:
    """Random access to bytes that come in order, mapped from a temporary file that has no name."""
    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        file.flush()
        return np.asarray(np.memmap(file, mode="r")) if file.tell() else np.zeros(0, np.uint8)
