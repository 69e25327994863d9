"""Which network suits some images, and the format in which it takes them."""

import math
from dataclasses import replace
from typing import TypedDict, cast

import numpy as np
import torch
from torch import nn

from pyrobcnn.data.images import ImageFormat, ImageSource
from pyrobcnn.data.images.format import check_side
from pyrobcnn.messages import option
from pyrobcnn.models import DSN, MLP, NIN, Backbone, Dinov2, FastNet, LeNet
from pyrobcnn.models.networks.backbone import DownloadError, Pretrained
from pyrobcnn.passes.budget import Budget

_FROM_SCRATCH = ("lenet", "fast", "nin", "dsn", "mlp")
_MOST_WEIGHTS = 200_000_000
_NIN_WIDTHS = (64, 48, 48, 96, 96, 96, 128, 128)  # a quarter of the work of the talk's
_TINY = 16  # below this side, a pretrained body has nothing to recognise
_SMALL = 64  # images below this side go to a backbone at this side, and not at its own
_SAMPLE_SIZE = 64
_PLAIN_SHARE = 1 / 3  # of an image in one of 16 shades, which marks a drawing on a plain background


class _Pretraining(TypedDict, total=False):
    """What timm records of a body's images."""

    input_size: tuple[int, int, int]
    fixed_input_size: bool
    min_input_size: tuple[int, int, int]
    mean: list[float]
    std: list[float]
    interpolation: str
    crop_pct: float
    crop_mode: str


def suitable_arch(source: ImageSource) -> tuple[str, str]:
    """What "auto" stands for, and a sentence that says why."""
    images = _sample(source)
    side = np.median([max(pixels.shape[:2]) for pixels in images])
    if any(pixels.shape[2] not in (1, 3) for pixels in images):
        return "lenet", "The images are neither grey nor RGB, so it was trained from scratch."
    if side < _TINY:
        return "lenet", "The images are tiny, so it was trained from scratch."
    is_plain = (
        np.median([np.histogram(pixels, 16)[0].max() / pixels.size for pixels in images]) > _PLAIN_SHARE
    )
    if side < _SMALL and is_plain and not is_coloured(source):
        return "lenet", "The images are small and grey on a plain background, so it was trained from scratch."
    return "dinov2", "The images look like photographs, so the body is pretrained."


def is_coloured(source: ImageSource) -> bool:
    """Whether a sample of the images has any colour. Their format may give grey ones three channels too."""
    return any(pixels.shape[2] == 3 and (pixels != pixels[..., :1]).any() for pixels in _sample(source))


def network_for(
    arch: str, source: ImageSource, size: int | None, num_classes: int
) -> tuple[nn.Module, ImageFormat]:
    """Build the network that `arch` names, and find the format in which it takes the images."""
    if size is not None:
        check_side(size)
    if arch in _FROM_SCRATCH:
        image_format = ImageFormat.infer(source, size=size)
        shape = (image_format.channels, image_format.height, image_format.width)
        too_large = f"At that size, {arch} has over {_MOST_WEIGHTS:,} weights. "
        with Budget(_MOST_WEIGHTS, too_large + "Lower " + option("image_size") + "."):
            return _from_scratch(arch, shape, num_classes), image_format
    if arch != "dinov2" and not arch.startswith("timm/"):
        names = ", ".join(["auto", "dinov2", *_FROM_SCRATCH])
        raise ValueError(option("arch") + f" must be {names}, or 'timm/NAME', but is {arch!r}.")
    try:
        if arch == "dinov2":
            sides = _dinov2_size(source, size)
            frozen = Dinov2(num_classes, sides)
            return frozen, _as_pretrained(frozen, source, sides)
        net = Backbone(arch, num_classes)
    except DownloadError as error:
        raise DownloadError(
            f"{error} "
            + option("arch", "lenet")
            + " needs no download, but is far less accurate on photographs."
        ) from error
    side = _backbone_side(net, source, size)
    return net, _as_pretrained(net, source, (side, side))


