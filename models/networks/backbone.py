"""Pretrained image networks from timm, with a new head."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from pyrobcnn import checks


class DownloadError(ValueError):
    """A body's weights are not in the cache, and cannot be downloaded."""


class Pretrained(nn.Module):
    """A timm `body` and a dense `head`. `novelty` compares images by what the body's `stages` give."""

    head: nn.Linear

    def __init__(self, name: str, pretrained: bool, **options: object) -> None:
        super().__init__()
        import timm  # it takes seconds

        self.name = name.removeprefix("timm/")
        # Only timm's own registry: a name such as "hf-hub:..." would let a model file cause a download.
        if ":" in name or not timm.is_model(self.name):
            raise ValueError(f"timm has no model {name!r}. Name one as in 'timm/resnet18.a1_in1k'.")
        create: Callable[..., nn.Module] = timm.create_model
        try:
            self.body = create(self.name, pretrained=pretrained, num_classes=0, **options)
        except Exception as error:  # the hub's client has many kinds of error
            if not pretrained:
                raise
            raise DownloadError(_why_no_weights(self.name, error)) from error

    def stages(self) -> list[str]:
        """The names of the modules whose outputs stand for an image."""
        raise NotImplementedError


class Backbone(Pretrained):
    """A timm `body` to fine-tune and a new dense `head`, from images to logits.

    For a Bayesian head, use `BayesianNetwork(Backbone(...), layers=["head"])`.

    Args:
        name: The body, such as "timm/resnet18.a1_in1k".
        num_classes: The width of the head.
        pretrained: Have timm download the body's weights from huggingface.co. A saved model holds them
            itself.
        by_stages: Have `novelty` compare the body's last two stages, which suits pretrained weights.
            Otherwise it reads the last layers, as for any other network.
    """

    def __init__(
        self, name: str, num_classes: int, *, pretrained: bool = True, by_stages: bool = True
    ) -> None:
        super().__init__(name, pretrained)
        self.by_stages = by_stages
        width = cast(int, getattr(self.body, "head_hidden_size", None) or self.body.num_features)
        self.head = nn.Linear(width, checks.count("num_classes", num_classes))

    def forward(self, x: Tensor) -> Tensor:
        """Map images, [N, channels, H, W], to logits, [N, num_classes]."""
        return self.head(self.body(x))

    def stages(self) -> list[str]:
        """The whole body, and its last stage but one if timm records that."""
        if not self.by_stages:
            return []
        recorded = getattr(self.body, "feature_info", None)
        earlier = (
            [f"body.{stage['module']}" for stage in recorded[-2:-1]] if isinstance(recorded, list) else []
        )
        modules = dict(self.named_modules())
        return ["body", *(name for name in earlier if name in modules)]

    def settings(self) -> dict[str, object]:
        """The arguments that rebuild this network, without a download."""
        settings = {"name": self.name, "num_classes": self.head.out_features, "pretrained": False}
        return settings if self.by_stages else settings | {"by_stages": False}


class Dinov2(Pretrained):
    """DINOv2's small vision transformer (arXiv 2304.07193), frozen, under a new dense `head`.

    The head's input is the class token beside the mean of the patch tokens, after `standardise`.

    Args:
        num_classes: The width of the head.
        size: The images' (height, width), best in multiples of 14.
        pretrained: Have timm download the body's weights from huggingface.co. A saved model holds them
            itself.
    """

    PATCH = 14

    def __init__(
        self, num_classes: int, size: Sequence[int] = (224, 224), *, pretrained: bool = True
    ) -> None:
        sides = tuple(checks.count("size", side, minimum=self.PATCH) for side in size)
        super().__init__("vit_small_patch14_dinov2.lvd142m", pretrained, img_size=sides, global_pool="")
        self.size = list(sides)
        self.body.requires_grad_(False)
        width = 2 * cast(int, self.body.num_features)
        self.pool = _ClassAndMean()
        self.standardise = _Standardise(width)
        self.head = nn.Linear(width, checks.count("num_classes", num_classes))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Map images, [N, 3, *size], to logits, [N, num_classes]."""
        return self.head(self.standardise(self.features(x)))

    def features(self, x: Tensor) -> Tensor:
        """What the frozen body makes of images, [N, 3, *size], as [N, 768]."""
        return self.pool(self.body(x))

    def top(self) -> nn.Module:
        """The layers from `features` to the logits, under the names that they have here."""
        return nn.Sequential(OrderedDict(standardise=self.standardise, head=self.head))

    def stages(self) -> list[str]:
        """The features alone, so that one pass over the training images serves the head and `novelty`."""
        return ["pool"]

    def settings(self) -> dict[str, object]:
        """The arguments that rebuild this network, without a download."""
        return {"num_classes": self.head.out_features, "size": self.size, "pretrained": False}


class _ClassAndMean(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


class _Standardise(nn.Module):
    """Gives the training features a mean of 0 and a mean squared length of 1, however alike they are."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(()))

    def fit(self, features: Tensor) -> None:
        self.centre.copy_(features.mean(0))
        spread = features.var(0, correction=0).sum().sqrt()
        self.spread.copy_(spread.clamp_min(1e-3))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread


def _why_no_weights(name: str, error: Exception) -> str:
    import timm
    from huggingface_hub import constants

    if not timm.is_model_pretrained(name):
        return f"timm found no weights for timm/{name} ({error}). Check the name."
    if constants.HF_HUB_OFFLINE:
        cause = "HF_HUB_OFFLINE forbids a download. Unset it"
    else:
        cause = f"their download from huggingface.co failed ({error}). Check the connection"
    return (
        f"The weights of timm/{name} are not in {constants.HF_HUB_CACHE}, and {cause}, or run "
        f"`hf download timm/{name}` on another machine and copy its models--timm--{name} into that folder."
    )
