"""Training a head on a frozen body, which then has to see each image only once."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from pyrobcnn.data.images.copies import originals
from pyrobcnn.devices import advising_on_memory, resolve_device, sized_for
from pyrobcnn.estimators.images.task import ImageTask
from pyrobcnn.estimators.networks import network_guide
from pyrobcnn.estimators.tables.task import Trained
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.locks import cached_property
from pyrobcnn.messages import option
from pyrobcnn.models import BayesianNetwork, Dinov2
from pyrobcnn.prediction.blocks import held_out_curve
from pyrobcnn.prediction.features import side_by_side
from pyrobcnn.prediction.novelty import MOST_ROWS, Familiar
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.predictor import AnyPrediction, Predictor
from pyrobcnn.progress import progress_bar
from pyrobcnn.training.fit import fit

_NUM_FOLDS = 5
_PRIOR_SCALE = 4.0  # of a logit, since the features have unit length
_DROP_PROB = 0.3
_LR = 0.2
_BATCH_SIZE = 256
_STEPS = 150
_LEAST_EPOCHS = 5
_MOST_SCORED = 1000  # images in a fold, which are plenty for one temperature
_COPY_TOLERANCE = 0.35  # which takes in a mirror image, and one that was resized and compressed again


class FrozenTask(ImageTask):
    """The head trains on every image. Five more, each without a fold, give the temperature and scores."""

    net: Dinov2

    def predict(self, posterior: Predictor, rows: Tensor) -> AnyPrediction:
        whole = cast(Posterior, posterior)
        head = _carried_over(whole, cast(Dinov2, whole.model.net).top())
        features = self._features[rows]
        novelty = cast(Familiar, whole.familiar).novelty(side_by_side([features]))
        return head.predict(features, seed=0).changed(novelty=novelty)

    def _train(self, method: str, rows: Tensor) -> Trained:
        distinct = self._distinct(rows)
        self.net.standardise.fit(self._features[distinct])
        folds = self.folds(rows, _NUM_FOLDS, self.seed)
        tests = [rows[folds == fold] for fold in range(_NUM_FOLDS) if (folds == fold).any()]
        heads = []
        with progress_bar("head", 1 + len(tests), shown=self.progress, unit="fit", brief=True) as bar:
            for kept in (rows, *(rows[~torch.isin(rows, held)] for held in tests)):
                heads.append(self._head(method, kept))
                bar.update()

        posterior = _carried_over(heads[0], self.net)
        scored = None
        if tests:
            posterior.calibration, scored = self._out_of_fold(heads[1:], tests)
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

    def _out_of_fold(
        self, heads: list[Posterior], tests: list[Tensor]
    ) -> tuple[float, tuple[Prediction, Tensor]]:
        """The best temperature for the rows that each head has not seen, and their prediction and labels."""
        tests = [self._thinned(self._distinct(held), _MOST_SCORED) for held in tests]
        pairs = list(zip(heads, tests, strict=True))
        curves = [
            held_out_curve(head, self._features[held], self.labels[held], None, self.seed)
            for head, held in pairs
        ]
        temperature = HeldOut.join(curves).best_factor(warn=False)
        parts: list[Prediction] = []
        for head, held in pairs:
            head.calibration = temperature
            parts.append(head.predict(self._features[held], seed=self.seed, progress=False))
        return temperature, (parts[0].join(parts), self.labels[torch.cat(tests)])

    def _thinned(self, rows: Tensor, most: int) -> Tensor:
        return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(self.seed))[:most]]

    @cached_property
    def _originals(self) -> Tensor:
        return originals(self._features, self.labels, _COPY_TOLERANCE)

    @cached_property
    @advising_on_memory("Lower " + option("image_size") + ".")
    def _features(self) -> Tensor:
        """Of every image, [N, F]."""
        device = resolve_device(self.device)
        net = self.net.to(device).eval()
        features = self._map_images(
            "encode", lambda x: net.features(x.to(device)).cpu(), sized_for(device, 8)
        )
        net.cpu()
        return features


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
