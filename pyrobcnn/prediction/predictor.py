"""What a posterior and an ensemble share: they predict, sample, calibrate and save alike.

N counts the rows, T the draws, D a row's targets and C the classes.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from pyrobcnn import checks, rows
from pyrobcnn.data.images import ImageEncoder
from pyrobcnn.devices import advising_on_memory
from pyrobcnn.latent import Request
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.prediction import exporting
from pyrobcnn.prediction.blocks import BlockPredictor, Job, held_out_curve
from pyrobcnn.prediction.conformal import Conformal, threshold
from pyrobcnn.prediction.explanation import Explanation, explain
from pyrobcnn.prediction.inputs import Labelled, thinned_blocks
from pyrobcnn.prediction.novelty import MOST_ROWS, Familiar, warn_if_novel
from pyrobcnn.prediction.raw import Raw
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Array
from pyrobcnn.seeding import Stream, derive, fresh_seed
from pyrobcnn.storage import container
from pyrobcnn.storage.atomic import PathLike

if TYPE_CHECKING:
    from pyrobcnn.prediction.for_botorch import BotorchModel

AnyPrediction = ClassPrediction | RegressionPrediction
Read = TypeVar("Read")
_FEWER = "Take fewer rows at a time, or fewer draws."
ONLY_NUMBERS = "BoTorch optimises numbers, but this model predicts classes. Fit a regressor."


class Predictor(BlockPredictor):
    """A trained model, as its user meets it. Threads that share one take turns with it.

    Wherever a method takes `x`, that is an array, a tuple or dict of arrays, a Dataset or a DataLoader,
    with any number of rows. With an `encoder` it may also be a DataFrame, a file or images.

    Attributes:
        calibration: The temperature of a classifier, or the factor on a regressor's spread.
        encoder: An estimator's preprocessing.
        metadata: Yours to fill with plain values and tensors. It is saved with the model.
        default_draws: The number and the seed of the joint draws that `predict` takes if it is given no seed.
            An estimator sets it, so that its saved file repeats its figures.
    """

    def __init__(self) -> None:
        super().__init__()
        self.default_draws: tuple[int | None, int] | None = None
        self.metadata: dict[str, object] = {}

    @property
    def device(self) -> torch.device:
        """Where the model runs. Results come back on the device of `x`."""
        raise NotImplementedError

    @property
    def holds_rows(self) -> bool:
        """Whether the model predicts from its training rows, which its files then hold."""
        raise NotImplementedError

    @property
    def expects_novelty(self) -> bool:
        """Whether novel rows are what the model is for, as they are for a forecast from time alone."""
        raise NotImplementedError

    def to(self, device: str | torch.device) -> Self:
        """Move the model to "cpu", "cuda", a numbered GPU or "auto", and return it."""
        raise NotImplementedError

    def predict(
        self,
        x: Raw,
        num_samples: int | None = None,
        *,
        seed: int | None = None,
        return_samples: bool = False,
        joint: bool = False,
        adaptive: bool = False,
        progress: bool = True,
    ) -> AnyPrediction:
        """The predictive distribution of each row's targets. It has a gradient if `x` requires one.

        Args:
            x: N rows.
            num_samples: T, the draws to average: 100 by default, 15 for the networks of a table's default
                model, or all those of `from_samples`. A GP with a Gaussian likelihood needs none.
            seed: Repeats the result, and leaves torch's random stream alone. Without one, a model from an
                estimator takes that estimator's own joint draws.
            return_samples: Keep the draws of f, [T, N, ...], as `samples`. They are not calibrated.
            joint: Make each draw one function across all rows. Otherwise each row's draws are
                right on their own, but rows are not correlated as they should be.
            adaptive: Stop drawing for a row once its label is settled. `num_samples` is then a cap.
            progress: Show a bar if the work takes more than a few seconds.

        Returns:
            A `ClassPrediction` or a `RegressionPrediction`, as the likelihood decides.
        """
        if adaptive and (joint or return_samples):
            raise ValueError("adaptive=True is for classification, without `joint` or `return_samples`.")
        return self._predict(x, self._job(num_samples, seed, joint, adaptive, return_samples), progress)

    def predict_only(
        self,
        x: Raw,
        read: Callable[[AnyPrediction], Tensor],
        num_samples: int | None = None,
        *,
        seed: int | None = None,
        progress: bool = True,
    ) -> Tensor:
        """What `read` takes from a joint prediction. The rest is held for only a block of rows at a time.

        Args:
            x: N rows.
            read: From the prediction of some rows to a tensor that has those rows first.
            num_samples: As for `predict`, and so are `seed` and `progress`.

        Returns:
            Those tensors joined, [N, ...].

        Example:
            >>> medians = posterior.predict_only(rows, lambda prediction: prediction.quantile(0.5))
        """
        return torch.cat(self._read_blocks(x, self._job(num_samples, seed, joint=True), progress, read))

    def predict_at_mean(self, x: Raw, *, progress: bool = True) -> AnyPrediction:
        """Predict from one pass with the mean weights, which for a Bernoulli guide is standard dropout.

        A mixture of networks takes one pass of each. The arguments and the result are `predict`'s.
        """
        return self._predict(x, Job(Request(approximation="mean"), self.calibration), progress)

    def predict_by_moments(self, x: Raw, *, progress: bool = True) -> AnyPrediction:
        """Approximate `predict` with no draws, by propagating means and variances forward, and slopes back.

        It is for a network under a Bernoulli, concrete or mean-field guide. A layer that has no rule raises
        an error that names it. The arguments and the result are `predict`'s.
        """
        return self._predict(x, Job(Request(approximation="moments"), self.calibration), progress)

    @advising_on_memory(_FEWER)
    def sample(
        self,
        x: Raw,
        num_samples: int = 100,
        *,
        noise: bool = True,
        seed: int | None = None,
        progress: bool = True,
    ) -> Tensor:
        """Draw whole functions, or new targets, in the user's units and with the calibration.

        Each draw is one function across all the rows, so any sum or maximum over rows has its right spread.

        Args:
            x: N rows.
            num_samples: T.
            noise: Draw new targets. Otherwise give each function's expected targets, which have a gradient if
                `x` requires one.
            seed: Repeats the draws, and leaves torch's random stream alone.
            progress: Show a bar if the work takes more than a few seconds.

        Returns:
            For numbers, [T, N, D]. For classes, their positions in `probs`, [T, N], or without `noise` their
            probabilities, [T, N, C].

        Example:
            >>> totals = posterior.sample(next_year, 1000, seed=0).sum(1)
            >>> lower, upper = totals.quantile(0.025), totals.quantile(0.975)
        """
        checks.count("num_samples", num_samples)
        return self._sample(x, noise, num_samples, fresh_seed() if seed is None else seed, None, progress)

    def predict_interval(self, x: Raw, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central interval for each row's new target.

        After `conformalize`, it holds new targets at least that often, whether or not the model is right.

        Args:
            x: N rows.
            level: The probability that the interval holds.

        Returns:
            The lower and the upper ends, each [N, D].
        """
        prediction = self.predict(x) if self.conformal is None else self._conformal_prediction(x)
        if not isinstance(prediction, RegressionPrediction):
            raise ValueError(
                "A classifier has no interval. For sets of labels, use conformalize and predict_set."
            )
        if self.conformal is None:
            return prediction.interval(level)
        return prediction.conformal_interval(threshold(self.conformal, level))

    def predict_set(self, x: Raw, level: float = 0.95) -> Tensor:
        """After `conformalize`: for each row, a set of classes that holds its label with probability `level`.

        Returns:
            A mask over the classes, laid out as `probs` is.
        """
        limit = threshold(self.conformal, level)
        prediction = self._conformal_prediction(x)
        if not isinstance(prediction, ClassPrediction):
            raise ValueError("A regressor has no sets of labels. Use predict_interval.")
        return prediction.conformal_set(limit)

    def explain(
        self,
        x: Raw,
        num_samples: int | None = None,
        *,
        background: Raw | None = None,
        seed: int | None = None,
        progress: bool = True,
    ) -> Explanation:
        """Each raw column's share in each row's prediction, and in its width. It is for a table's model.

        Args:
            x: N rows.
            num_samples: The draws of the prediction that is explained, as in `predict`.
            background: Rows to measure the shares from. By default they imitate the training rows.
            seed: Chooses those draws, as in `predict`.
            progress: Show a bar if the work takes more than a few seconds.

        Returns:
            An `Explanation`, whose `base + shares.sum(1)` is the prediction's `mean` or `probs`.
        """
        return explain(self, x, num_samples, background, seed, progress)

    @advising_on_memory(_FEWER)
    def calibrate(
        self, x: Raw | Labelled, y: Array | None = None, *, num_samples: int | None = None, seed: int = 0
    ) -> Self:
        """Fit `calibration` to held-out rows, and discard any conformal scores.

        Args:
            x: Rows that training has not seen, or a Dataset or DataLoader of such rows with their targets.
            y: Their targets, unless `x` has them.
            num_samples: The draws to average.
            seed: Chooses those draws.

        Returns:
            This predictor.
        """
        checks.optional_counts(num_samples=num_samples)
        parts = []
        with progress_bar("calibrate", unit="row", brief=True) as bar:
            for index, (block, targets) in enumerate(self._labelled(x, y)):
                parts.append(held_out_curve(self, block, targets, num_samples, seed + index))
                bar.update(len(targets))
        self.calibration = HeldOut.join(parts).best_factor()
        self.conformal = None
        return self

    def conformalize(self, x: Raw, y: Array, *, num_samples: int | None = None, seed: int = 0) -> Self:
        """Score held-out rows, so that `predict_interval` and `predict_set` come with a guarantee.

        The arguments and the result are `calibrate`'s. Call that first, if at all.
        """
        scores = self.predict(x, num_samples, seed=seed, joint=True).nonconformity(self._targets(x, y))
        self.conformal = Conformal(scores.cpu(), num_samples, seed)
        return self

    def fit_novelty(self, x: Raw, held_out: Raw | None = None) -> Self:
        """Learn what the training inputs look like, so that predictions have a `novelty`.

        Args:
            x: The training inputs. A Dataset's targets are ignored.
            held_out: Familiar rows that a network has not trained on. It has fitted its training rows, so new
                ones can look stranger to it, and these correct the scale for that.

        Returns:
            This predictor.
        """
        features, are_inputs = self._features_of(thinned_blocks(self.encoded(x), MOST_ROWS))
        unseen = None
        if held_out is not None:
            try:
                unseen, _ = self._features_of(thinned_blocks(self.encoded(held_out), MOST_ROWS))
            except ValueError as error:
                raise ValueError(
                    f"held_out must be more inputs like x, and not the targets. {error}"
                ) from error
        self.familiar = Familiar.of(features, unseen, are_columns=are_inputs)
        if isinstance(self.encoder, ImageEncoder) and features.ndim == 2:  # a pretrained body sees enough
            self.familiar = self.familiar.with_pixels(thinned_blocks(self.encoded(x), MOST_ROWS))
        return self

    def export(
        self,
        path: PathLike,
        x: Raw,
        num_samples: int | None = None,
        *,
        seed: int = 0,
        level: float | None = None,
    ) -> None:
        """Write an ONNX file that gives what `predict(x, num_samples, seed=seed, joint=True)` does.

        Args:
            path: The file to write.
            x: A few rows. They give the shape and type of a row, and the file is checked on them.
            num_samples: The draws that the file holds.
            seed: Chooses those draws.
            level: For regression, adds the outputs `lower` and `upper`: the central interval at that level.
                After `conformalize` they are those of `predict_interval`, a classifier adds the `in_set` of
                `predict_set`, and the file holds the draws that the guarantee rests on.
        """
        checks.optional_counts(num_samples=num_samples)
        exporting.export(self.on_cpu(), path, x, num_samples, seed, level)

    def to_botorch(self, num_outputs: int | None = None) -> "BotorchModel":
        """This regressor as a BoTorch model, for its analytic and its Monte Carlo acquisition functions.

        It needs pyrobcnn's extra `botorch`. The model has no `fantasize`, so fit anew after each batch.

        Args:
            num_outputs: D, the number of targets. It is needed only where there are several and the model
                cannot tell without a row, as with a network whose noise varies with the input.

        Example:
            >>> acquisition = qLogNoisyExpectedImprovement(posterior.to_botorch(), x)
            >>> candidates, _ = optimize_acqf(acquisition, bounds, q=4, num_restarts=8, raw_samples=256)
        """
        checks.installed("botorch", "botorch", needed_by="to_botorch")
        checks.optional_counts(num_outputs=num_outputs)
        from pyrobcnn.prediction.for_botorch import BotorchModel, Source  # BoTorch is an extra

        known_outputs = self._num_targets()
        return BotorchModel(Source(self._moments, self._sets), num_outputs or known_outputs)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically. `load` reads it."""
        container.write(path, self.contents())

    def on_cpu(self) -> Self:
        """This predictor if it is on the CPU, and otherwise a copy that is."""
        if self.device.type == "cpu":
            return self
        with self._locked():
            return copy.deepcopy(self).to("cpu")

    def contents(self) -> Mapping[str, object]:
        """What a file holds, as a tree of plain values and tensors."""
        kind = "images" if isinstance(self.encoder, ImageEncoder) else "table"
        return {
            "calibration": self.calibration,
            "conformal": self.conformal,
            "encoder": self.encoder and {kind: asdict(self.encoder, dict_factory=_with_tensors)},
            "familiar": self.familiar and self.familiar.saved(),
            "imputer": self.imputer,
            "default_draws": self.default_draws,
            "metadata": self.metadata,
        }

    def _num_targets(self) -> int:
        """D, as far as the model can tell without a row, and otherwise 1. It raises for a classifier."""
        raise NotImplementedError

    def _sample(
        self, x: Raw, noise: bool, num_samples: int, seed: int, set_size: int | None, progress: bool
    ) -> Tensor:
        stream = Stream(derive(seed, "noise"), portable=True)
        request = Request(None, seed, stream, return_samples=True, set_size=set_size)
        with self._jobs(x, Job(request, self.calibration), "sample", progress) as jobs:
            parts = [
                self._sample_rows(block, job, num_samples, noise).to(rows.device(block))
                for block, job in jobs
            ]
        return torch.cat(parts, 1)

    def _sets(self, x: Tensor, noise: bool, num_samples: int, seed: int, set_size: int) -> Tensor:
        """Draws that are joint within each set of rows. Noisy ones have the gradient of their function."""
        functions = self._sample(x, False, num_samples, seed, set_size, False)
        if not noise:
            return functions
        return (
            self._sample(x.detach(), True, num_samples, seed, set_size, False)
            + functions
            - functions.detach()
        )

    def _moments(self, x: Tensor, noise: bool) -> tuple[Tensor, Tensor]:
        prediction = self.predict(x, seed=0, joint=True, progress=False)
        if not isinstance(prediction, RegressionPrediction):
            raise ValueError(ONLY_NUMBERS)
        return prediction.mean, (prediction.std if noise else prediction.epistemic_std) ** 2

    def _conformal_prediction(self, x: Raw) -> AnyPrediction:
        """From the functions that scored the held-out rows, as the guarantee needs."""
        _, num_samples, seed = cast(Conformal, self.conformal)
        return self.predict(x, num_samples, seed=seed, joint=True)

    def _job(
        self,
        num_samples: int | None,
        seed: int | None,
        joint: bool,
        adaptive: bool = False,
        return_samples: bool = False,
    ) -> Job:
        checks.optional_counts(num_samples=num_samples)
        if seed is None and self.default_draws is not None:
            count, seed = self.default_draws
            num_samples = num_samples or count
            joint = not adaptive
        seed = fresh_seed() if seed is None else seed
        request = Request(num_samples, seed if joint else None, Stream(seed), return_samples=return_samples)
        return Job(request, self.calibration, adaptive=adaptive)

    @advising_on_memory(_FEWER)
    def _predict(self, x: Raw, job: Job, progress: bool) -> AnyPrediction:
        parts: list[Prediction] = self._read_blocks(x, job, progress, lambda prediction: prediction)
        return cast(AnyPrediction, parts[0].join(parts))

    @advising_on_memory(_FEWER)
    def _read_blocks(
        self, x: Raw, job: Job, progress: bool, read: Callable[[AnyPrediction], Read]
    ) -> list[Read]:
        results = []
        novelties = []
        with self._jobs(x, job, "predict", progress) as jobs:
            for block, own in jobs:
                prediction = self._predict_rows(block, own).to(rows.device(block))
                results.append(read(cast(AnyPrediction, prediction)))
                if prediction.novelty is not None:
                    novelties.append(prediction.novelty)
        if novelties and not self.expects_novelty:
            warn_if_novel(torch.cat(novelties))
        return results


def _with_tensors(fields: list[tuple[str, object]]) -> dict[str, object]:
    """A file would hold an encoder's arrays as lists in its header, whose size is limited."""
    return {name: torch.from_numpy(own) if isinstance(own, np.ndarray) else own for name, own in fields}