def _sample(source: ImageSource) -> list[np.ndarray]:
    """A few of the images, [H, W, C]. A pixel that is not finite is refused later, with its image's name."""
    images = []
    for row in source.sample(_SAMPLE_SIZE):
        pixels = source.pixels(row, _SMALL)
        step = 1 + max(pixels.shape[:2]) // (4 * _SMALL)
        images.append(np.nan_to_num(pixels[::step, ::step].astype(np.float32), posinf=0, neginf=0))
    return images


def _from_scratch(arch: str, shape: tuple[int, int, int], num_classes: int) -> nn.Module:
    if arch == "lenet":
        return LeNet(shape, num_classes, padding=2 if min(shape[1:]) < 28 else 0)
    if arch == "nin":
        return NIN(shape, num_classes, widths=_NIN_WIDTHS)
    if arch == "dsn":
        return DSN(shape, num_classes, widths=_NIN_WIDTHS)
    if arch == "fast":
        return FastNet(shape, num_classes)
    return MLP(shape, num_classes)


def _as_pretrained(net: Pretrained, source: ImageSource, size: tuple[int, int]) -> ImageFormat:
    """Resize, crop and standardise as the body was trained.

    Its mean and deviation are for pixels that spread from black at 0 to white at 1. Others, such as arrays
    that are already standardised or 12 bits stored in 16, get their own.
    """
    config = cast(_Pretraining, net.body.pretrained_cfg)
    own = ImageFormat.infer(source, size=_SMALL, channels=config["input_size"][0])
    is_usual = 0.1 < np.mean(own.mean) <= 1 and max(own.std) <= 0.5
    return replace(
        own,
        height=size[0],
        width=size[1],
        mean=tuple(config["mean"]) if is_usual else own.mean,
        std=tuple(config["std"]) if is_usual else own.std,
        crop=min(config["crop_pct"], 1.0) if config.get("crop_mode", "center") == "center" else None,
        interpolation=config["interpolation"],
    )


def _dinov2_size(source: ImageSource, size: int | None) -> tuple[int, int]:
    """The more images, the fewer pixels, for time. Images that are all wide, or all tall, keep that shape."""
    if size is not None:
        if size < Dinov2.PATCH:
            raise ValueError("For dinov2, " + option("image_size") + f" must be at least {Dinov2.PATCH}.")
        return size, size
    shapes = np.array([pixels.shape[:2] for pixels in _sample(source)])
    count = len(source) - source.num_unlabelled
    is_small = np.median(shapes.max(1)) < _SMALL
    patches = 8 if count > 10_000 else 12 if count > 1000 or is_small else 16  # along the side of a square
    aspect = np.clip(1, *np.quantile(shapes[:, 1] / shapes[:, 0], [0.1, 0.9]))
    stretch = math.sqrt(np.clip(aspect, 1 / 16, 16))
    return Dinov2.PATCH * round(patches / stretch), Dinov2.PATCH * round(patches * stretch)


def _backbone_side(net: Backbone, source: ImageSource, size: int | None) -> int:
    config = cast(_Pretraining, net.body.pretrained_cfg)
    channels, _, native = config["input_size"]
    if size is None:
        least = max(_SMALL, config.get("min_input_size", [0])[-1])
        is_small = np.median([max(pixels.shape[:2]) for pixels in _sample(source)]) < _SMALL
        may_shrink = is_small and not config.get("fixed_input_size")
        return least if may_shrink and _takes(net, channels, least) else native
    if size != native and not _takes(net, channels, size):
        raise ValueError(
            f"{net.name} cannot take images of {size} × {size} pixels. Leave out "
            + option("image_size")
            + f", or give the {native} that it was trained at."
        )
    return size


def _takes(net: Backbone, channels: int, side: int) -> bool:
    """Whether the backbone runs on images of this side. Few of timm's models record their least size."""
    try:
        with torch.no_grad():
            net.eval()(torch.zeros(1, channels, side, side))
    except (RuntimeError, AssertionError, ValueError):
        return False
    finally:
        net.train()
    return True
