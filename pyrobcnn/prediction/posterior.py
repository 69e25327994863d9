"""A trained model with its guide: what predicts, and what is saved."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Self, cast

import torch
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.devices import resolve_device
from pyrobcnn.guides.auto import adapted
from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.guides.sampled import SampledGuide
from pyrobcnn.latent import Latent, Request
from pyrobcnn.likelihoods.binary import BinaryLikelihood
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.summary import Summary
from pyrobcnn.models.base import Model
from pyrobcnn.models.gp.base import GaussianProcess
from pyrobcnn.prediction.blocks import Job
from pyrobcnn.prediction.derived import Derived
from pyrobcnn.prediction.features import Tap
from pyrobcnn.prediction.history import History
from pyrobcnn.prediction.imputation import NUM_IMPUTATIONS
from pyrobcnn.prediction.inputs import check_inputs, check_pair
from pyrobcnn.prediction.predictor import ONLY_NUMBERS, Predictor
from pyrobcnn.prediction.units import Units
from pyrobcnn.rows import Array, Inputs
from pyrobcnn.seeding import Stream, derive
from pyrobcnn.storage.state import pack

NO_ONE_NETWORK = "This model is a mixture of several, so no one network is its mean. Use predict_at_mean."


class Posterior(Predictor):
    """Predicts with a model and its guide as they stand, so it can watch a training loop of your own.

    Attributes:
        history: The record of `fit`.
        units: How an estimator standardised the data, which `predict` applies and undoes.
        derived: What an estimator made of a table's levels and dates, before it standardised them.
    """

    def __init__(self, model: Model, guide: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.guide = guide
        self.history = History()
        self.units: Units | None = None
        self.derived: Derived | None = None

    @classmethod
    def from_samples(cls, model: Model, samples: Mapping[str, Tensor]) -> Self:
        """From draws of the model's sites, such as `mcmc.get_samples()`. It takes a copy of the model."""
        with model.lock:
            model = copy.deepcopy(model)
        posterior = cls(model, SampledGuide.of(model, samples))
        posterior.family.own_model()
        return posterior

    @property
    def guide(self) -> nn.Module:
        """The guide that was given. `family` is the same, or for one of Pyro's its adapter."""
        return self.family.unwrapped()

    @guide.setter
    def guide(self, guide: nn.Module) -> None:
        self.family = adapted(self.model, guide)

    @property
    def device(self) -> torch.device:
        return self.model.anchor.device

    def to(self, device: str | torch.device) -> Self:
        """Move the model and the guide."""
        device = resolve_device(device)
        with self.model.lock:
            self.model.to(device)
            self.family.to(device)
        return self

    def mean_network(self) -> nn.Module:
        """A plain copy of the network with the trained mean weights, in evaluation mode.

        It is on the CPU if the network that you wrapped was, wherever it has been trained.
        """
        if isinstance(self.family, MembersGuide):
            raise ValueError(NO_ONE_NETWORK)
        with self._locked():
            return self.model.network_with(self.family.means())

    @torch.no_grad()
    def log_evidence(self, x: Inputs, y: Array, *, seed: int = 0) -> float:
        """The log marginal likelihood, log p(y | x), for choosing between models of the same targets.

        It is exact for `ExactGP`, Laplace's estimate under `LaplaceGuide`, and otherwise the ELBO, which is
        a lower bound. A guide whose objective is no bound, as with dropout or a point estimate, refuses.

        Args:
            x: All N training rows.
            y: Their targets.
            seed: Chooses the draws, where the bound has no closed form.

        Returns:
            The total over the rows, in nats, for y in your own units.
        """
        if self.units is not None or self.encoder is not None:
            raise ValueError(
                "An estimator's model is chosen and calibrated on held-out rows, so it has no evidence. "
                "Build a model and a guide, and train them with fit."
            )
        x = self._inputs(rows.as_inputs(x))
        y = rows.as_tensor("y", y).to(self.device)
        with self._locked(), Stream(seed):
            check_pair(self.family, x, y, None)
            return float(self.family.log_evidence(x, y))

    def detached(self) -> Self:
        """A copy that no later training changes. A new guide on its model starts from the trained weights."""
        with self._locked():
            twin = copy.deepcopy(self, {id(self.model.ledger): None})
            twin.family.own_model()
        return twin

    def contents(self) -> Mapping[str, object]:
        own = {
            "history": dataclasses.asdict(self.history),
            "units": self.units and vars(self.units),
            "derived": self.derived,
        }
        with self._locked():
            return {**pack(self.family), **own, **super().contents()}

    @property
    def holds_rows(self) -> bool:
        return self.model.holds_rows

    @property
    def expects_novelty(self) -> bool:
        return self.model.expects_novelty

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The model then also holds this guide's own values."""
        with self.model.lock:
            self.family.build()
            self.family.take_model(trains=False)
            yield

    def _kind(self, x: Inputs) -> str:
        f = self.model.example_output(self._inputs(x))
        return self._summary(f, 1.0).describe(f)

    def _num_targets(self) -> int:
        if isinstance(self.model.likelihood, CategoricalLikelihood | BinaryLikelihood):
            raise ValueError(ONLY_NUMBERS)
        if self.units is not None and self.units.y_mean is not None:
            return self.units.y_mean.numel()
        if isinstance(self.model, GaussianProcess) and self.model.likelihood.is_additive:
            return self.model.num_outputs
        return len(getattr(self.model.likelihood, "noise", [None]))

    def _predict_block(self, x: Inputs, job: Job, tap: Tap | None = None) -> Prediction:
        with self._working(x, job) as (x, summary):
            if job.adaptive:
                return self._predict_adaptively(x, job, summary)
            parts = []
            for some, chunk in self._chunks(x, job.request, job.advance):
                with nullcontext() if tap is None else tap.watching(rows.count(chunk)):
                    parts.append(self._predict_chunk(chunk, job.request, summary.at(some)))
            return parts[0].join(parts)

    def _predict_imputations(self, x: Tensor, job: Job) -> Prediction:
        """With the default draws, each imputation meets only one of a table's networks."""
        request = job.request
        is_default = request.approximation == "sampling" and request.num_samples is None
        is_plain = is_default and not (job.adaptive or request.return_samples)
        if not (is_plain and isinstance(self.family, MembersGuide) and self.family.balanced):
            return super()._predict_imputations(x, job)
        with self._working(x, job) as (inputs, summary):
            versions = cast(Tensor, inputs).unflatten(0, (NUM_IMPUTATIONS, -1))
            latent = self.family.predict_over(versions, job.request)
            entries = torch.arange(len(x), device=self.device).view(NUM_IMPUTATIONS, -1)
            prediction = summary.predict_pooled(latent, entries)
        job.advance(len(x))
        return prediction

    def _predict_chunk(self, x: Inputs, request: Request, summary: Summary) -> Prediction:
        latent = self.family.predict_f(x, request)
        if not request.return_samples:
            return summary.predict(latent)
        latent, draws = latent.with_draws(self.family.num_draws(request.num_samples))
        return summary.predict(latent).changed(samples=summary.samples(draws))

    def _predict_adaptively(self, x: Inputs, job: Job, summary: Summary) -> Prediction:
        def redraw(wanted: Tensor, draws: range) -> Iterator[tuple[Tensor, Latent]]:
            request = dataclasses.replace(job.request, subset=draws)
            for some, chunk in self._chunks(
                rows.take(x, wanted), request, float if draws.start else job.advance
            ):
                yield wanted[some], self.family.predict_f(chunk, request)

        every_row = torch.arange(rows.count(x), device=self.device)
        return summary.predict_adaptively(redraw, every_row, self.family.num_draws(job.request.num_samples))

    def _sample_block(self, x: Inputs, job: Job, num_samples: int, noise: bool) -> Tensor:
        sized = dataclasses.replace(job.request, subset=range(num_samples))
        with self._working(x, job) as (x, summary), job.request.stream or nullcontext():
            if summary.doubt is not None:
                with Stream(derive(job.request.joint_seed or 0, "doubt")):
                    summary.doubt = summary.doubt.drawn(num_samples)
            parts = [
                summary.at(some).sample(self.family.predict_f(chunk, job.request), num_samples, noise=noise)
                for some, chunk in self._chunks(x, sized, job.advance)
            ]
            return torch.cat(parts, 1)

    def _held_out_block(self, x: Inputs, y: Tensor, job: Job) -> HeldOut:
        y = y.to(self.device)
        with self._working(x, job) as (x, summary):
            check_pair(self.family, x, y if self.units is None else self.units.targets(y), None)
            parts = [
                summary.at(some).held_out(self.family.predict_f(chunk, job.request), y[some])
                for some, chunk in self._chunks(x, job.request, float)
            ]
            return HeldOut.join(parts)

    def _class_draws(self, x: Inputs, job: Job) -> tuple[Tensor, Tensor]:
        with self._working(x, job) as (x, summary):
            parts = [
                summary.at(some).class_probs(self.family.predict_f(chunk, job.request))
                for some, chunk in self._chunks(x, job.request, job.advance)
            ]
        probs = torch.cat(parts, 1)
        return probs, probs.new_full([len(probs)], 1 / len(probs))

    def _vectors(self, x: Inputs) -> Tensor | None:
        if isinstance(self.model, GaussianProcess) and self.model.body is not None:
            with self._locked(), torch.no_grad():
                return self.model.embed(self._inputs(x))
        if not isinstance(x, Tensor) or x.ndim > 2:
            return None
        if self.derived is not None:
            return self.derived.compared(x.detach().double())
        if not rows.single(self._inputs(x), "novelty").is_floating_point():
            return None
        return self.model.compared_columns(x.detach().reshape(len(x), -1).double())

    @torch.no_grad()
    def _features(self, x: Inputs) -> Tensor:
        x = self._inputs(x)
        with self._locked():
            tap = Tap.of(self.family, x)
            for _, chunk in self._chunks(x, Request(approximation="mean"), float):
                with tap.watching(rows.count(chunk)):
                    self.family.at_mean(chunk)
        return tap.features()

    def _predict_with_features(self, x: Inputs, job: Job) -> tuple[Prediction, Tensor]:
        """If nothing random comes before the last layer, one pass of the network's body serves both."""
        tap = Tap.of(self.family, self._inputs(x))
        approximation = job.request.approximation
        is_plain = approximation == "mean" or (
            approximation == "sampling" and self.family.varies_only(tap.last)
        )
        if job.adaptive or not is_plain:
            return super()._predict_with_features(x, job)
        return self._predict_block(x, job, tap), tap.features()

    @contextmanager
    def _working(self, x: Inputs, job: Job) -> Iterator[tuple[Inputs, Summary]]:
        """This thread's turn, with the checked rows as the model takes them, and the likelihood's summary."""
        encoded = x
        x = self._inputs(x)
        with self._locked(), _no_parameter_gradients(self.model, self.family):
            f = (
                check_inputs(self.family, x, job.first_row)
                if job.checks_values
                else self.model.example_output(x)
            )
            summary = self._summary(f, job.calibration)
            if self.derived is not None and self.derived.has_doubts:
                summary.doubt = self.derived.doubt(cast(Tensor, encoded)).to(self.device)
            yield x, summary

    def _chunks(
        self, x: Inputs, request: Request, advance: Callable[[float], object]
    ) -> Iterator[tuple[slice, Inputs]]:
        for some in rows.slices(rows.count(x), self.family.rows_at_once(x, request)):
            yield some, rows.take(x, some)
            advance(some.stop - some.start)

    def _summary(self, f: Tensor, calibration: float) -> Summary:
        summary = self.model.likelihood.summary(f, calibration)
        summary.units = self.units
        return summary

    def _inputs(self, x: Inputs) -> Inputs:
        if self.derived is not None:
            x = self.derived.inputs(rows.single(x, "This model"))
        return self.model.inputs(x if self.units is None else self.units.inputs(x))


@contextmanager
def _no_parameter_gradients(*modules: nn.Module) -> Iterator[None]:
    """So that a gradient with respect to x costs no more, and leaves nothing behind for training to find."""
    paused = (
        [p for m in modules for p in m.parameters() if p.requires_grad] if torch.is_grad_enabled() else []
    )
    for parameter in paused:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in paused:
            parameter.requires_grad_(True)
