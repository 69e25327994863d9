"""A small U-Net (Ronneberger, Fischer and Brox), for a class at each pixel."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrobcnn import checks


class UNet(nn.Module):
    """Maps images [N, channels, H, W] of any size to logits [N, classes, H, W].

    `down.<i>` and `up.<i>` are the two convolutions of level i, and `head` is a 1 × 1 convolution. Bayesian
    SegNet found masks on the middle levels best: `BernoulliGuide(model, 0.3, layers=net.middle, on="input")`.

    Args:
        num_channels: The channels of an image.
        num_classes: The logits at each pixel.
        widths: The channels of each level, which has half the resolution of the one before.
    """

    def __init__(
        self, num_channels: int, num_classes: int, *, widths: Sequence[int] = (16, 32, 64, 128, 128)
    ) -> None:
        super().__init__()
        if len(widths) < 2:
            raise ValueError(f"A UNet needs at least two widths, one for each level, but got {len(widths)}.")
        self.num_channels = checks.count("num_channels", num_channels)
        self.widths = [checks.count("each width", width) for width in widths]
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([num_channels, *widths]))
        self.up = nn.ModuleList(_block(own + below, own) for own, below in pairwise(widths))
        self.head = nn.Conv2d(widths[0], checks.count("num_classes", num_classes), 1)

    @property
    def middle(self) -> list[str]:
        """The first convolution of each block in the coarser half of the levels."""
        first = len(self.widths) // 2
        down = [f"down.{level}.0" for level in range(first, len(self.down))]
        up = [f"up.{level}.0" for level in range(first - 1, len(self.up))]
        return down + up

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2, ceil_mode=True)))
        h = skips.pop()
        for block in reversed(self.up):
            skip = skips.pop()
            h = block(torch.cat([skip, F.interpolate(h, skip.shape[2:])], 1))
        return self.head(h)

    def settings(self) -> dict[str, object]:
        """The arguments that rebuild this network."""
        return {
            "num_channels": self.num_channels,
            "num_classes": self.head.out_channels,
            "widths": self.widths,
        }


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*_convolution(inputs, outputs), *_convolution(outputs, outputs))


def _convolution(inputs: int, outputs: int) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
