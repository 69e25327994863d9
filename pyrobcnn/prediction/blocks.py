"""The machinery beneath a predictor's methods: blocks of rows, their unknown cells, and their novelty."""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyrobcnn import rows
from pyrobcnn.latent import Request
from pyrobcnn.likelihoods.belief import owners
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.conformal import Conformal
from pyrobcnn.prediction.imputation import NUM_IMPUTATIONS, Imputed, Imputer
from pyrobcnn.prediction.inputs import check_finite, input_blocks, vectors_in_one_block
from pyrobcnn.prediction.novelty import Familiar
from pyrobcnn.prediction.raw import Raw, TakesRaw
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream, derive

_DRAWS_AN_IMPUTATION = 10
_SAMPLED_IMPUTATIONS = 512  # imputed rows, about, that one group of draws is taken across
_IMPUTED_VALUES = 2**16  # inputs whose imputations are held at a time


@dataclass(frozen=True)
class Job:
    """One call's work on a block of rows.

    Attributes:
        request: What each guide is asked for.
        calibration: The factor of the predictor, and of the ensembles around it.
        first_row: The block's place in the user's data, for messages. None if the rows have no places.
        adaptive: Whether to stop drawing for a row once its label is settled.
        checks_values: Whether to look for NaN, which an exported graph cannot.
        advance: Told how many more rows are done.
    """

    request: Request
    calibration: float = 1.0
    first_row: int | None = None
    adaptive: bool = False
    checks_values: bool = True
    advance: Callable[[float], object] = float

    def counting(self, share: float) -> "Job":
        """The same job, in which a row counts as that share of one."""
        return replace(self, advance=lambda count: self.advance(share * count))


