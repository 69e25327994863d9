"""Training a head on a frozen body, which then has to see each image only once."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from pyrobcnn.devices import advising_on_memory, resolve_device, sized_for
from pyrobcnn.estimators.images.out_of_fold import calibrate
from pyrobcnn.estimators.images.task import ImageTask, Scan
from pyrobcnn.estimators.networks import network_guide
from pyrobcnn.estimators.tables.task import Trained
from pyrobcnn.locks import cached_property
from pyrobcnn.messages import option
from pyrobcnn.models import BayesianNetwork, Dinov2
from pyrobcnn.prediction.features import side_by_side
from pyrobcnn.prediction.novelty import MOST_ROWS, Familiar
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.predictor import AnyPrediction, Predictor
from pyrobcnn.training.fit import fit

_PRIOR_SCALE = 4.0  # of a logit, since the features have unit length
_DROP_PROB = 0.3
_LR = 0.2
_BATCH_SIZE = 256
_STEPS = 150
_LEAST_EPOCHS = 5


class FrozenTask(ImageTask):
    """The head trains on every image. Five more, each without a fold, give the temperature and scores."""

    net: Dinov2
    copy_tolerance = 0.35  # which takes in a mirror image, and one that was resized and compressed again

    def predict(self, posterior: Predictor, rows: Tensor) -> AnyPrediction:
        whole = cast(Posterior, posterior)
        head = _carried_over(whole, cast(Dinov2, whole.model.net).top())
        features = self._features[rows]
        novelty = cast(Familiar, whole.familiar).novelty(side_by_side([features]))
        return head.predict(features, seed=0).changed(novelty=novelty)

    def _train(self, method: str, rows: Tensor) -> Trained:
        distinct = self._distinct(rows)
        self.net.standardise.fit(self._features[distinct])
        posterior = _carried_over(self._head(method, rows), self.net)
        folds = self._trained_folds(rows, partial(self._head, method), lambda held: self._features[held])
        scored = calibrate(posterior, folds, self.seed, cautious=False)
        some = self._thinned(distinct, MOST_ROWS)
        posterior.familiar = Familiar.of(side_by_side([self._features[some]]), None, are_columns=False)
        return Trained(posterior, f"DINOv2, frozen, with a linear head under the {method} guide.", scored)

    def _head(self, method: str, rows: Tensor) -> Posterior:
        """Copies of an image add nothing to the weight of the evidence."""
        model = BayesianNetwork(self.net.top(), prior_scale=_PRIOR_SCALE)
        guide = network_guide(method, model, _DROP_PROB, layers=["head"], on="input")
        steps_per_epoch = math.ceil(len(rows) / _BATCH_SIZE)
        return fit(
            model,
            guide,
            (self._features[rows], self.labels[rows]),
            sample_weight=torch.full(rows.shape, len(self._distinct(rows)) / len(rows)),
            epochs=self.epochs or max(_LEAST_EPOCHS, _STEPS // steps_per_epoch),
            batch_size=_BATCH_SIZE,
            lr=_LR,
            seed=self.seed,
            device=self.device,
            progress=False,
        )

    @property
    def _features(self) -> Tensor:
        """Of every image, [N, F]."""
        return self._scan.vectors

    @cached_property
    @advising_on_memory("Lower " + option("image_size") + ".")
    def _scan(self) -> Scan:
        device = resolve_device(self.device)
        net = self.net.to(device).eval()
        scan = self._scanned("encode", lambda x: net.features(x.to(device)).cpu(), sized_for(device, 8))
        net.cpu()
        return scan


def _carried_over(posterior: Posterior, net: nn.Module) -> Posterior:
    """The same posterior over the head, in another network that ends in it."""
    model = BayesianNetwork(net, prior_scale=_PRIOR_SCALE, layers=["head"]).to(posterior.device)
    model.count_rows(cast(int, posterior.model.num_data))
    guide = type(posterior.family)(model, **posterior.family.settings())
    guide.load_state_dict(posterior.family.state_dict())
    guide.own_model()
    twin = Posterior(model, guide)
    twin.calibration = posterior.calibration
    twin.history = posterior.history
    return twin
