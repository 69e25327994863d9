"""Random changes to training images that leave their labels true, made a batch at a time."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate


@dataclass(frozen=True)
class Augmentation:
    """Mirroring, random crops, and jitter of brightness and contrast."""

    mirror: bool = False  # left to right
    shift: int = 0  # the most pixels by which a crop moves, over a reflection of the image
    jitter: float = 0.0  # the largest change of brightness and of contrast, for standardised images

    def __call__(self, images: Tensor, labels: Tensor, odd: Tensor) -> tuple[Tensor, Tensor]:
        """Augment a batch.

        Args:
            images: [N, C, H, W].
            labels: [N, ...]. Labels for each pixel, [N, H, W], move with their pixels.
            odd: Which images to mirror, bool [N].

        Returns:
            The new images and labels, in the same shapes.
        """
        count, _, height, width = images.shape
        ys = _shifted(count, height, self.shift, images.device)
        xs = _shifted(count, width, self.shift, images.device)
        if self.mirror:
            xs = torch.where(odd[:, None], xs.flip(1), xs)
        rows = torch.arange(count, device=images.device)
        source = (rows[:, None, None], ys[:, :, None], xs[:, None, :])
        images = images.permute(0, 2, 3, 1)[source].permute(0, 3, 1, 2)
        if self.jitter:
            contrast, brightness = images.new_empty(2, count, 1, 1, 1).uniform_(-self.jitter, self.jitter)
            images = images * (1 + contrast) + brightness
        if labels.shape[1:] == (height, width):
            labels = labels[source]
        return images, labels


class Augmented(Dataset[tuple[Tensor, Tensor]]):
    """Each image is mirrored in every other epoch, which shows both sides sooner than chance does."""

    def __init__(self, pairs: Dataset[tuple[Tensor, Tensor]], augmentation: Augmentation) -> None:
        self.pairs = pairs
        self.augmentation = augmentation
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which decides the half of the images that is mirrored."""
        self.epoch = epoch

    def __len__(self) -> int:
        return len(cast(Sized, self.pairs))

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        images, labels = default_collate([self.pairs[row] for row in rows])
        return list(zip(*self.changed(images, labels, torch.tensor(rows)), strict=True))

    def changed(self, images: Tensor, labels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Those rows of `pairs`, augmented on the device that they are on. `fit` calls this itself."""
        odd = (rows.to(images.device) + self.epoch) % 2 == 1
        return self.augmentation(images, labels, odd)


def _shifted(count: int, size: int, shift: int, device: torch.device) -> Tensor:
    """For each row, the positions that a crop along one side reads, reflected at the edges."""
    offsets = torch.randint(2 * shift + 1, (count, 1), device=device)
    positions = offsets + torch.arange(-shift, size - shift, device=device)
    last = size - 1
    return last - (last - positions.abs()).abs()
