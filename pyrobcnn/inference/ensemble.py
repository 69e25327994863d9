"""A mixture of posteriors."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NoReturn, Self

import torch
from torch import Tensor

from pyrobcnn.inference.history import History
from pyrobcnn.inference.posterior import NO_ONE_NETWORK, Posterior
from pyrobcnn.inference.predictor import Predictor
from pyrobcnn.inference.sampling import Request
from pyrobcnn.inference.shared_encoding import shared_encoding
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.rows import Array, Inputs, as_tensor
from pyrobcnn.seeding import derive


class Ensemble(Predictor):
    """Mixes its members' predictions, whatever their models and guides. Where they disagree, it is unsure.

    Args:
        members: Posteriors that predict the same targets. Each keeps its own calibration, which the
            ensemble's multiplies, and each takes `num_samples` draws. Estimators may stand
            for their posteriors, and each member encodes raw data for itself.
        weights: One for each member, in any units. By default they are equal.
    """

    def __init__(self, members: Iterable["Posterior | Ensemble"], weights: Array | None = None) -> None:
        super().__init__()
        self.members = [getattr(member, "posterior_", member) for member in members]
        if not self.members or not all(isinstance(member, Predictor) for member in self.members):
            raise ValueError("An ensemble needs a list of posteriors, such as those that fit returns.")
        shares = torch.ones(len(self.members)) if weights is None else as_tensor("weights", weights).cpu()
        if (
            shares.shape != (len(self.members),)
            or not (shares.isfinite() & (shares >= 0)).all()
            or not shares.any()
        ):
            raise ValueError(f"weights must be {len(self.members)} numbers, none below 0 and some above.")
        self.weights = shares.double() / shares.double().sum()
        self.familiar = self.members[0].familiar
        self.default_draws = self.members[0].default_draws
        self.encoder, self.imputer, self._views = shared_encoding(
            [member.encoder for member in self.members], [member.imputer for member in self.members]
        )

    @property
    def device(self) -> torch.device:
        if len(devices := {member.device for member in self.members}) > 1:
            raise ValueError(
                "The members are on different devices. Move them together with ensemble.to(device)."
            )
        return devices.pop()

    @property
    def history(self) -> History:
        """Of the first member that was trained."""
        return next((member.history for member in self.members if member.history.nll), History())

    def to(self, device: str | torch.device) -> Self:
        for member in self.members:
            member.to(device)
        return self

    def contents(self) -> Mapping[str, object]:
        members = [member.contents() for member in self.members]
        return {"members": members, "weights": self.weights, **super().contents()}

    def mean_network(self) -> NoReturn:
        """Refused, since the members' weights cannot be averaged."""
        raise ValueError(NO_ONE_NETWORK)

    def holds_rows(self) -> bool:
        return any(member.holds_rows() for member in self.members)

    def kind(self, x: Inputs) -> str:
        if (
            len(
                kinds := {
                    member.kind(view(x)) for member, view in zip(self.members, self._views, strict=True)
                }
            )
            > 1
        ):
            raise ValueError(
                f"The members predict different things: {'; '.join(sorted(kinds))}. Mix only like ones."
            )
        return kinds.pop()

    def predict_block(self, x: Inputs, first_row: int, request: Request, calibration: float) -> Prediction:
        parts = [
            member.predict_block(inputs, first_row, own, member.calibration * calibration)
            for member, inputs, own in self._requests(x, request)
        ]
        return parts[0].mix(parts, self.weights)

    def held_out_block(self, x: Inputs, y: Tensor, request: Request, calibration: float) -> HeldOut:
        parts = [
            member.held_out_block(inputs, y, own, member.calibration * calibration)
            for member, inputs, own in self._requests(x, request)
        ]
        return HeldOut.mix(parts, self.weights)

    def vectors(self, x: Inputs) -> Tensor | None:
        return self.members[0].vectors(self._views[0](x))

    def expects_novelty(self) -> bool:
        return self.members[0].expects_novelty()

    def features(self, x: Inputs) -> Tensor:
        return self.members[0].features(self._views[0](x))

    def class_draws(self, x: Inputs, request: Request, calibration: float) -> tuple[Tensor, Tensor]:
        parts = [
            m.class_draws(inputs, own, m.calibration * calibration)
            for m, inputs, own in self._requests(x, request)
        ]
        shares = [share * float(weight) for (_, share), weight in zip(parts, self.weights, strict=True)]
        return torch.cat([probs for probs, _ in parts]), torch.cat(shares)

    def _requests(self, x: Inputs, request: Request) -> Iterator[tuple[Predictor, Inputs, Request]]:
        self.kind(x)
        shared = replace(request, advance=lambda rows: request.advance(rows / len(self.members)))
        for index, member in enumerate(self.members):
            seed = None if request.joint_seed is None else derive(request.joint_seed, "member", index)
            yield member, self._views[index](x), replace(shared, joint_seed=seed)
