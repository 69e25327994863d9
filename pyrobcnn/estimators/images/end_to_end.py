"""Training a whole network on the pixels, from scratch or from pretrained weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.data.images.augment import Augmentation, Augmented
from pyrobcnn.data.images.copies import originals
from pyrobcnn.devices import resolve_device, sized_for
from pyrobcnn.estimators.images.architectures import is_coloured
from pyrobcnn.estimators.images.optimisers import fine_tuning, for_fastnet, from_scratch
from pyrobcnn.estimators.images.task import ImageTask
from pyrobcnn.estimators.networks import FitOptions, fit_calibrated, network_guide
from pyrobcnn.estimators.tables.task import Trained
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.locks import cached_property
from pyrobcnn.models import DSN, NIN, Backbone, BayesianNetwork, FastNet
from pyrobcnn.torch_internals import RunningNorm
from pyrobcnn.training.folds import hold_out

_WHITENING_PIXELS = 2_000_000
_THUMBNAIL_SIDE = 16
_COPY_TOLERANCE = 0.1  # which takes in an image that was resized and compressed again


class EndToEndTask(ImageTask):
    """Some images are held out, to pick the best epoch, and for the temperature and the scores."""

    def _train(self, method: str, rows: Tensor) -> Trained:
        distinct = self._distinct(rows)
        held = distinct[hold_out(None, self.labels[distinct], self.seed, stratify=True)[1]]
        kept = rows[~torch.isin(self._originals[rows], self._originals[held])]

        guide = self._guide(method, kept)
        epochs, options = self._recipe(guide, method, len(kept))
        options |= {"seed": self.seed, "device": self.device, "progress": self.progress}
        changes = self._augmentation()
        training = Augmented(self.subset(kept), changes)
        held_out = self.subset(held) if len(held) else None
        posterior = fit_calibrated(guide, training, held_out, epochs=self.epochs or epochs, **options)

        scored = None
        if held_out is not None:
            scored = (posterior.predict(held_out, 10, seed=self.seed), self.labels[held])
        posterior.fit_novelty(self.subset(self._distinct(kept)), held_out)
        chosen = f"{type(self.net).__name__} under the {method} guide." + _in_words(changes)
        return Trained(posterior, chosen, scored)

    @cached_property
    def _originals(self) -> Tensor:
        thumbnails = self._map_images("read", lambda x: F.adaptive_avg_pool2d(x, _THUMBNAIL_SIDE), 32)
        return originals(thumbnails.flatten(1), self.labels, _COPY_TOLERANCE)

    def _augmentation(self) -> Augmentation:
        """Grey images are often digits or letters, which a mirror would turn into others."""
        if not self.augment:
            return Augmentation()
        size = self.encoder.format
        return Augmentation(mirror=is_coloured(self.dataset.source), shift=min(size.height, size.width) // 16)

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


def _in_words(changes: Augmentation) -> str:
    done = ["mirrored"] * changes.mirror + ["shifted"] * bool(changes.shift)
    return f" Training images were {' and '.join(done)} at random." if done else ""