class BlockPredictor(TakesRaw):
    """What a posterior or an ensemble does with one block of encoded rows, and what is built on that.

    A subclass implements the methods that raise NotImplementedError here. All are private to this package.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calibration = 1.0
        self.conformal: Conformal | None = None
        self.familiar: Familiar | None = None
        self.imputer: Imputer | None = None

    def _locked(self) -> AbstractContextManager[object]:
        """A context in which no other thread uses the models."""
        raise NotImplementedError

    def _kind(self, x: Inputs) -> str:
        """What it predicts for rows like these: classes, counts or real numbers."""
        raise NotImplementedError

    def _predict_block(self, x: Inputs, job: Job) -> Prediction:
        raise NotImplementedError

    def _sample_block(self, x: Inputs, job: Job, num_samples: int, noise: bool) -> Tensor:
        raise NotImplementedError

    def _held_out_block(self, x: Inputs, y: Tensor, job: Job) -> HeldOut:
        raise NotImplementedError

    def _class_draws(self, x: Inputs, job: Job) -> tuple[Tensor, Tensor]:
        """Each draw's probabilities, [T, N, C], and its share of the prediction, [T]."""
        raise NotImplementedError

    def _vectors(self, x: Inputs) -> Tensor | None:
        """Rows of real numbers are their own features, since a network flattens out how far away they lie."""
        raise NotImplementedError

    def _features(self, x: Inputs) -> Tensor:
        """What the network makes of each row, [N, F]."""
        raise NotImplementedError

    def _predict_with_features(self, x: Inputs, job: Job) -> tuple[Prediction, Tensor]:
        return self._predict_block(x, job), self._features(x)

    def _predict_imputations(self, x: Tensor, job: Job) -> Prediction:
        """The prediction of N rows from the K imputations of each, [K × N, Q]."""
        if not job.request.return_samples:
            job = replace(job, request=replace(job.request, num_samples=_DRAWS_AN_IMPUTATION))
        prediction = self._predict_block(x, job)
        return prediction.pooled(torch.arange(len(x), device=x.device).view(NUM_IMPUTATIONS, -1))

    @contextmanager
    def _jobs(self, x: Raw, job: Job, name: str, progress: bool) -> Iterator[Iterator[tuple[Inputs, Job]]]:
        """Each block of `x` with its job. Within, gradients are on only if `x` requires them."""
        data = self.encoded(x, detach=False)
        if isinstance(data, Dataset | DataLoader):
            sized = data.dataset if isinstance(data, DataLoader) else data
            total = len(sized) if isinstance(sized, Sized) else None
            is_differentiable = False
        else:
            total = rows.count(data)
            is_differentiable = any(tensor.requires_grad for tensor in rows.tensors(data))
        blocks = input_blocks(data)
        if job.request.return_samples and job.request.joint:
            blocks = vectors_in_one_block(blocks)

        def each(advance: Callable[[float], object]) -> Iterator[tuple[Inputs, Job]]:
            first_row = 0
            for block in blocks:
                yield block, replace(job, first_row=first_row, advance=advance)
                first_row += rows.count(block)

        with torch.set_grad_enabled(is_differentiable and torch.is_grad_enabled()):
            if not progress or total == 1:  # even a hidden bar adds a fiftieth to one image's time
                yield each(float)
                return
            with progress_bar(name, total, unit="row", brief=True) as bar:
                yield each(bar.update)

    def _predict_rows(self, x: Inputs, job: Job) -> Prediction:
        """A row with unknown cells gets the mixture of the predictions for its imputations."""
        if not self._has_unknowns(x):
            return self._with_novelty(x, job)
        table = cast(Tensor, x)
        check_finite("x", table.masked_fill(table.isnan(), 0), job.first_row)
        job = replace(job, first_row=None)
        parts = []
        for some in rows.slices(len(table), max(1, _IMPUTED_VALUES // table.shape[1])):
            imputed = self._imputed(table[some])
            parts.append(
                self._over_imputations(imputed, job) if imputed else self._with_novelty(table[some], job)
            )
        return parts[0].join(parts)

    def _over_imputations(self, imputed: Imputed, job: Job) -> Prediction:
        prediction = self._predict_imputations(imputed.imputations, job.counting(1 / NUM_IMPUTATIONS))
        if self.familiar is not None:  # a row is as familiar as its most familiar version
            vectors = self._vectors(imputed.imputations)
            novelty = self.familiar.novelty(
                self._features(imputed.imputations) if vectors is None else vectors
            )
            prediction = prediction.changed(novelty=novelty.view(NUM_IMPUTATIONS, -1).amin(0))
        if not len(imputed.complete):
            return prediction
        both = prediction.join([self._with_novelty(imputed.complete, job), prediction])
        return both.pooled(imputed.entries[:1])

    def _with_novelty(self, x: Inputs, job: Job) -> Prediction:
        if self.familiar is None:
            return self._predict_block(x, job)
        features = self._vectors(x)
        if features is None:
            prediction, features = self._predict_with_features(x, job)
        else:
            prediction = self._predict_block(x, job)
        return prediction.changed(novelty=self.familiar.novelty(features, x))

    def _sample_rows(self, x: Inputs, job: Job, num_samples: int, noise: bool) -> Tensor:
        """Each draw takes one imputation of each row that has unknown cells, at random.

        A GP's cost is cubic in the rows, so with many imputed rows each group of draws sees only a few
        imputations of each.
        """
        imputed = self._imputed(x)
        if imputed is None:
            return self._sample_block(x, job, num_samples, noise)
        versions = imputed.versions()
        wanted = math.ceil(len(imputed.imputations) / _SAMPLED_IMPUTATIONS)
        num_groups = min(wanted, NUM_IMPUTATIONS, num_samples)
        per_group = math.ceil(NUM_IMPUTATIONS / num_groups)
        stream = cast(Stream, job.request.stream)
        with stream:
            shuffled = imputed.entries.cpu().gather(0, torch.rand(imputed.entries.shape).argsort(0))
            groups = torch.randperm(num_samples).tensor_split(num_groups)

        parts = []
        for index, group in enumerate(groups):
            turns = (index * per_group + torch.arange(per_group)) % NUM_IMPUTATIONS
            needed, positions = shuffled[turns].unique(return_inverse=True)
            seed = derive(job.request.joint_seed or 0, "imputations", index)
            share = rows.count(x) / len(needed) / num_groups
            own = replace(job.counting(share), request=replace(job.request, joint_seed=seed), first_row=None)
            draws = self._sample_block(rows.take(versions, needed), own, len(group), noise)
            with stream:
                chosen = positions.gather(0, torch.randint(per_group, (len(group), rows.count(x))))
            parts.append(torch.stack([draw[some] for draw, some in zip(draws, chosen, strict=True)]))
        return torch.cat(parts)[torch.cat(groups).argsort()]

    def _features_of(self, blocks: Iterable[Inputs]) -> tuple[Tensor, bool]:
        """What `novelty` compares, [N, F], and whether that is the inputs themselves."""
        parts = []
        with progress_bar("novelty", unit="row", brief=True) as bar:
            for block in map(self._completed, blocks):
                check_finite("x", block, None)
                self._kind(block)
                vectors = self._vectors(block)
                parts.append((self._features(block) if vectors is None else vectors).cpu())
                bar.update(rows.count(block))
        return torch.cat(parts), vectors is not None

    def _completed(self, x: Inputs) -> Inputs:
        """`x` with one plausible value in each unknown cell."""
        imputed = self._imputed(x)
        return x if imputed is None else imputed.versions()[imputed.entries[0]]

    def _imputed(self, x: Inputs) -> Imputed | None:
        return cast(Imputer, self.imputer).impute(cast(Tensor, x)) if self._has_unknowns(x) else None

    def _has_unknowns(self, x: Inputs) -> bool:
        if self.imputer is None or not isinstance(x, Tensor):
            return False
        return x.shape[1:] == (getattr(self.encoder, "width", None),) and bool(self.imputer.unknown(x).any())


@torch.no_grad()
def held_out_curve(
    predictor: BlockPredictor, x: Inputs, y: Tensor, num_samples: int | None, seed: int
) -> HeldOut:
    """The log density of each of a block's targets, as a function of the predictor's calibration."""
    job = Job(Request(num_samples, stream=Stream(seed)))
    imputed = predictor._imputed(x)
    if imputed is None:
        return predictor._held_out_block(x, y, job)
    targets = y[owners(imputed.entries).to(y.device)]
    return predictor._held_out_block(imputed.versions(), targets, job).pooled(imputed.entries)
