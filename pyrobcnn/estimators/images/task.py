"""Each architecture's image format and training defaults."""

import math
from dataclasses import dataclass
from typing import TypedDict, cast

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from pyrobcnn import checks
from pyrobcnn.data.images import ImageDataset, ImageEncoder, ImageFormat, ImageSource
from pyrobcnn.data.images.augment import Augmentation, Augmented
from pyrobcnn.devices import resolve_device, sized_for
from pyrobcnn.estimators.images.optimisers import fine_tuning, for_fastnet, from_scratch
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS
from pyrobcnn.estimators.networks import FitOptions, fit_calibrated, network_guide
from pyrobcnn.estimators.tables.task import Trained
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.messages import option
from pyrobcnn.models import DSN, MLP, NIN, Backbone, BayesianNetwork, FastNet, LeNet
from pyrobcnn.passes.budget import Budget
from pyrobcnn.seeding import Stream
from pyrobcnn.torch_internals import RunningNorm
from pyrobcnn.training.folds import hold_out

_BUILT_IN = ("lenet", "fast", "nin", "dsn", "mlp")
_WHITENING_PIXELS = 2_000_000
_MOST_WEIGHTS = 200_000_000
_NIN_WIDTHS = (64, 48, 48, 96, 96, 96, 128, 128)  # a quarter of the work of the talk's
_SMALL = 64  # images below this side go to a backbone at this side, and not at its own


class _Pretraining(TypedDict, total=False):
    """What timm records of a backbone's images."""

    input_size: tuple[int, int, int]
    fixed_input_size: bool
    min_input_size: tuple[int, int, int]
    mean: list[float]
    std: list[float]


