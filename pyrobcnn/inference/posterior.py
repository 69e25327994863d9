"""A trained model with its guide: what predicts, and what is saved."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from tqdm.auto import tqdm

from pyrobcnn import checks
from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.calibration import best_scale, best_temperature
from pyrobcnn.inference.history import History
from pyrobcnn.inference.inputs import blocks, check_inputs, check_pair, is_streamed, labelled_blocks
from pyrobcnn.inference.ranks import resolve_device
from pyrobcnn.inference.sampling import Sampler, chunk_shape
from pyrobcnn.inference.summaries import ClassSummary, RegressionSummary, Summary
from pyrobcnn.inference.units import Units
from pyrobcnn.models.base import Model
from pyrobcnn.models.likelihoods import RegressionLikelihood
from pyrobcnn.seeding import fresh_seed, seeded
from pyrobcnn.storage import container
from pyrobcnn.storage import state as storage
from pyrobcnn.storage.atomic import PathLike


class Posterior:
    """Predicts with a model and its guide as they stand, so it can watch a training loop of your own.

    Attributes:
        history: The record of `fit`.
        calibration: The temperature of a classifier, or the factor on a regressor's spread.
        units: How an estimator standardised the data, which `predict` applies and undoes.
        metadata: Yours to fill with plain values and tensors. It is saved with the model.
    """

    def __init__(self, model: Model, guide: Guide) -> None:
        if not isinstance(guide, Guide):
            raise TypeError(
                f"Expected a guide from pyrobcnn.guides, such as BernoulliGuide(model), but got "
                f"{type(guide).__name__}. Pyro's own guides run under pyro.infer.SVI and Predictive."
            )
        if guide.model is not model:
            raise ValueError(f"This guide was built for another model. Pass {type(guide).__name__}(model).")
        self.model, self.guide = model, guide
        self.history = History()
        self.calibration = 1.0
        self.units: Units | None = None
        self.metadata: dict[str, Any] = {}

    def predict(
        self,
        x: Any,
        num_samples: int = 100,
        *,
        seed: int | None = None,
        return_samples: bool = False,
        joint: bool = False,
        adaptive: bool = False,
        progress: bool = True,
    ) -> Any:
        """A `ClassPrediction` or a `RegressionPrediction`, on the device of `x`.

        Args:
            x: An array, Dataset or DataLoader with any number of rows.
            num_samples: The draws to average. A GP regressor has a closed form and needs none.
            seed: Repeats the result, and leaves torch's random stream alone.
            return_samples: Keep the draws of f, as `samples`.
            joint: Make each draw one function across all rows. Otherwise each row's draws are
                right on their own, but rows are not correlated as they should be.
            adaptive: Stop drawing for a row once its label is settled. `num_samples` is then a cap.
            progress: Show a bar if the work takes more than a few seconds.
        """
        checks.count("num_samples", num_samples)
        summary = self._summary()
        if adaptive and (joint or return_samples or isinstance(summary, RegressionSummary)):
            raise ValueError("adaptive=True is for classification, without `joint` or `return_samples`.")
        seed = fresh_seed() if seed is None else seed

        def predict_block(x: Tensor, advance: Callable[[int], object]) -> Any:
            sampler = Sampler(self.guide, summary, advance, seed if joint else None)
            if isinstance(summary, RegressionSummary) and (moments := self.guide.moments(x)) is not None:
                samples = sampler.samples(x, num_samples) if return_samples else None
                advance(0 if return_samples else len(x))
                return dataclasses.replace(summary.from_moments(*moments), samples=samples)
            if return_samples:
                return sampler.predict_from(sampler.samples(x, num_samples))
            return (sampler.predict_adaptively if adaptive else sampler.predict)(x, num_samples)

        with seeded(seed, self.model.anchor.device):
            return self._in_blocks(x, predict_block, progress)

    def predict_at_mean(self, x: Any, *, progress: bool = True) -> Any:
        """One pass with the mean weights, which for a Bernoulli guide is standard dropout."""

        def predict_block(x: Tensor, advance: Callable[[int], object]) -> Any:
            rows, _ = chunk_shape(self.guide, x, 1)
            f = torch.cat([self.guide.at_mean(chunk) for chunk in x.split(rows)])
            advance(len(x))
            prediction = Sampler(self.guide, self._summary(), advance).predict_from(f[None])
            return dataclasses.replace(prediction, samples=None)

        return self._in_blocks(x, predict_block, progress)

    def calibrate(self, x: Any, y: Any = None, *, num_samples: int = 100, seed: int = 0) -> Self:
        """Fit `calibration` to held-out rows, given as `x` and `y` or as a Dataset or DataLoader."""
        data = x if y is None else (x, y)
        targets, parts = [], []
        summary, plain = self._summary(), copy.copy(self)
        plain.calibration = 1.0
        for index, (rows, block_y) in enumerate(labelled_blocks(data)):
            check_pair(self.guide, self._inputs(rows), block_y, None)
            keep = isinstance(summary, ClassSummary)
            parts.append(plain.predict(rows, num_samples, seed=seed + index, return_samples=keep))
            targets.append(block_y)
        prediction, y = parts[0].join(parts), torch.cat(targets)
        if isinstance(summary, ClassSummary):
            logits = summary.likelihood.logits(prediction.samples)
            self.calibration = best_temperature(logits, prediction.targets(y))
        else:
            self.calibration = best_scale(prediction, y)
        return self

    def to(self, device: str | torch.device) -> Self:
        """Move the model and the guide."""
        device = resolve_device(device)
        self.model.to(device)
        self.guide.to(device)
        return self

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically. `load` reads it."""
        container.write(path, contents(self))

    def _inputs(self, x: Tensor) -> Tensor:
        return self.model.inputs(x if self.units is None else self.units.inputs(x))

    def _summary(self) -> Summary:
        likelihood: Any = self.model.likelihood
        kind = RegressionSummary if isinstance(likelihood, RegressionLikelihood) else ClassSummary
        return kind(likelihood, self.calibration)

    @torch.no_grad()
    def _in_blocks(self, data: Any, predict_block: Callable[..., Any], progress: bool) -> Any:
        if isinstance(data, DataLoader) and (data.drop_last or isinstance(data.sampler, RandomSampler)):
            raise ValueError("This DataLoader would shuffle or drop rows. Pass its `dataset` instead.")
        sized = data.dataset if isinstance(data, DataLoader) else data
        total = len(sized) if hasattr(sized, "__len__") and getattr(sized, "shape", None) != () else None
        parts, first_row = [], 0
        bar = tqdm(desc="predict", total=total, unit="row", delay=3, leave=False, disable=not progress)
        with bar:
            for block, *_ in blocks(data if is_streamed(data) else (data,)):
                x = self._inputs(block)
                check_inputs(self.guide, x, first_row)
                parts.append(predict_block(x, bar.update).to(block.device))
                first_row += len(x)
        prediction = parts[0].join(parts)
        return prediction if self.units is None else self.units.restore(prediction)


def contents(posterior: Posterior) -> dict[str, Any]:
    """What a file holds of a posterior."""
    return storage.pack(posterior.guide) | {
        "history": dataclasses.asdict(posterior.history),
        "calibration": posterior.calibration,
        "units": None if posterior.units is None else vars(posterior.units),
        "metadata": posterior.metadata,
    }


def load(
    path: PathLike, net: nn.Module | None = None, *, classes: Iterable[type] = (), device: str = "cpu"
) -> Posterior:
    """Read a saved model or a checkpoint. No code in the file is ever run.

    Args:
        path: The file.
        net: An instance of your own network, if the model wraps one. Its weights don't matter.
        classes: Your own guide or likelihood classes, if the file has any.
        device: Where to put the model.
    """
    saved = container.read(path)
    try:
        guide = storage.unpack(saved, net, classes)
        posterior = Posterior(guide.model, guide)
        posterior.history = History(**saved["history"])
        posterior.units = None if saved["units"] is None else Units(**saved["units"])
        posterior.calibration, posterior.metadata = saved["calibration"], saved["metadata"]
    except storage.UnknownClassError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = "is damaged" if net is None else "was not saved from a network like the `net` given"
        raise ValueError(f"{path} {cause}: {error}") from error
    return posterior.to(device)
