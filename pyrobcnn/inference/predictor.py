"""What a posterior and an ensemble share: they predict, calibrate and save alike."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import asdict, replace
from typing import Self, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyrobcnn import checks, rows
from pyrobcnn.data.images import ImageEncoder
from pyrobcnn.devices import advising_on_memory
from pyrobcnn.inference.conformal import Conformal, threshold
from pyrobcnn.inference.imputation import NUM_IMPUTATIONS, Imputed, Imputer
from pyrobcnn.inference.inputs import (
    Labelled,
    check_finite,
    input_blocks,
    thinned_blocks,
)
from pyrobcnn.inference.novelty import MOST_ROWS, Familiar, warn_if_novel
from pyrobcnn.inference.raw import Raw, TakesRaw
from pyrobcnn.inference.sampling import Request
from pyrobcnn.likelihoods.belief import owners
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Array, Inputs
from pyrobcnn.seeding import TURN, fresh_seed, seeded
from pyrobcnn.storage import container
from pyrobcnn.storage.atomic import PathLike

_DRAWS_AN_IMPUTATION = 10
_IMPUTED_VALUES = 2**16  # inputs whose imputations are held at a time
_FEWER = "Take fewer rows at a time, or fewer draws."


class Predictor(TakesRaw):
    """Its methods may be called from several threads, which then take turns.

    Attributes:
        calibration: The temperature of a classifier, or the factor on a regressor's spread.
        encoder: An estimator's preprocessing. With it, a DataFrame, a file or images may take the place of x.
        metadata: Yours to fill with plain values and tensors. It is saved with the model.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calibration = 1.0
        self.conformal: Conformal | None = None
        self.familiar: Familiar | None = None
        self.imputer: Imputer | None = None
        self.default_draws: tuple[int | None, int] | None = None  # how many, and their seed
        self.metadata: dict[str, object] = {}

    @property
    def device(self) -> torch.device:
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
    ) -> ClassPrediction | RegressionPrediction:
        """The likelihood's prediction, on the device of `x`. It has a gradient if `x` requires one.

        Args:
            x: An array, a tuple or dict of arrays, a Dataset or a DataLoader, with any number of rows.
            num_samples: The draws to average: 100 by default, or all those of `from_samples`. A GP with a
                Gaussian likelihood has a closed form and needs none.
            seed: Repeats the result, and leaves torch's random stream alone. Without one, a model from an
                estimator takes that estimator's own joint draws.
            return_samples: Keep the draws of f, as `samples`.
            joint: Make each draw one function across all rows. Otherwise each row's draws are
                right on their own, but rows are not correlated as they should be.
            adaptive: Stop drawing for a row once its label is settled. `num_samples` is then a cap.
            progress: Show a bar if the work takes more than a few seconds.
        """
        checks.optional_counts(num_samples=num_samples)
        if adaptive and (joint or return_samples):
            raise ValueError("adaptive=True is for classification, without `joint` or `return_samples`.")
        if seed is None and self.default_draws is not None:
            count, seed = self.default_draws
            num_samples = num_samples or count
            joint = not adaptive
        seed = fresh_seed() if seed is None else seed
        with seeded(seed, self.device):
            return self._in_blocks(
                x, Request(num_samples, seed if joint else None, return_samples, adaptive), progress
            )

    def predict_at_mean(self, x: Raw, *, progress: bool = True) -> ClassPrediction | RegressionPrediction:
        """One pass with the mean weights, which for a Bernoulli guide is standard dropout."""
        with TURN:
            return self._in_blocks(x, Request(at_mean=True), progress)

    def predict_by_moments(self, x: Raw, *, progress: bool = True) -> ClassPrediction | RegressionPrediction:
        """An approximation to `predict` from one pass, which carries means and variances in place of draws.

        It is for a network under a Bernoulli, concrete or mean-field guide. A layer that has no rule raises
        an error that names it.
        """
        with TURN:
            return self._in_blocks(x, Request(by_moments=True), progress)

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
        from pyrobcnn.inference.exporting import export  # ONNX is an extra, and slow to import

        export(self, path, x, num_samples, seed, level)

    @advising_on_memory(_FEWER)
    def calibrate(
        self, x: Raw | Labelled, y: Array | None = None, *, num_samples: int | None = None, seed: int = 0
    ) -> Self:
        """Fit `calibration` to held-out rows, given as `x` and `y` or as a Dataset or DataLoader."""
        checks.optional_counts(num_samples=num_samples)
        parts = []
        with torch.no_grad(), progress_bar("calibrate", unit="row", brief=True) as bar:
            request = Request(num_samples, advance=bar.update)
            for index, (block, targets) in enumerate(self._labelled(x, y)):
                with seeded(seed + index, self.device):
                    parts.append(self._held_out(block, targets, request))
            self.calibration, self.conformal = HeldOut.join(parts).best_factor(), None
        return self

    def fit_novelty(self, x: Raw, held_out: Raw | None = None) -> Self:
        """Learn what the training inputs `x` look like, so that predictions have a `novelty`.

        A network has fitted its training rows, so new ones can look stranger to it. `held_out`, familiar
        rows that it has not trained on, corrects the scale for that. A Dataset's targets are ignored.
        """
        blocks = thinned_blocks(self.encoded(x), MOST_ROWS)
        features, are_inputs = self._features_of(blocks)
        unseen = None
        if held_out is not None:
            try:
                unseen, _ = self._features_of(thinned_blocks(self.encoded(held_out), MOST_ROWS))
            except ValueError as error:
                raise ValueError(
                    f"held_out must be more inputs like x, and not the targets. {error}"
                ) from error
        self.familiar = Familiar.of(features, unseen, are_columns=are_inputs)
        return self

    def conformalize(self, x: Raw, y: Array, *, num_samples: int | None = None, seed: int = 0) -> Self:
        """Score held-out rows for `predict_interval` and `predict_set`.

        A later `calibrate` discards the scores.
        """
        scores = self._fixed(x, num_samples, seed).nonconformity(self._targets(x, y))
        self.conformal = Conformal(scores.cpu(), num_samples, seed)
        return self

    def predict_interval(self, x: Raw, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends, each [N, D], of the central interval for a new target.

        After `conformalize`, they hold new targets at least that often, whether or not the model is right.
        """
        if self.conformal is None:
            return _of_numbers(self.predict(x)).interval(level)
        limit = threshold(self.conformal, level)
        return _of_numbers(
            self._fixed(x, self.conformal.num_samples, self.conformal.seed)
        ).conformal_interval(limit)

    def predict_set(self, x: Raw, level: float = 0.95) -> Tensor:
        """After `conformalize`: a mask, shaped as `probs`, of sets that hold new labels that often."""
        limit, conformal = threshold(self.conformal, level), cast(Conformal, self.conformal)
        return cast(ClassPrediction, self._fixed(x, conformal.num_samples, conformal.seed)).conformal_set(
            limit
        )

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically. `load` reads it."""
        container.write(path, self.contents())

    def to(self, device: str | torch.device) -> Self:
        raise NotImplementedError

    def contents(self) -> Mapping[str, object]:
        """What a file holds."""
        encoder = self.encoder and {
            "images" if isinstance(self.encoder, ImageEncoder) else "table": asdict(self.encoder)
        }
        return {
            "calibration": self.calibration,
            "conformal": self.conformal,
            "encoder": encoder,
            "familiar": self.familiar and self.familiar.saved(),
            "imputer": self.imputer,
            "default_draws": self.default_draws,
            "metadata": self.metadata,
        }

    def holds_rows(self) -> bool:
        """Whether the model predicts from its training rows, which its files then hold."""
        raise NotImplementedError

    def kind(self, x: Inputs) -> str:
        """What it predicts for rows like these: classes, counts or real numbers."""
        raise NotImplementedError

    def predict_block(self, x: Inputs, first_row: int, request: Request, calibration: float) -> Prediction:
        raise NotImplementedError

    def held_out_block(self, x: Inputs, y: Tensor, request: Request, calibration: float) -> HeldOut:
        raise NotImplementedError

    def vectors(self, x: Inputs) -> Tensor | None:
        """Rows of real numbers are their own features, since a network flattens out how far away they lie."""
        raise NotImplementedError

    def expects_novelty(self) -> bool:
        """Whether novel rows are what the model is for, as they are for a forecast from time alone."""
        raise NotImplementedError

    def features(self, x: Inputs) -> Tensor:
        """What the network makes of each row, [N, F]."""
        raise NotImplementedError

    def predict_with_features(
        self, x: Inputs, first_row: int, request: Request, calibration: float
    ) -> tuple[Prediction, Tensor]:
        return self.predict_block(x, first_row, request, calibration), self.features(x)

    def class_draws(self, x: Inputs, request: Request, calibration: float) -> tuple[Tensor, Tensor]:
        """Each draw's probabilities, [T, N, C], and its share of the prediction, [T]."""
        raise NotImplementedError

    def _features_of(self, blocks: Iterable[Inputs]) -> tuple[Tensor, bool]:
        """And whether they are the inputs themselves."""
        parts = []
        with progress_bar("novelty", unit="row", brief=True) as bar:
            for block in blocks:
                block = self.completed(block)
                check_finite("x", block, None)
                self.kind(block)
                vectors = self.vectors(block)
                parts.append((self.features(block) if vectors is None else vectors).cpu())
                bar.update(rows.count(block))
        return torch.cat(parts), vectors is not None

    def completed(self, x: Inputs) -> Inputs:
        """`x` with one plausible value in each unknown cell."""
        if (imputed := self._imputed(x)) is None:
            return x
        return torch.cat([imputed.complete, imputed.imputations])[imputed.entries[0]]

    def _has_unknowns(self, x: Inputs) -> bool:
        is_table = isinstance(x, Tensor) and x.shape[1:] == (getattr(self.encoder, "width", None),)
        return is_table and self.imputer is not None and bool(self.imputer.unknown(cast(Tensor, x)).any())

    def _imputed(self, x: Inputs) -> Imputed | None:
        return cast(Imputer, self.imputer).impute(cast(Tensor, x)) if self._has_unknowns(x) else None

    def _held_out(self, x: Inputs, y: Tensor, request: Request) -> HeldOut:
        if (imputed := self._imputed(x)) is None:
            return self.held_out_block(x, y, request, 1.0)
        versions = torch.cat([imputed.complete, imputed.imputations])
        targets = y[owners(imputed.entries).to(y.device)]
        return self.held_out_block(versions, targets, request, 1.0).pooled(imputed.entries)

    def _over_unknowns(self, x: Inputs, first_row: int, request: Request) -> Prediction:
        """A row with unknown cells gets the mixture of the predictions for its imputations."""
        if not self._has_unknowns(x):
            return self.with_novelty(x, first_row, request)
        parts = []
        for some in rows.slices(rows.count(x), max(1, _IMPUTED_VALUES // rows.row_size(x))):
            block = rows.single(rows.take(x, some), "A table")
            check_finite("x", block.masked_fill(block.isnan(), 0), first_row + some.start)
            imputed = self._imputed(block)
            parts.append(self.pooled(imputed, request) if imputed else self.with_novelty(block, 0, request))
        return parts[0].join(parts)

    def pooled(self, imputed: Imputed, request: Request) -> Prediction:
        parts = [self.with_novelty(imputed.complete, 0, request)] if len(imputed.complete) else []
        each = replace(request, advance=lambda count: request.advance(count / NUM_IMPUTATIONS))
        if not request.return_samples:
            each = replace(each, num_samples=_DRAWS_AN_IMPUTATION)
        parts.append(self.with_novelty(imputed.imputations, 0, each))
        return parts[0].join(parts).pooled(imputed.entries)

    def with_novelty(self, x: Inputs, first_row: int, request: Request) -> Prediction:
        if self.familiar is None:
            return self.predict_block(x, first_row, request, self.calibration)
        if (features := self.vectors(x)) is not None:
            prediction = self.predict_block(x, first_row, request, self.calibration)
        else:
            prediction, features = self.predict_with_features(x, first_row, request, self.calibration)
        return prediction.changed(novelty=self.familiar.novelty(features))

    def _fixed(self, x: Raw, num_samples: int | None, seed: int) -> Prediction:
        """From one set of functions, whatever the rows, as the conformal guarantee needs."""
        return self.predict(x, num_samples, seed=seed, joint=True)

    @advising_on_memory(_FEWER)
    def _in_blocks(self, x: Raw, request: Request, progress: bool) -> ClassPrediction | RegressionPrediction:
        data = self.encoded(x, detach=False)
        if isinstance(data, Dataset | DataLoader):
            sized = data.dataset if isinstance(data, DataLoader) else data
            total, differentiable = len(sized) if isinstance(sized, Sized) else None, False
        else:
            total, differentiable = rows.count(data), any(t.requires_grad for t in rows.tensors(data))
        parts, first_row = [], 0
        with (
            torch.set_grad_enabled(differentiable and torch.is_grad_enabled()),
            progress_bar("predict", total, shown=progress, unit="row", brief=True) as bar,
        ):
            for block in input_blocks(data):
                part = self._over_unknowns(block, first_row, replace(request, advance=bar.update))
                parts.append(part.to(rows.device(block)))
                first_row += rows.count(block)
            prediction = parts[0].join(parts)
        if prediction.novelty is not None and not self.expects_novelty():
            warn_if_novel(prediction.novelty)
        return cast(ClassPrediction | RegressionPrediction, prediction)


def _of_numbers(prediction: Prediction) -> RegressionPrediction:
    if not isinstance(prediction, RegressionPrediction):
        raise ValueError(
            "A classifier has no interval. For sets of labels, use conformalize and predict_set."
        )
    return prediction