@dataclass
class ImageTask:
    """Labelled images, and a network for them that each method starts from."""

    dataset: ImageDataset
    encoder: ImageEncoder
    net: nn.Module
    seed: int
    device: str
    epochs: int | None
    augment: bool

    @classmethod
    def of(
        cls,
        source: ImageSource,
        arch: str,
        size: int | None,
        *,
        seed: int,
        device: str,
        epochs: int | None,
        augment: bool,
    ) -> "ImageTask":
        """Build the network that `arch` names, and read the images in the format that it takes."""
        classes = ImageEncoder.classes_of(source)
        with Stream(seed):
            if arch in _BUILT_IN:
                image_format = ImageFormat.infer(source, size=size)
                shape = (image_format.channels, image_format.height, image_format.width)
                too_large = f"At that size, {arch} has over {_MOST_WEIGHTS:,} weights. "
                with Budget(_MOST_WEIGHTS, too_large + "Lower " + option("image_size") + "."):
                    net = _built_in(arch, shape, len(classes))
            elif arch.startswith("timm/"):
                net = Backbone(arch, len(classes))
                image_format = _backbone_format(net, source, size)
            else:
                raise ValueError(
                    option("arch") + f" must be {', '.join(_BUILT_IN)}, or 'timm/NAME', but is {arch!r}."
                )
        dataset = ImageDataset(source, image_format, classes)
        if len(set(dataset.labels.tolist())) < 2:
            raise ValueError("All the images have the same label. A classifier needs two classes or more.")
        return cls(dataset, ImageEncoder.fit(source, image_format), net, seed, device, epochs, augment)

    @property
    def labels(self) -> Tensor:
        """The position of each image's class, [N]."""
        return torch.as_tensor(self.dataset.labels)

    def subset(self, rows: Tensor) -> Subset:
        """The images at these positions, with their labels."""
        return Subset(self.dataset, rows.tolist())

    def train(self, method: str, rows: Tensor, *, progress: bool = True) -> Trained:
        """Train and calibrate the network on those rows. For images, "auto" is "bernoulli"."""
        checks.choice("For images, the method", method, CLASSIFIER_METHODS)
        method = "bernoulli" if method == "auto" else method
        kept, held = hold_out(None, self.labels[rows], self.seed, stratify=True)
        kept = rows[kept]
        held = rows[held]

        guide = self._guide(method, kept)
        epochs, options = self._recipe(guide, method, len(kept))
        options |= {"seed": self.seed, "device": self.device, "progress": progress}
        changes = self._augmentation()
        training = Augmented(self.subset(kept), changes)
        held_out = self.subset(held) if len(held) else None
        posterior = fit_calibrated(guide, training, held_out, epochs=self.epochs or epochs, **options)

        scored = None
        if held_out is not None:
            scored = (posterior.predict(held_out, 10, seed=self.seed), self.labels[held])
        posterior.fit_novelty(self.subset(kept), held_out)
        posterior.encoder = self.encoder
        chosen = f"{type(self.net).__name__} under the {method} guide." + _in_words(changes)
        return Trained(posterior, chosen, scored)

    def _augmentation(self) -> Augmentation:
        """Grey images are often digits or letters, which a mirror would turn into others."""
        if not self.augment:
            return Augmentation()
        size = self.encoder.format
        return Augmentation(
            mirror=_is_coloured(self.dataset.source), shift=min(size.height, size.width) // 16
        )

    def _recipe(self, guide: NetworkGuide, method: str, num_rows: int) -> tuple[int, FitOptions]:
        """The number of epochs, and how to take the steps."""

        def epochs_of(steps: int, least: int, most: int) -> int:
            return min(max(steps // math.ceil(num_rows / 64), least), most)

        device = resolve_device(self.device)  # before an optimiser takes hold of the parameters
        guide.model.to(device)
        guide.to(device)
        if isinstance(self.net, Backbone):
            return epochs_of(200, 3, 8), {"batch_size": 32, "optimizer": fine_tuning(guide)}
        if isinstance(self.net, NIN | DSN):
            optimizer = from_scratch(guide, 0.02)
            return epochs_of(500, 8, 60), {"batch_size": 64, "optimizer": optimizer, "schedule": "linear"}
        if not isinstance(self.net, FastNet):
            return epochs_of(1000, 8, 60), {"batch_size": 64}
        if method not in ("bernoulli", "point"):  # Muon would rescale the other guides' own parameters
            return epochs_of(300, 8, 60), {"batch_size": 64}
        size = min(max(num_rows // 50, 64), 1000)
        options: FitOptions = {
            "batch_size": size,
            "micro_batch_size": sized_for(device, 100),
            "schedule": "linear",
            "optimizer": for_fastnet(size),
        }
        return epochs_of(300, 8, 60), options

    def _guide(self, method: str, rows: Tensor) -> NetworkGuide:
        if isinstance(self.net, Backbone):
            model = BayesianNetwork(self.net, layers=["head"])
            for module in model.net.modules():
                if isinstance(module, RunningNorm):  # keep the statistics that the pretrained filters expect
                    module.requires_grad_(False)
            return network_guide(method, model, 0.3)
        model = BayesianNetwork(self.net, "hinge" if isinstance(self.net, DSN) else "categorical")
        if isinstance(model.net, FastNet):
            num_pixels = len(rows) * self.encoder.format.height * self.encoder.format.width
            some = rows[:: math.ceil(num_pixels / _WHITENING_PIXELS)]
            model.net.whiten(torch.stack([self.dataset[row][0] for row in some.tolist()]))
            return network_guide(method, model, 0.05, layers=["blocks.2", "head"], by="channel", on="input")
        if isinstance(self.net, NIN | DSN):
            return network_guide(method, model, 0.2, layers=["conv2", "conv3"], on="input")
        return network_guide(method, model, 0.3)


def _is_coloured(source: ImageSource) -> bool:
    """Whether a sample of the images has any colour. Their format may give grey ones three channels too."""
    rows = range(0, len(source), 1 + len(source) // 32)
    images = (source.pixels(row, _SMALL) for row in rows)
    return any(pixels.shape[2] == 3 and (pixels != pixels[..., :1]).any() for pixels in images)


def _in_words(changes: Augmentation) -> str:
    done = ["mirrored"] * changes.mirror + ["shifted"] * bool(changes.shift)
    return f" Training images were {' and '.join(done)} at random." if done else ""


def _built_in(arch: str, shape: tuple[int, int, int], num_classes: int) -> nn.Module:
    if arch == "lenet":
        return LeNet(shape, num_classes, padding=2 if min(shape[1:]) < 28 else 0)
    if arch == "nin":
        return NIN(shape, num_classes, widths=_NIN_WIDTHS)
    if arch == "dsn":
        return DSN(shape, num_classes, widths=_NIN_WIDTHS)
    if arch == "fast":
        return FastNet(shape, num_classes)
    return MLP(shape, num_classes)


def _backbone_format(net: Backbone, source: ImageSource, size: int | None) -> ImageFormat:
    config = cast(_Pretraining, net.body.pretrained_cfg)
    channels, _, native = config["input_size"]
    if size is None:
        typical = ImageFormat.infer(source)
        least = max(_SMALL, config.get("min_input_size", [0])[-1])
        small = max(typical.height, typical.width) < _SMALL and not config.get("fixed_input_size")
        size = least if small and _takes(net, channels, least) else native
    image_format = ImageFormat.infer(
        source, size=size, channels=channels, mean=config["mean"], std=config["std"]
    )
    if size != native and not _takes(net, channels, size):
        raise ValueError(
            f"{net.name} cannot take images of {size} × {size} pixels. Leave out "
            + option("image_size")
            + f", or give the {native} that it was trained at."
        )
    return image_format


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
