"""A mixture of posteriors."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NoReturn, Self, cast

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.blocks import Job
from pyrobcnn.prediction.history import History
from pyrobcnn.prediction.posterior import NO_ONE_NETWORK, Posterior
from pyrobcnn.prediction.predictor import Predictor
from pyrobcnn.prediction.shared_encoding import shared_encoding
from pyrobcnn.rows import Array, Inputs, as_tensor
from pyrobcnn.seeding import Stream, derive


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
        self._kinds: dict[Hashable, str] = {}
        self.familiar = self.members[0].familiar
        self.default_draws = self.members[0].default_draws
        self.encoder, self.imputer, self._views = shared_encoding(
            [member.encoder for member in self.members], [member.imputer for member in self.members]
        )
        if isinstance(self.encoder, TableEncoder):  # it says what a row is, so compare the members now
            self._kind(torch.zeros(1, self.encoder.width, dtype=torch.float64))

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

    @property
    def holds_rows(self) -> bool:
        return any(member.holds_rows for member in self.members)

    @property
    def expects_novelty(self) -> bool:
        return self.members[0].expects_novelty

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member._locked())
            yield

    def _kind(self, x: Inputs) -> str:
        key = rows.signature(x)
        if key not in self._kinds:
            kinds = {member._kind(view(x)) for member, view in zip(self.members, self._views, strict=True)}
            if len(kinds) > 1:
                raise ValueError(
                    f"The members predict different things: {'; '.join(sorted(kinds))}. Mix only like ones. "
                    "An estimator that found whole numbers predicts real ones with likelihood='gaussian'."
                )
            self._kinds[key] = kinds.pop()
        return self._kinds[key]

    def _predict_block(self, x: Inputs, job: Job) -> Prediction:
        parts = [member._predict_block(inputs, own) for member, inputs, own in self._shared_out(x, job)]
        return parts[0].mix(parts, self.weights)

    def _predict_imputations(self, x: Tensor, job: Job) -> Prediction:
        shares = self._shared_out(x, job)
        parts = [member._predict_imputations(cast(Tensor, inputs), own) for member, inputs, own in shares]
        return parts[0].mix(parts, self.weights)

    def _sample_block(self, x: Inputs, job: Job, num_samples: int, noise: bool) -> Tensor:
        """Each draw comes from one member. Their shares follow the weights as closely as they can."""
        with Stream(derive(job.request.joint_seed or 0, "members")):
            levels = (torch.randperm(num_samples) + torch.rand((), dtype=torch.float64)) / num_samples
        owners = torch.searchsorted(self.weights.cumsum(0)[:-1], levels, right=True)
        counts = owners.bincount(minlength=len(self.members)).tolist()
        parts = [
            member._sample_block(inputs, own, count, noise)
            for (member, inputs, own), count in zip(self._shared_out(x, job), counts, strict=True)
            if count
        ]
        return torch.cat(parts)[owners.argsort(stable=True).argsort()]

    def _held_out_block(self, x: Inputs, y: Tensor, job: Job) -> HeldOut:
        parts = [member._held_out_block(inputs, y, own) for member, inputs, own in self._shared_out(x, job)]
        return HeldOut.mix(parts, self.weights)

    def _class_draws(self, x: Inputs, job: Job) -> tuple[Tensor, Tensor]:
        parts = [member._class_draws(inputs, own) for member, inputs, own in self._shared_out(x, job)]
        shares = [share * float(weight) for (_, share), weight in zip(parts, self.weights, strict=True)]
        return torch.cat([probs for probs, _ in parts]), torch.cat(shares)

    def _num_targets(self) -> int:
        return self.members[0]._num_targets()

    def _vectors(self, x: Inputs) -> Tensor | None:
        return self.members[0]._vectors(self._views[0](x))

    def _features(self, x: Inputs) -> Tensor:
        return self.members[0]._features(self._views[0](x))

    def _shared_out(self, x: Inputs, job: Job) -> Iterator[tuple[Predictor, Inputs, Job]]:
        """Each member, with its view of the rows and its own job."""
        self._kind(x)
        _ = self.device  # raises if the members are on several
        job = job.counting(1 / len(self.members))
        for index, (member, view) in enumerate(zip(self.members, self._views, strict=True)):
            request = job.request
            if request.joint_seed is not None:
                request = replace(request, joint_seed=derive(request.joint_seed, "member", index))
            yield (
                member,
                view(x),
                replace(job, request=request, calibration=member.calibration * job.calibration),
            )
