"""A convnet that learns CIFAR-10 in a few epochs, after Keller Jordan's speed runs (arXiv 2404.00498)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrobcnn.models.networks.convnet import ConvNet

_RIDGE = 5e-4  # keeps whitening from blowing up the directions in which patches hardly vary


class FastNet(ConvNet):
    """A fixed whitening of 2 × 2 patches, three `blocks` of two convolutions, and a dense `head`.

    Call `whiten` before training, and train with `pyrobcnn.Muon`.

    Args:
        input_shape: An image's (channels, height, width), of at least 8 × 8 pixels.
        num_classes: The number of logits.
        widths: The channels of each block.
    """

    whitening: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] = (3, 32, 32),
        num_classes: int = 10,
        *,
        widths: Sequence[int] = (64, 256, 256),
    ) -> None:
        super().__init__(input_shape, num_classes, widths, depth=3)
        self.require_size(8)
        patch = 4 * input_shape[0]
        self.register_buffer("whitening", _with_negatives(torch.eye(patch)))
        self.blocks = nn.Sequential(*(_block(*pair) for pair in pairwise([2 * patch, *widths])))
        self.head = nn.Linear(widths[-1], num_classes, bias=False)
        nn.init.normal_(self.head.weight, std=1 / widths[-1])

    def whiten(self, images: Tensor) -> Self:
        """Fit the first layer to standardised training images.

        Args:
            images: A few thousand are plenty, as [N, channels, height, width].

        Returns:
            This network.
        """
        if list(images.shape[1:2]) != self.input_shape[:1] or images.ndim != 4:
            raise ValueError(f"images must have shape [rows, *{self.input_shape}], not {list(images.shape)}.")
        patches = F.unfold(images.to(self.whitening), 2).transpose(0, 1).flatten(1)
        variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (directions / (variances.clamp_min(0) + _RIDGE).sqrt()).T
        self.whitening.copy_(_with_negatives(filters))
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Map images, [N, *input_shape], to logits, [N, num_classes]."""
        # Below 16 pixels, three poolings would leave nothing of the 2 × 2 convolution's smaller output.
        h = F.conv2d(x, self.whitening, padding=int(min(self.input_shape[1:]) < 16))
        return self.head(self.blocks(F.gelu(h)).amax((2, 3)))


def _with_negatives(filters: Tensor) -> Tensor:
    """Both signs of each filter, so that the GELU after them loses nothing."""
    return torch.cat([filters, -filters]).unflatten(1, (-1, 2, 2))


def _block(inputs: int, outputs: int) -> nn.Sequential:
    first = _conv(inputs, outputs)
    second = _conv(outputs, outputs)
    return nn.Sequential(first, nn.MaxPool2d(2), _norm(outputs), nn.GELU(), second, _norm(outputs), nn.GELU())


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight.detach()[:inputs])
    return conv


def _norm(channels: int) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(channels)
    norm.weight.requires_grad_(False)
    return norm
