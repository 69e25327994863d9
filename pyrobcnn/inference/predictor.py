"""What a posterior and an ensemble share: they predict, calibrate and save alike."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Self, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from pyrobcnn import checks, rows
from pyrobcnn.inference.inputs import Labelled, Stream, input_blocks, labelled_blocks
from pyrobcnn.inference.sampling import Request
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.rows import Array, Arrays, Inputs
from pyrobcnn.seeding import TURN, fresh_seed, seeded
from pyrobcnn.storage import container
from pyrobcnn.storage.atomic import PathLike


class Predictor:
    """Its methods may be called from several threads, which then take turns.

    Attributes:
        calibration: The temperature of a classifier, or the factor on a regressor's spread.
        metadata: Yours to fill with plain values and tensors. It is saved with the model.
    """

    def __init__(self) -> None:
        self.calibration = 1.0
        self.metadata: dict[str, object] = {}

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def predict(
        self,
        x: Arrays | Stream,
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
            seed: Repeats the result, and leaves torch's random stream alone.
            return_samples: Keep the draws of f, as `samples`.
            joint: Make each draw one function across all rows. Otherwise each row's draws are
                right on their own, but rows are not correlated as they should be.
            adaptive: Stop drawing for a row once its label is settled. `num_samples` is then a cap.
            progress: Show a bar if the work takes more than a few seconds.
        """
        checks.optional_counts(num_samples=num_samples)
        if adaptive and (joint or return_samples):
            raise ValueError("adaptive=True is for classification, without `joint` or `return_samples`.")
        seed = fresh_seed() if seed is None else seed
        with seeded(seed, self.device):
            return self._in_blocks(
                x, Request(num_samples, seed if joint else None, return_samples, adaptive), progress
            )

    def predict_at_mean(
        self, x: Arrays | Stream, *, progress: bool = True
    ) -> ClassPrediction | RegressionPrediction:
        """One pass with the mean weights, which for a Bernoulli guide is standard dropout."""
        with TURN:
            return self._in_blocks(x, Request(at_mean=True), progress)

    def calibrate(
        self, x: Arrays | Labelled, y: Array | None = None, *, num_samples: int | None = None, seed: int = 0
    ) -> Self:
        """Fit `calibration` to held-out rows, given as `x` and `y` or as a Dataset or DataLoader."""
        checks.optional_counts(num_samples=num_samples)
        parts = []
        with torch.no_grad(), _bar("calibrate", None, shown=True) as bar:
            request = Request(num_samples, advance=bar.update)
            for index, (block, targets) in enumerate(labelled_blocks(x if y is None else (x, y))):
                with seeded(seed + index, self.device):
                    parts.append(self.held_out_block(block, targets, request, 1.0))
            self.calibration = HeldOut.join(parts).best_factor()
        return self

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically. `load` reads it."""
        container.write(path, self.contents())

    def to(self, device: str | torch.device) -> Self:
        raise NotImplementedError

    def contents(self) -> Mapping[str, object]:
        """What a file holds."""
        return {"calibration": self.calibration, "metadata": self.metadata}

    def kind(self, x: Inputs) -> str:
        """What it predicts for rows like these: classes, counts or real numbers."""
        raise NotImplementedError

    def predict_block(self, x: Inputs, first_row: int, request: Request, calibration: float) -> Prediction:
        raise NotImplementedError

    def held_out_block(self, x: Inputs, y: Tensor, request: Request, calibration: float) -> HeldOut:
        raise NotImplementedError

    def _in_blocks(
        self, x: Arrays | Stream, request: Request, progress: bool
    ) -> ClassPrediction | RegressionPrediction:
        data: Inputs | Stream
        if isinstance(x, Dataset | DataLoader):
            data, sized = x, x.dataset if isinstance(x, DataLoader) else x
            total, differentiable = len(sized) if isinstance(sized, Sized) else None, False
        else:
            data = rows.as_inputs(x, detach=False)
            total, differentiable = rows.count(data), any(t.requires_grad for t in rows.tensors(data))
        parts, first_row = [], 0
        with (
            torch.set_grad_enabled(differentiable and torch.is_grad_enabled()),
            _bar("predict", total, progress) as bar,
        ):
            for block in input_blocks(data):
                part = self.predict_block(
                    block, first_row, replace(request, advance=bar.update), self.calibration
                )
                parts.append(part.to(rows.device(block)))
                first_row += rows.count(block)
            return cast(ClassPrediction | RegressionPrediction, parts[0].join(parts))


def _bar(name: str, total: int | None, shown: bool) -> tqdm:
    counts = "{desc}: {n:.0f} rows [{elapsed}]" if total is None else "{l_bar}{bar}| [{elapsed}<{remaining}]"
    return tqdm(desc=name, total=total, bar_format=counts, delay=3, leave=False, disable=not shown)
