"""Training a whole network on the pixels, from scratch or from pretrained weights."""

import math
import warnings
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Subset

from pyrobcnn.data.images.augment import Augmentation, Augmented
from pyrobcnn.devices import resolve_device, sized_for
from pyrobcnn.estimators.images.architectures import is_coloured
from pyrobcnn.estimators.images.optimisers import fine_tuning, for_fastnet, from_scratch
from pyrobcnn.estimators.images.out_of_fold import Scored, calibrate
from pyrobcnn.estimators.images.task import ImageTask, Scan
from pyrobcnn.estimators.networks import FitOptions, fit_calibrated, network_guide
from pyrobcnn.estimators.tables.task import Trained
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.locks import cached_property
from pyrobcnn.models import DSN, NIN, Backbone, BayesianNetwork, FastNet
from pyrobcnn.prediction.novelty import Familiar, NoveltyWarning
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.torch_internals import RunningNorm
from pyrobcnn.training.folds import hold_out

_WHITENING_PIXELS = 2_000_000
_THUMBNAIL_SIDE = 16
_FEW_FROM_SCRATCH = 300  # images, below which a fifth is too few to judge by, and six fits cost little
_FEW_TO_FINE_TUNE = 100


class EndToEndTask(ImageTask):
    """Of many images, some are held out. Of few, each is held out in turn, and the model trains on all."""

    copy_tolerance = 0.1  # which takes in an image that was resized and compressed again

    def _train(self, method: str, rows: Tensor) -> Trained:
        few = _FEW_TO_FINE_TUNE if isinstance(self.net, Backbone) else _FEW_FROM_SCRATCH
        train = self._with_folds if len(self._distinct(rows)) < few else self._with_held_out
        posterior, scored = train(method, rows)
        chosen = f"{type(self.net).__name__} under the {method} guide." + _in_words(self._augmentation)
        return Trained(posterior, chosen, scored)

    def _with_held_out(self, method: str, rows: Tensor) -> tuple[Posterior, Scored]:
        """The held-out images pick the best epoch, and give the temperature and the scores."""
        distinct = self._distinct(rows)
        held = distinct[hold_out(None, self.labels[distinct], self.seed, stratify=True)[1]]
        kept = rows[~torch.isin(self._originals[rows], self._originals[held])]
        held_out = self.subset(held) if len(held) else None
        posterior = self._fitted(method, kept, held_out, progress=self.progress)
        scored = None
        if held_out is not None:
            scored = (posterior.predict(held_out, 10, seed=self.seed), self.labels[held])
        posterior.encoder = self.encoder  # so that novelty measures the pixels too
        return posterior.fit_novelty(self.subset(self._distinct(kept)), held_out), scored

    def _with_folds(self, method: str, rows: Tensor) -> tuple[Posterior, Scored]:
        """Five more networks, each without a fold, give the temperature, the scores and novelty's limit."""

        def without_fold(kept: Tensor) -> Posterior:
            posterior = self._fitted(method, kept, None, progress=False)
            return posterior.fit_novelty(self.subset(self._distinct(kept)))

        posterior = self._fitted(method, rows, None, progress=self.progress)
        posterior.encoder = self.encoder  # so that novelty measures the pixels too, unlike the folds'
        posterior.fit_novelty(self.subset(self._distinct(rows)))
        folds = self._trained_folds(rows, without_fold, self._images)
        with warnings.catch_warnings(action="ignore", category=NoveltyWarning):  # the limit is not yet set
            scored = calibrate(posterior, folds, self.seed, cautious=True)
        if scored is not None:
            limits = [cast(Familiar, fold.posterior.familiar).limit for fold in folds for _ in fold.y]
            distances = cast(Tensor, scored[0].novelty) * torch.tensor(limits)
            posterior.familiar = cast(Familiar, posterior.familiar).limited_by(distances)
        return posterior, scored

    def _fitted(self, method: str, rows: Tensor, held_out: Subset | None, *, progress: bool) -> Posterior:
        guide = self._guide(method, rows)
        epochs, options = self._recipe(guide, method, len(rows))
        options |= {"seed": self.seed, "device": self.device, "progress": progress}
        training = Augmented(self.subset(rows), self._augmentation)
        return fit_calibrated(guide, training, held_out, epochs=self.epochs or epochs, **options)

    def _images(self, rows: Tensor) -> Tensor:
        return torch.stack([self.dataset[row][0] for row in rows.tolist()])

    @cached_property
    def _scan(self) -> Scan:
        return self._scanned("read", lambda x: F.adaptive_avg_pool2d(x, _THUMBNAIL_SIDE).flatten(1), 32)

    @cached_property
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
            model.net.whiten(self._images(some))
            return network_guide(method, model, 0.05, layers=["blocks.2", "head"], by="channel", on="input")
        if isinstance(self.net, NIN | DSN):
            return network_guide(method, model, 0.2, layers=["conv2", "conv3"], on="input")
        return network_guide(method, model, 0.3)


def _in_words(changes: Augmentation) -> str:
    done = ["mirrored"] * changes.mirror + ["shifted"] * bool(changes.shift)
    return f" Training images were {' and '.join(done)} at random." if done else ""
