"""What the built-in image classifiers share."""

from collections.abc import Sequence

from torch import nn

from pyrobcnn import checks


class ConvNet(nn.Module):
    """Checks and remembers an input shape (channels, height, width), a number of classes, and widths."""

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, widths: Sequence[int], depth: int
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise ValueError(f"input_shape must be (channels, height, width), but is {input_shape}.")
        if len(widths) != depth:
            raise ValueError(f"{type(self).__name__} takes {depth} widths, but got {len(widths)}.")
        self.input_shape = [checks.count("input_shape", size) for size in input_shape]
        self.num_classes = checks.count("num_classes", num_classes)
        self.widths = [checks.count("each width", width) for width in widths]

    def require_size(self, minimum: int, fix: str = "Enlarge the images.") -> None:
        """Raise if the images are fewer than `minimum` pixels high or wide."""
        _, height, width = self.input_shape
        if min(height, width) < minimum:
            raise ValueError(
                f"{type(self).__name__} needs images of at least {minimum} × {minimum} pixels, "
                f"but input_shape has {height} × {width}. {fix}"
            )

    def settings(self) -> dict[str, object]:
        """The arguments that rebuild this network."""
        return {"input_shape": self.input_shape, "num_classes": self.num_classes, "widths": self.widths}
