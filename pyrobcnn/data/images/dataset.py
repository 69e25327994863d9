"""Images as tensors."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from pyrobcnn.data.images.format import ImageFormat
from pyrobcnn.data.images.source import ImageSource
from pyrobcnn.data.names import NameIndex, listing

_CACHE_BYTES = 768 << 20


class ImageDataset(Dataset[torch.Tensor | tuple[torch.Tensor, int]]):
    """With `classes`, (float32 [C, H, W], label) for each labelled image. Without, every image alone.

    Labelled images are kept once decoded, if they all fit in 768 MiB. For one pass, turn `cache` off.
    """

    def __init__(
        self,
        source: ImageSource,
        format: ImageFormat,
        classes: Sequence[str] | None = None,
        *,
        cache: bool = True,
    ) -> None:
        self.source, self.format = source, format
        self._rows = range(len(source)) if classes is None else np.flatnonzero(source.labels >= 0)
        self._labelled = classes is not None
        if classes is not None:
            self.labels = match_labels(source, classes)
        shape = (len(self._rows), format.channels, format.height, format.width)
        keep = cache and self._labelled and 4 * np.prod(shape, dtype=float) <= _CACHE_BYTES
        self._cache = np.empty(shape, np.float32) if keep else None
        self._cached = np.zeros(len(self._rows), bool)
        if source.scale and format.scale and source.scale != format.scale:
            warnings.warn(
                f"The pixels in {source.origin} seem to run to {source.scale:g}, but are scaled like "
                f"the training arrays, where white was {format.scale:g}. If the ranges differ, rescale them.",
                stacklevel=2,
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> torch.Tensor | tuple[torch.Tensor, int]:
        image = torch.from_numpy(self._image(index))
        return (image, int(self.labels[index])) if self._labelled else image

    def _image(self, index: int) -> np.ndarray:
        if self._cache is not None and self._cached[index]:
            return self._cache[index].copy()
        image = self.format.load(self.source, int(self._rows[index]))
        if self._cache is not None:
            self._cache[index], self._cached[index] = image, True
        return image


def match_labels(source: ImageSource, classes: Sequence[str]) -> np.ndarray:
    """The position in `classes` of each labelled image's class."""
    if source.classes is None:
        raise ValueError(
            f"The images in {source.origin} have no labels. Put each class in a subfolder of its own, "
            "or add a 'label' column (Parquet), a 'y' array (.npz), or labels (Python)."
        )
    if len(classes) < 2:
        raise ValueError(
            f"{source.origin} has a single class, {listing(classes)}, so there is nothing to learn. "
            "Add images of another class. In a folder, each subfolder is a class."
        )
    index = NameIndex(classes)
    same = source.classes == list(classes)  # then even two classes of one name are told apart
    codes = [code if same else index.find(name) for code, name in enumerate(source.classes)]
    own = source.labels[source.labels >= 0]
    if unknown := [source.classes[label] for label in np.unique(own) if codes[label] < 0]:
        raise ValueError(
            f"{source.origin} has classes that the model does not: {listing(unknown)}. "
            f"The model's are {listing(classes)}. Rename or remove the others."
        )
    return np.array(codes, dtype=np.int64)[own]
