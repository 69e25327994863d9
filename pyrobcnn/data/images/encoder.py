"""Everything that turns images into a model's inputs, and its classes back into labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from pyrobcnn.data.images.dataset import ImageDataset, match_labels
from pyrobcnn.data.images.format import ImageFormat
from pyrobcnn.data.images.reading import Images, open_images
from pyrobcnn.data.images.source import ImageSource
from pyrobcnn.data.names import Label
from pyrobcnn.data.saved import restore


@dataclass(frozen=True)
class ImageEncoder:
    format: ImageFormat
    classes: list[str]
    labels: list[Label] = field(default_factory=list)  # the classes, where they were given in Python

    @classmethod
    def fit(cls, source: ImageSource, format: ImageFormat | None = None) -> "ImageEncoder":
        """From labelled images. By default the format is the one that suits them."""
        match_labels(source, source.classes or [])
        return cls(format or ImageFormat.infer(source), source.classes or [], source.own_labels)

    def dataset(self, source: ImageSource, *, labelled: bool, cache: bool = True) -> ImageDataset:
        return ImageDataset(source, self.format, self.classes if labelled else None, cache=cache)

    def encode(self, images: Images) -> ImageDataset:
        """Each image as float32 [C, H, W], decoded when it is needed."""
        return self.dataset(open_images(images, split="test"), labelled=False)

    def decode(self, indices: ArrayLike) -> np.ndarray:
        """The user's labels for class indices."""
        return np.array(self.labels or self.classes)[np.asarray(indices)]

    def to_json(self) -> dict[str, object]:
        return {"format": self.format.to_json(), "classes": self.classes, "labels": self.labels}

    @classmethod
    def from_json(cls, saved: Mapping[str, object]) -> "ImageEncoder":
        return restore(lambda format, **rest: cls(ImageFormat.from_json(format), **rest), saved)
