"""The talk's LeNet."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.models.networks.convnet import ConvNet


class LeNet(ConvNet):
    """`conv1`, pool, `conv2`, pool, `fc1`, ReLU, `fc2`. The defaults are the MNIST network.

    As in the talk, no non-linearity follows the convolutions but the pooling.

    Args:
        input_shape: An image's (channels, height, width).
        num_classes: The number of logits.
        widths: The channels of the two convolutions, and the units of `fc1`.
        padding: On each side of each 5 × 5 convolution. With 2, they keep the image's size.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        *,
        widths: Sequence[int] = (20, 50, 500),
        padding: int = 0,
    ) -> None:
        super().__init__(input_shape, num_classes, widths, depth=3)
        self.padding = checks.count("padding", padding, minimum=0)
        lost = 4 - 2 * padding
        self.require_size(4 + 3 * lost, "Enlarge the images, or pass padding=2.")
        height, width = (((size - lost) // 2 - lost) // 2 for size in input_shape[1:])
        self.conv1 = nn.Conv2d(input_shape[0], widths[0], 5, padding=padding)
        self.conv2 = nn.Conv2d(widths[0], widths[1], 5, padding=padding)
        self.fc1 = nn.Linear(widths[1] * height * width, widths[2])
        self.fc2 = nn.Linear(widths[2], num_classes)
        for layer in (self.conv1, self.conv2, self.fc1, self.fc2):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")  # ±√(3 / fan-in)
            nn.init.zeros_(layer.get_parameter("bias"))

    @classmethod
    def cifar10(cls) -> "LeNet":
        """The talk's CIFAR-10 network."""
        return cls((3, 32, 32), widths=(192, 192, 1000), padding=2)

    def forward(self, x: Tensor) -> Tensor:
        """Map images, [N, *input_shape], to logits, [N, num_classes]."""
        h = F.max_pool2d(self.conv1(x), 2)
        h = F.max_pool2d(self.conv2(h), 2)
        return self.fc2(F.relu(self.fc1(h.flatten(1))))

    def settings(self) -> dict[str, object]:
        return super().settings() | {"padding": self.padding}
