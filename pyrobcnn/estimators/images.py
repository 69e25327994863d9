"""Each architecture's image format and training defaults."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TypedDict, cast

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from pyrobcnn import checks
from pyrobcnn.data.images import ImageDataset, ImageEncoder, ImageFormat, ImageSource
from pyrobcnn.estimators.folds import hold_out
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS
from pyrobcnn.estimators.networks import FitOptions, fit_calibrated, network_guide
from pyrobcnn.estimators.task import Trained
from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.muon import Muon
from pyrobcnn.inference.ranks import resolve_device
from pyrobcnn.messages import option
from pyrobcnn.models import DSN, MLP, NIN, Backbone, BayesianNetwork, FastNet, LeNet
from pyrobcnn.passes.budget import Budget
from pyrobcnn.passes.layers import RUNNING_NORMS
from pyrobcnn.seeding import seeded

_BUILT_IN = ("lenet", "fast", "nin", "dsn", "mlp")
_WHITENING_PIXELS = 2_000_000
_MOST_WEIGHTS = 200_000_000
_SMALL = 64  # images below this side go to a backbone at this side, and not at its own


class _Pretraining(TypedDict, total=False):
    """What timm records of a backbone's images."""

    input_size: tuple[int, int, int]
    fixed_input_size: bool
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

    @classmethod
    def of(
        cls, source: ImageSource, arch: str, size: int | None, seed: int, device: str, epochs: int | None
    ) -> "ImageTask":
        classes = ImageEncoder.classes_of(source)
        with seeded(seed, torch.device("cpu")):
            if arch in _BUILT_IN:
                image_format = ImageFormat.infer(source, size=size)
                too_large = (
                    f"At that size, {arch} has over {_MOST_WEIGHTS:,} weights. Lower "
                    + option("image_size")
                    + "."
                )
                with Budget(_MOST_WEIGHTS, too_large):
                    net = _built_in(
                        arch, (image_format.channels, image_format.height, image_format.width), len(classes)
                    )
            elif arch.startswith("timm/"):
                net = Backbone(arch, len(classes))
                image_format = _backbone_format(cast(_Pretraining, net.body.pretrained_cfg), source, size)
            else:
                raise ValueError(
                    option("arch") + f" must be {', '.join(_BUILT_IN)}, or 'timm/NAME', but is {arch!r}."
                )
        dataset = ImageDataset(source, image_format, classes)
        if len(set(dataset.labels.tolist())) < 2:
            raise ValueError("All the images have the same label. A classifier needs two classes or more.")
        return cls(dataset, ImageEncoder.fit(source, image_format), net, seed, device, epochs)

    @property
    def labels(self) -> Tensor:
        return torch.as_tensor(self.dataset.labels)

    def subset(self, rows: Tensor) -> Subset:
        return Subset(self.dataset, rows.tolist())

    def train(self, method: str, rows: Tensor, *, progress: bool = True) -> Trained:
        """On those rows. For images, "auto" is "bernoulli"."""
        checks.choice("For images, the method", method, CLASSIFIER_METHODS)
        method = "bernoulli" if method == "auto" else method
        kept, held = (rows[part] for part in hold_out(None, self.labels[rows], self.seed, stratify=True))
        guide = self._guide(method, kept)
        fine_tunes, steps = isinstance(self.net, Backbone), math.ceil(len(kept) / 64)
        epochs = min(max(200 // steps, 3), 15) if fine_tunes else min(max(1000 // steps, 8), 60)
        options: FitOptions = {
            "batch_size": 64,
            "seed": self.seed,
            "device": self.device,
            "progress": progress,
        }
        if fine_tunes:
            options["optimizer"] = self._fine_tuner(guide)
        elif isinstance(self.net, FastNet):
            epochs = min(max(300 // steps, 8), 60)
            if method in ("bernoulli", "point"):  # Muon would rescale the other guides' own parameters
                options |= _muon_options(len(kept))
        held_out = self.subset(held) if len(held) else None
        posterior = fit_calibrated(
            guide, self.subset(kept), held_out, epochs=self.epochs or epochs, **options
        )
        posterior.encoder, chosen = self.encoder, f"{type(self.net).__name__} under the {method} guide."
        if held_out is None:
            return Trained(posterior, chosen)
        return Trained(
            posterior, chosen, (posterior.predict(held_out, 10, seed=self.seed), self.labels[held])
        )

    def _guide(self, method: str, rows: Tensor) -> Guide:
        if isinstance(self.net, Backbone):
            model = BayesianNetwork(self.net, layers=["head"])
            for norm in (m for m in model.net.modules() if isinstance(m, RUNNING_NORMS)):
                norm.requires_grad_(False)  # which keeps the statistics that the pretrained filters expect
            return network_guide(method, model, 0.3)
        model = BayesianNetwork(self.net, "hinge" if isinstance(self.net, DSN) else "categorical")
        if isinstance(model.net, FastNet):
            some = rows[
                :: math.ceil(
                    len(rows) * self.encoder.format.height * self.encoder.format.width / _WHITENING_PIXELS
                )
            ]
            model.net.whiten(torch.stack([self.dataset[row][0] for row in some.tolist()]))
            return network_guide(method, model, 0.05, layers=["blocks.2", "head"], by="channel", on="input")
        if isinstance(self.net, NIN | DSN):
            return network_guide(method, model, 0.5, layers=["conv2", "conv3"], on="input")
        return network_guide(method, model, 0.3)

    def _fine_tuner(self, guide: Guide) -> torch.optim.Optimizer:
        """The pretrained body learns more slowly than the new head."""
        device = resolve_device(self.device)
        body = [p for _, p in guide.model.to(device).point_parameters() if p.requires_grad]
        groups: list[dict[str, object]] = [
            {"params": body, "lr": 1e-4},
            {"params": list(guide.to(device).parameters()), "lr": 1e-2},
        ]
        return torch.optim.Adam(groups, fused=True)


def _muon_options(num_rows: int) -> FitOptions:
    """A small set needs smaller batches than Muon's default of 1,000, and rates to match."""
    batch_size = min(max(num_rows // 50, 64), 1000)
    share = batch_size / 1000
    optimizer = partial(Muon, lr=0.19 * share**0.5, dense_lr=0.01 * share, bias_lr=53 * share)
    return {"optimizer": optimizer, "schedule": "linear", "batch_size": batch_size, "micro_batch_size": 100}


def _built_in(arch: str, shape: tuple[int, int, int], num_classes: int) -> nn.Module:
    if arch == "lenet":
        return LeNet(shape, num_classes, padding=2 if min(shape[1:]) < 28 else 0)
    return {"fast": FastNet, "nin": NIN, "dsn": DSN, "mlp": MLP}[arch](shape, num_classes)


def _backbone_format(config: _Pretraining, source: ImageSource, size: int | None) -> ImageFormat:
    channels, _, native = config["input_size"]
    if size is None:
        typical = ImageFormat.infer(source)
        small = max(typical.height, typical.width) < _SMALL and not config.get("fixed_input_size")
        size = _SMALL if small else native
    return ImageFormat.infer(source, size=size, channels=channels, mean=config["mean"], std=config["std"])
