"""The multi-layer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.passes.activations import ACTIVATIONS


class MLP(nn.Module):
    """Dense layers `hidden.0`, `hidden.1`, … and `out`, on flattened rows.

    Args:
        input_shape: The number of inputs, or the shape of a row.
        num_outputs: The width of f: the number of classes or of targets.
        widths: The units of each hidden layer.
        activation: "relu", "tanh" or "cos".
    """

    def __init__(
        self,
        input_shape: int | Sequence[int],
        num_outputs: int = 1,
        *,
        widths: Sequence[int] = (100, 100),
        activation: str = "relu",
    ) -> None:
        super().__init__()
        shape = input_shape if isinstance(input_shape, Sequence) else [input_shape]
        self.input_shape = [checks.count("input_shape", size) for size in shape]
        self.widths = [checks.count("each width", width) for width in widths]
        self.activation = checks.choice("activation", activation, ACTIVATIONS)
        sizes = [math.prod(self.input_shape), *self.widths]
        layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
        self.hidden = nn.ModuleList(layers)
        self.out = nn.Linear(sizes[-1], checks.count("num_outputs", num_outputs))
        if activation == "cos":  # with phases near zero, every unit would start out flat
            for layer in layers:
                nn.init.uniform_(layer.bias, -math.pi, math.pi)

    def forward(self, x: Tensor) -> Tensor:
        """Map rows, [N, *input_shape], to f, [N, num_outputs]."""
        h = x.reshape(x.shape[0], -1)
        for layer in self.hidden:
            h = ACTIVATIONS[self.activation](layer(h))
        return self.out(h)

    def settings(self) -> dict[str, object]:
        """The arguments that rebuild this network."""
        return {
            "input_shape": self.input_shape,
            "num_outputs": self.out.out_features,
            "widths": self.widths,
            "activation": self.activation,
        }
