"""A pretrained image network from timm, with a new head."""

from typing import cast

from torch import Tensor, nn

from pyrobcnn import checks


class Backbone(nn.Module):
    """A timm `body` and a new dense `head`, from images to logits. It needs the `backbones` extra.

    For a Bayesian head, use `BayesianNetwork(Backbone(...), layers=["head"])`.

    Args:
        name: The body, such as "timm/resnet18.a1_in1k".
        num_classes: The width of the head.
        pretrained: Have timm download the body's weights from huggingface.co. A saved model holds them
            itself.
    """

    def __init__(self, name: str, num_classes: int, *, pretrained: bool = True) -> None:
        super().__init__()
        checks.installed("backbones", "timm", needed_by=name)
        import timm

        self.name = name.removeprefix("timm/")
        # Only timm's own registry: a name such as "hf-hub:..." would let a model file cause a download.
        if ":" in name or not timm.is_model(self.name):
            raise ValueError(f"timm has no model {name!r}. Name one as in 'timm/resnet18.a1_in1k'.")
        try:
            self.body = timm.create_model(self.name, pretrained=pretrained, num_classes=0)
        except Exception as error:  # the hub's client has many kinds of error
            raise ValueError(f"Could not get {name}. Check the name and the connection: {error}") from error
        width = cast(int, getattr(self.body, "head_hidden_size", None) or self.body.num_features)
        self.head = nn.Linear(width, checks.count("num_classes", num_classes))

    def forward(self, x: Tensor) -> Tensor:
        """Map images, [N, channels, H, W], to logits, [N, num_classes]."""
        return self.head(self.body(x))

    def settings(self) -> dict[str, object]:
        """The arguments that rebuild this network, without a download."""
        return {"name": self.name, "num_classes": self.head.out_features, "pretrained": False}
