"""What a posterior makes of a pool of unlabelled rows: scores for all of them, and joint draws for a few."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.latent import Request
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.prediction.blocks import Job
from pyrobcnn.prediction.inputs import input_blocks, vectors_in_one_block
from pyrobcnn.prediction.predictor import Predictor
from pyrobcnn.prediction.raw import Raw
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream, derive

_DRAWS = 100  # even where fewer predict as well, since rows are ranked by how their draws differ
_FUNCTIONS = 256  # joint draws of a regressor, by default


class Scores(NamedTuple):
    """One value for each row, on the CPU."""

    information: Tensor  # between its targets and the posterior's draw, in nats
    doubt: Tensor  # the square of that for numbers, and for classes of 1 − the margin between the top two
    digests: Tensor  # equal for copies of one row


class Pool:
    """Reads the rows a block at a time, so that only their scores need fit in memory.

    Attributes:
        scores: Of every row.
        has_classes: Whether the posterior is a classifier's.
        values_per_row: In a row's joint draws, about.
    """

    def __init__(
        self, posterior: Predictor, x: Raw, num_samples: int | None, seed: int, progress: bool
    ) -> None:
        self._posterior = posterior
        self._num_samples = num_samples
        self._seed = seed
        self._data = posterior.encoded(x)
        job = Job(Request(num_samples or _DRAWS, stream=Stream(seed)), posterior.calibration)
        parts = []
        with posterior._jobs(self._data, job, "acquire", progress) as jobs:
            for block, own in jobs:
                prediction = posterior._predict_block(posterior._completed(block), own)
                parts.append(_scores(prediction, block))
        self.scores = Scores(*map(torch.cat, zip(*parts, strict=True)))
        self.has_classes = isinstance(prediction, ClassPrediction)
        if isinstance(prediction, ClassPrediction):
            self.values_per_row = int(prediction.num_samples[0]) * prediction.probs.shape[1]
        else:
            outputs = cast(RegressionPrediction, prediction).mean[0].numel()
            self.values_per_row = (num_samples or _FUNCTIONS) * outputs

    def take(self, groups: list[Tensor]) -> list[list[Inputs]]:
        """The rows at each group of sorted positions, in blocks, from one more reading of the pool."""
        taken: list[list[Inputs]] = [[] for _ in groups]
        start = 0
        for block in input_blocks(self._data):
            stop = start + rows.count(block)
            for positions, blocks in zip(groups, taken, strict=True):
                inside = positions[(start <= positions) & (positions < stop)]
                if len(inside):
                    blocks.append(self._posterior._completed(rows.take(block, inside - start)))
            start = stop
        return [list(vectors_in_one_block(iter(blocks))) for blocks in taken]

    def draws(self, blocks: list[Inputs]) -> tuple[Tensor, Tensor]:
        """Joint draws at those rows of the probabilities or expected targets, [T, N, D], and their shares."""
        posterior = self._posterior
        stream = Stream(derive(self._seed, "joint"))
        if self.has_classes:
            job = Job(Request(self._num_samples or _DRAWS, self._seed, stream), posterior.calibration)
            parts = [posterior._class_draws(block, job) for block in blocks]
            return torch.cat([probs for probs, _ in parts], 1).cpu(), parts[0][1].cpu()
        job = Job(Request(None, self._seed, stream, return_samples=True), posterior.calibration)
        count = self._num_samples or _FUNCTIONS
        draws = torch.cat([posterior._sample_block(block, job, count, False) for block in blocks], 1)
        draws = draws.reshape(*draws.shape[:2], -1).double().cpu()
        return draws, draws.new_full([count], 1 / count)

    def signal_to_noise(self, blocks: list[Inputs]) -> Tensor:
        """For a regressor at those rows, the variance of the function over that of the noise, [N, D]."""
        request = Request(self._num_samples or _FUNCTIONS, stream=Stream(derive(self._seed, "marginal")))
        job = Job(request, self._posterior.calibration)
        predictions = (self._posterior._predict_block(block, job) for block in blocks)
        return torch.cat([_signal_to_noise(cast(RegressionPrediction, each)) for each in predictions])


def _scores(prediction: Prediction, x: Inputs) -> Scores:
    digests = torch.tensor([hash(row) for row in zip(*map(_bytes, rows.tensors(x)), strict=True)])
    if isinstance(prediction, RegressionPrediction):
        information = _signal_to_noise(prediction).log1p().sum(1) / 2
        return Scores(information, information.square(), digests)
    if type(prediction) is not ClassPrediction or prediction.probs.shape[1] < 2:
        raise ValueError(
            "acquire needs one class for each row. Rank the rows by `mutual_information`, summed."
        )
    first, second = prediction.probs.double().cpu().topk(2).values.T
    doubt = (1 - (first - second)).square()
    return Scores(prediction.mutual_information.double().cpu(), doubt, digests)


def _signal_to_noise(prediction: RegressionPrediction) -> Tensor:
    _, variance, epistemic = prediction.belief.moments
    share = (epistemic / variance).nan_to_num(0).clamp(0, 1 - 1e-12)
    return (share / (1 - share)).reshape(len(share), -1).cpu()


def _bytes(values: Tensor) -> Iterator[bytes]:
    flat = values.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return (row.tobytes() for row in flat.view(len(values), -1).numpy())
