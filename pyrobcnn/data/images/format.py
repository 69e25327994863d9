"""The shape and scaling in which a model takes its images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from pyrobcnn import checks
from pyrobcnn.data.images.source import ImageSource
from pyrobcnn.data.limits import MAX_SIDE
from pyrobcnn.messages import option

_MAX_DEFAULT_SIDE = 64
_SAMPLE_SIZE = 256
_LUMA = np.array([[0.299], [0.587], [0.114]], dtype=np.float32)


@dataclass(frozen=True)
class ImageFormat:
    """Pixels are scaled so that white is 1, and then standardised by each channel's `mean` and `std`.

    `scale` is the value taken for white in training arrays other than uint8. It is kept so that later
    arrays are scaled alike, whatever range they happen to cover.

    Without a `crop`, an image is stretched to the size. With one, it keeps its proportions: the part that
    is taken is the largest central one of the format's shape, with its sides multiplied by `crop`.
    `interpolation` names one of Pillow's filters.
    """

    channels: int
    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    scale: float | None = None
    crop: float | None = None
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if min(self.channels, self.height, self.width) < 1:
            raise ValueError("An image's size and number of channels must be at least 1.")
        check_side(max(self.height, self.width))
        if not len(self.mean) == len(self.std) == self.channels or min(self.std) <= 0:
            raise ValueError(f"Give a mean and a positive std for each of the {self.channels} channel(s).")
        if self.crop is not None and not 0 < self.crop <= 1:
            raise ValueError(f"crop must be above 0 and at most 1, but is {self.crop}.")
        checks.choice("interpolation", self.interpolation, [each.name.lower() for each in Image.Resampling])

    @classmethod
    def infer(
        cls,
        source: ImageSource,
        *,
        size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> "ImageFormat":
        """Fill in whatever is not given from a fixed sample of the images.

        Args:
            source: The training images.
            size: A side, or (H, W). The default is the median size, scaled down to at most 64 a side.
            channels: The default is the most that an image has.
            mean: One for all channels or one for each, with white at 1.
            std: Likewise.
        """
        sample = source.sample(_SAMPLE_SIZE)
        shapes = np.array([source.pixels(index, _MAX_DEFAULT_SIDE).shape for index in sample])
        if channels is None:
            channels = int(shapes[:, 2].max())
        if isinstance(size, int):
            size = (size, size)
        height, width = size or _typical_size(shapes)
        plain = cls(channels, height, width, (0.0,) * channels, (1.0,) * channels, source.scale)
        if mean is None or std is None:
            sample_mean, sample_std = plain._moments(source, sample)
            mean = sample_mean if mean is None else mean
            std = sample_std if std is None else std
        return replace(plain, mean=_per_channel(mean, channels), std=_per_channel(std, channels))

    def load(self, source: ImageSource, index: int) -> np.ndarray:
        """One image as float32 [C, H, W]."""
        pixels = source.pixels(index, max(self.height, self.width))
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise ValueError(f"{source.names[index]} has pixels that are NaN or infinite. Replace them.")
        found = pixels.shape[2]
        if found != self.channels and {found, self.channels} != {1, 3}:
            raise ValueError(
                f"{source.names[index]} has {found} channel(s), but the model takes {self.channels}. "
                "Only grey and RGB images are converted, so save it with the model's channels."
            )
        image = self._resize(pixels) / np.float32(self._white(source, pixels))
        if found > self.channels:
            image = image @ _LUMA
        image = (image - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)  # grey broadcasts
        return np.ascontiguousarray(image.transpose(2, 0, 1))

    def _white(self, source: ImageSource, pixels: np.ndarray) -> float:
        if pixels.dtype == np.uint8:
            return 255
        if source.scale is None:  # a decoded file
            return 1
        return self.scale or source.scale

    def _resize(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[:2] == (self.height, self.width) and self.crop in (None, 1):
            return pixels.astype(np.float32)
        planes = [Image.fromarray(plane.astype(np.float32)) for plane in pixels.transpose(2, 0, 1)]
        size = (self.width, self.height)
        resampling = Image.Resampling[self.interpolation.upper()]
        box = self._box(*planes[0].size)
        resized = np.dstack([np.asarray(plane.resize(size, resampling, box)) for plane in planes])
        return resized.clip(float(pixels.min()), float(pixels.max()))  # a cubic filter overshoots at edges

    def _box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of the part that is taken from an image of this size."""
        if self.crop is None:
            return 0, 0, width, height
        zoom = self.crop * min(width / self.width, height / self.height)
        left = max(0, (width - zoom * self.width) / 2)
        top = max(0, (height - zoom * self.height) / 2)
        return left, top, width - left, height - top

    def _moments(self, source: ImageSource, sample: Sequence[int]) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation. A constant channel gets 1 for the latter."""
        images = (self.load(source, index).astype(np.float64) for index in sample)
        means, variances = np.stack([(image.mean((1, 2)), image.var((1, 2))) for image in images], axis=1)
        mean = means.mean(0)
        std = np.sqrt(variances.mean(0) + means.var(0))  # the law of total variance
        return mean.tolist(), np.where(std > 1e-6 * np.abs(mean), std, 1.0).tolist()


def check_side(side: int) -> None:
    """Raise if images cannot be resized to that many pixels a side."""
    if side > MAX_SIDE:
        problem = f"Images can be resized to {MAX_SIDE:,} pixels a side, not {side:,}."
        raise ValueError(f"{problem} Lower " + option("image_size") + ".")


def _typical_size(shapes: np.ndarray) -> tuple[int, int]:
    size = np.quantile(shapes[:, :2], 0.5, axis=0, method="lower")
    shrinkage = min(1, _MAX_DEFAULT_SIDE / size.max())
    height, width = np.maximum(1, np.round(size * shrinkage))
    return int(height), int(width)


def _per_channel(value: float | Sequence[float], channels: int) -> tuple[float, ...]:
    values = tuple(np.ravel(value).astype(float).tolist())
    return values * channels if len(values) == 1 else values
