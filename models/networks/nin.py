"""Network in Network (Lin, Chen and Yan), and its deeply supervised form (Lee and others)."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from pyrobcnn.models.networks.convnet import ConvNet
from pyrobcnn.passes.outputs import WithCompanions

_WIDTHS = (192, 160, 96, 192, 192, 192, 192, 192)


class _Trunk(ConvNet):
    """Three blocks. Block i is the convolution `conv<i>`, then the 1 × 1 convolutions of `mlp<i>`."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, widths: Sequence[int]) -> None:
        super().__init__(input_shape, num_classes, widths, depth=8)
        self.require_size(4)
        sizes = [input_shape[0], *widths, num_classes]
        self.conv1, self.mlp1 = _block(sizes[0:4], 5)
        self.conv2, self.mlp2 = _block(sizes[3:7], 5)
        self.conv3, self.mlp3 = _block(sizes[6:10], 3)

    def _trunk(self, x: Tensor, second_pool: Callable[..., Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A map of scores for each class, and the output of each block's first convolution."""
        first = self.conv1(x)
        h = F.max_pool2d(F.relu(self.mlp1(first)), 3, 2, ceil_mode=True)
        second = self.conv2(h)
        h = second_pool(F.relu(self.mlp2(second)), 3, 2, ceil_mode=True)
        third = self.conv3(h)
        return self.mlp3(third), (first, second, third)


class NIN(_Trunk):
    """Three blocks of a convolution and two 1 × 1 convolutions, averaged over the image into logits.

    The talk masks it with `BernoulliGuide(model, layers=["conv2", "conv3"], on="input")`.

    Args:
        input_shape: An image's (channels, height, width).
        num_classes: The channels of the last convolution.
        widths: The channels of the eight convolutions before it.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = (3, 32, 32),
        num_classes: int = 10,
        *,
        widths: Sequence[int] = _WIDTHS,
    ) -> None:
        super().__init__(input_shape, num_classes, widths)
        nn.init.ones_(self.mlp3[-1].get_parameter("bias"))  # so that the last ReLU silences no class

    def forward(self, x: Tensor) -> Tensor:
        """Map images, [N, *input_shape], to logits, [N, num_classes]."""
        maps, _ = self._trunk(x, F.avg_pool2d)
        return F.relu(maps).mean((2, 3))


class DSN(_Trunk):
    """NIN's trunk with three linear companion `heads`, for `likelihood="hinge"`. Mask it as NIN.

    In training mode it returns the heads' scores too, for as long as `supervise` is true.

    Args:
        input_shape: An image's (channels, height, width).
        num_classes: The channels of the last convolution, and the width of each head.
        widths: The channels of the eight convolutions before it.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = (3, 32, 32),
        num_classes: int = 10,
        *,
        widths: Sequence[int] = _WIDTHS,
    ) -> None:
        super().__init__(input_shape, num_classes, widths)
        guess = 2 / num_classes - 1  # the best score before anything is learned
        nn.init.constant_(self.mlp3[-1].get_parameter("bias"), guess)
        self.supervise = True
        _, height, width = input_shape
        sizes = [widths[3 * block] * (height >> block) * (width >> block) for block in range(3)]
        self.heads = nn.ModuleList(nn.Linear(size, num_classes) for size in sizes)
        for head, size in zip(self.heads, sizes, strict=True):
            nn.init.normal_(head.get_parameter("weight"), std=1 / size)
            nn.init.constant_(head.get_parameter("bias"), guess)

    def forward(self, x: Tensor) -> Tensor | WithCompanions:
        """Map images, [N, *input_shape], to scores, [N, num_classes], and in training the heads' too."""
        maps, taps = self._trunk(x, F.max_pool2d)
        scores = maps.mean((2, 3))
        if not (self.training and self.supervise):
            return scores
        companions = (head(tap.flatten(1)) for head, tap in zip(self.heads, taps, strict=True))
        return WithCompanions(scores, tuple(companions))


def _block(sizes: Sequence[int], kernel: int) -> tuple[nn.Conv2d, nn.Sequential]:
    first = nn.Conv2d(sizes[0], sizes[1], kernel, padding=kernel // 2)
    second = nn.Conv2d(sizes[1], sizes[2], 1)
    third = nn.Conv2d(sizes[2], sizes[3], 1)
    for conv in (first, second, third):
        # The talk's N(0, 0.05²) lets the signal die away, and a short run never recovers it.
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        nn.init.zeros_(conv.get_parameter("bias"))
    return first, nn.Sequential(nn.ReLU(), second, nn.ReLU(), third)
