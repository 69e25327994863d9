"""A trained model with its guide: what predicts, and what is saved."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.devices import resolve_device
from pyrobcnn.guides.auto import adapted
from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.guides.sampled import SampledGuide
from pyrobcnn.inference.features import Tap
from pyrobcnn.inference.history import History
from pyrobcnn.inference.inputs import check_inputs, check_pair
from pyrobcnn.inference.predictor import Predictor
from pyrobcnn.inference.sampling import Request, chunks
from pyrobcnn.inference.units import Units
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.summary import Summary
from pyrobcnn.models.base import Model
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import TURN
from pyrobcnn.storage.state import pack

NO_ONE_NETWORK = "This model is a mixture of several, so no one network is its mean. Use predict_at_mean."


class Posterior(Predictor):
    """Predicts with a model and its guide as they stand, so it can watch a training loop of your own.

    Attributes:
        history: The record of `fit`.
        units: How an estimator standardised the data, which `predict` applies and undoes.
    """

    def __init__(self, model: Model, guide: nn.Module) -> None:
        super().__init__()
        self.model, self.guide = model, guide
        self.history = History()
        self.units: Units | None = None

    @classmethod
    def from_samples(cls, model: Model, samples: Mapping[str, Tensor]) -> Self:
        """From draws of the model's sites, such as `mcmc.get_samples()`. It takes a copy of the model."""
        with TURN:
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
        with TURN:
            self.model.to(device)
            self.family.to(device)
        return self

    def mean_network(self) -> nn.Module:
        """A plain copy of the network with the trained mean weights, in evaluation mode.

        It is on the CPU if the network that you wrapped was, wherever it has been trained.
        """
        if isinstance(self.family, MembersGuide):
            raise ValueError(NO_ONE_NETWORK)
        with self._ready():
            return self.model.network_with(self.family.means())

    def detached(self) -> Self:
        """A copy that no later training changes. A new guide on its model starts from the trained weights."""
        with self._ready():
            twin = copy.deepcopy(self, {id(self.model.ledger): None})
            twin.family.own_model()
        return twin

    def contents(self) -> Mapping[str, object]:
        own = {"history": dataclasses.asdict(self.history), "units": self.units and vars(self.units)}
        with self._ready():
            return {**pack(self.family), **own, **super().contents()}

    def holds_rows(self) -> bool:
        return self.model.holds_rows

    def kind(self, x: Inputs) -> str:
        f = self.model.example_output(self._inputs(x))
        return self._summary(f, 1.0).describe(f)

    def predict_block(self, x: Inputs, first_row: int, request: Request, calibration: float) -> Prediction:
        x = self._inputs(x)
        with self._ready(), _no_parameter_gradients(self.model, self.family):
            f = (
                check_inputs(self.family, x, first_row)
                if request.checks_values
                else self.model.example_output(x)
            )
            return self._predict(x, request, self._summary(f, calibration))

    def vectors(self, x: Inputs) -> Tensor | None:
        taken = self._inputs(x)
        if not isinstance(x, Tensor) or x.ndim > 2 or not rows.single(taken, "novelty").is_floating_point():
            return None
        return self.model.compared_columns(x.detach().reshape(len(x), -1).double())

    def expects_novelty(self) -> bool:
        return self.model.expects_novelty

    def features(self, x: Inputs) -> Tensor:
        x = self._inputs(x)
        with self._ready(), torch.no_grad():
            tap = Tap(self.family, x)
            for _, draws in chunks(self.family, x, Request(at_mean=True, watch=tap.watching)):
                next(draws)
        return tap.features()

    def predict_with_features(
        self, x: Inputs, first_row: int, request: Request, calibration: float
    ) -> tuple[Prediction, Tensor]:
        """If nothing random comes before the last layer, one pass of the network's body serves both."""
        tap = Tap(self.family, self._inputs(x))
        if request.by_moments or not (request.at_mean or self.family.varies_only(tap.last)):
            return super().predict_with_features(x, first_row, request, calibration)
        return self.predict_block(
            x, first_row, dataclasses.replace(request, watch=tap.watching), calibration
        ), tap.features()

    def class_draws(self, x: Inputs, request: Request, calibration: float) -> tuple[Tensor, Tensor]:
        x = self._inputs(x)
        with self._ready():
            summary = self._summary(check_inputs(self.family, x, None), calibration)
            parts = [
                torch.cat(list(map(summary.class_probs, draws)))
                for _, draws in chunks(self.family, x, request)
            ]
        probs = torch.cat(parts, 1)
        return probs, probs.new_full([len(probs)], 1 / len(probs))

    def held_out_block(self, x: Inputs, y: Tensor, request: Request, calibration: float) -> HeldOut:
        x, y = self._inputs(x), y.to(self.device)
        with self._ready():
            check_pair(self.family, x, y if self.units is None else self.units.targets(y), None)
            summary = self._summary(self.model.example_output(x), calibration)
            if summary.takes_moments and (moments := self.family.moments(x)) is not None:
                return summary.held_out_from_moments(*moments, y)
            return HeldOut.join(
                [summary.held_out(draws, y[some]) for some, draws in chunks(self.family, x, request)]
            )

    def _summary(self, f: Tensor, calibration: float) -> Summary:
        summary = self.model.likelihood.summary(f, calibration)
        summary.units = self.units
        return summary

    def _predict(self, x: Inputs, request: Request, summary: Summary) -> Prediction:
        guide = self.family
        if request.adaptive:
            return summary.predict_adaptively(
                lambda some, wanted: (
                    draws for _, draws in chunks(guide, rows.take(x, some), request, wanted)
                ),
                torch.arange(rows.count(x), device=self.device),
                guide.num_draws(request.num_samples),
            )
        in_chunks = (draws for _, draws in chunks(guide, x, request))
        samples = (
            torch.cat([torch.cat(list(draws)) for draws in in_chunks], 1) if request.return_samples else None
        )
        if summary.takes_moments and not request.at_mean and (moments := guide.moments(x)) is not None:
            request.advance(rows.count(x) if samples is None else 0)
            parts = [summary.predict_from_moments(*moments)]
        else:
            parts = [summary.predict(draws) for draws in (in_chunks if samples is None else [[samples]])]
        prediction = parts[0].join(parts)
        return prediction if samples is None else prediction.changed(samples=summary.samples(samples))

    def _inputs(self, x: Inputs) -> Inputs:
        return self.model.inputs(x if self.units is None else self.units.inputs(x))

    @contextmanager
    def _ready(self) -> Iterator[None]:
        """This thread's turn, with the guide's own values in the model."""
        with TURN:
            self.family.build()
            self.family.take_model(trains=False)
            yield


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
