"""Everything that turns images into a model's inputs, and its classes back into labels."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from os import PathLike

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import Dataset

from pyrobcnn.data.images.format import ImageFormat
from pyrobcnn.data.images.reading import Images, open_images
from pyrobcnn.data.images.source import ImageSource
from pyrobcnn.data.names import Label, NameIndex, listing
from pyrobcnn.messages import warn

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
        self.source = source
        self.format = format
        self._labelled = classes is not None
        self._rows = np.flatnonzero(source.labels >= 0) if self._labelled else range(len(source))
        if classes is not None:
            self.labels = _match_labels(source, classes)
        size = 4 * len(self._rows) * format.channels * format.height * format.width
        self._caches = cache and self._labelled and size <= _CACHE_BYTES
        self._cache: dict[int, np.ndarray] = {}
        if source.scale and format.scale and source.scale != format.scale:
            warn(
                f"The pixels in {source.origin} seem to run to {source.scale:g}, but are scaled like "
                f"the training arrays, where white was {format.scale:g}. If the ranges differ, rescale them."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        """What the source calls the image at `index`, such as its file."""
        return self.source.names[int(self._rows[index])]

    def __getitem__(self, index: int) -> torch.Tensor | tuple[torch.Tensor, int]:
        row = int(self._rows[index])
        pixels = self._cache[row] if row in self._cache else self.format.load(self.source, row)
        if self._caches:
            self._cache[row] = pixels
        if not self._labelled:
            return torch.from_numpy(pixels)
        return torch.tensor(pixels), int(self.labels[index])  # a copy, which leaves the cache as it is


def _match_labels(source: ImageSource, classes: Sequence[str]) -> np.ndarray:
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
    unknown = [source.classes[label] for label in np.unique(own) if codes[label] < 0]
    if unknown:
        raise ValueError(
            f"{source.origin} has classes that the model does not: {listing(unknown)}. "
            f"The model's are {listing(classes)}. Rename or remove the others."
        )
    return np.array(codes, dtype=np.int64)[own]


@dataclass(frozen=True)
class ImageEncoder:
    """The preprocessing of images, and the names of their classes. Its fields are saved with a model."""

    format: ImageFormat
    classes: list[str]
    labels: list[Label] = field(default_factory=list)  # the classes, where they were given in Python
    raw_arrays: bool = False  # whether every NumPy array is raw, or only one that the network cannot take

    def takes(self, x: object) -> bool:
        """Whether `x` is raw. A tensor holds pixels that are already standardised."""
        first = x[0] if isinstance(x, list | tuple) and x else x
        if isinstance(x, np.ndarray) or isinstance(first, np.ndarray):
            array = np.asarray(first)
            shape = array.shape[1:] if first is x else array.shape
            fits = shape == (self.format.channels, self.format.height, self.format.width)
            return self.raw_arrays or not (fits and array.dtype.kind == "f")
        return isinstance(first, str | PathLike | Image) or hasattr(x, "iloc")

    @classmethod
    def fit(cls, source: ImageSource, format: ImageFormat | None = None) -> "ImageEncoder":
        """From labelled images. By default the format is the one that suits them."""
        classes = cls.classes_of(source)
        return cls(format or ImageFormat.infer(source), classes, source.own_labels)

    @staticmethod
    def classes_of(source: ImageSource) -> list[str]:
        """The classes of training images. Fewer than two are an error."""
        _match_labels(source, source.classes or [])
        return source.classes or []

    def dataset(self, source: ImageSource, *, labelled: bool, cache: bool = True) -> ImageDataset:
        """The encoded images. With `labelled`, only those that have a label, each with its class index."""
        return ImageDataset(source, self.format, self.classes if labelled else None, cache=cache)

    def described(self) -> dict[str, object]:
        """What a program outside Python needs to make the inputs, and to read the outputs."""
        return {"inputs": asdict(self.format), "classes": self.classes}

    def example(self) -> np.ndarray:
        """Two encoded images, of noise."""
        shape = 2, self.format.channels, self.format.height, self.format.width
        return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)

    def encode(self, images: Images) -> ImageDataset:
        """Each image as float32 [C, H, W], decoded when it is needed."""
        return self.dataset(open_images(images, split="test"), labelled=False)

    @classmethod
    def from_saved(cls, format: Mapping[str, object], **fields: object) -> "ImageEncoder":
        """The inverse of `dataclasses.asdict`."""
        return cls(ImageFormat(**format), **fields)  # type: ignore[arg-type]
