"""What all predictions share. N counts rows, and T draws."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from pyrobcnn.rows import Array, as_tensor


class Reliability(NamedTuple):
    """What was claimed and what happened, with the share of rows behind each point."""

    claimed: Tensor
    observed: Tensor
    share: Tensor


class Errors(NamedTuple):
    """One entry for each row, or for each labelled pixel or token."""

    loss: Tensor  # wrong or not, or the squared error
    doubt: Tensor
    counted: Tensor  # which places have an entry


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The predictive distribution of N rows' targets.

    Attributes:
        samples: The draws of f, [T, N, ...], if they were asked for.
        novelty: After `fit_novelty`, how strange each row is, [N]. About one familiar row in 20 is above 1.
    """

    samples: Tensor | None = None
    novelty: Tensor | None = None

    score_names: ClassVar[tuple[str, ...]]  # the functions of `pyrobcnn.evaluation.scores` that suit it
    reliability_axes: ClassVar[tuple[str, str]]
    error_name: ClassVar[str]
    proper_score: ClassVar[str]  # the one of them that can compare any two predictions

    def targets(self, y: Array) -> Tensor:
        """Check `y`, and give it the shape and the device that this prediction scores."""
        raise NotImplementedError

    def log_prob(self, y: Array) -> Tensor:
        """The log predictive probability or density of each row's targets together.

        Args:
            y: The targets of the N rows, laid out as in training.

        Returns:
            One value for each row, [N].
        """
        raise NotImplementedError

    def log_scores(self, y: Array) -> Tensor:
        """The terms that the log-likelihood is a mean of."""
        return self.log_prob(y)

    def columns(
        self, level: float, classes: Sequence[str], threshold: float | None = None
    ) -> dict[str, Sequence[str | float]]:
        """The columns of `pyrobcnn predict`. A conformal `threshold` takes the place of `level`."""
        raise NotImplementedError

    def exported(self, level: float | None, threshold: float | None = None) -> dict[str, Tensor]:
        """The outputs of an ONNX file. A conformal `threshold` takes the place of `level`."""
        return dict(sorted(self.tensors().items(), key=lambda item: item[0] == "novelty"))

    def nonconformity(self, y: Array) -> Tensor:
        """For each row, the least level at which its interval or set of labels would hold `y`."""
        raise NotImplementedError

    def ignoring_inputs(self, y: Array) -> Self:
        """The distribution of the targets `y`, as the prediction for each of this one's rows."""
        raise NotImplementedError

    def check_finite(self) -> None:
        """Raise if any predicted value is NaN or infinite."""
        if not all(values.isfinite().all() for values in self.tensors().values()):
            raise FloatingPointError(
                "Some predictions are not finite. Check the inputs for extreme values, and the model."
            )

    def reliability(self, y: Array, bins: int) -> Reliability:
        """The points of a reliability diagram: at most `bins` claims, and how often each held for `y`."""
        raise NotImplementedError

    def errors(self, y: Array) -> Errors:
        """The loss on each target in `y`, with the doubt by which this prediction ranks it."""
        raise NotImplementedError

    @staticmethod
    def error_from(mean_loss: Tensor) -> Tensor:
        """Turn a mean of the losses from `errors` into the figure that `error_name` names."""
        return mean_loss

    @classmethod
    def mix(cls, parts: Sequence[Self], weights: Tensor) -> Self:
        """The weighted mixture of several predictions of the same rows."""
        raise NotImplementedError

    def pooled(self, entries: Tensor) -> Self:
        """The prediction of N rows, each the equal mixture of the K rows that `entries`, [K, N], names."""
        raise NotImplementedError

    def _pooled_extras(self, entries: Tensor) -> dict[str, Tensor | None]:
        """A row is as familiar as its most familiar version, and each draw takes one version in turn."""
        novelty = None if self.novelty is None else self.novelty[entries].amin(0)
        if self.samples is None:
            return {"novelty": novelty, "samples": None}
        draws = torch.arange(len(self.samples), device=entries.device)
        versions = entries[draws % len(entries)]
        return {"novelty": novelty, "samples": self.samples[draws[:, None], versions]}

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The predictions of several blocks of rows, as one."""
        if len(parts) == 1:
            return parts[0]
        names = parts[0].stored()
        return parts[0].changed(
            **{name: joined([getattr(part, name) for part in parts], name) for name in names}
        )

    def to(self, device: torch.device | str) -> Self:
        """The same prediction on another device."""
        return self.changed(**{name: tensor.to(device) for name, tensor in self.stored().items()})

    def changed(self, **tensors: Tensor | None) -> Self:
        """The same distribution, with other values in some fields."""
        return replace(self, **tensors)

    def tensors(self) -> dict[str, Tensor]:
        """The attributes that hold tensors, by name."""
        return self.stored()

    def stored(self) -> dict[str, Tensor]:
        """Those of them that are fields, and not worked out from others."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @staticmethod
    def _all_samples(parts: Sequence["Prediction"]) -> Tensor | None:
        samples = [part.samples for part in parts if part.samples is not None]
        if len({draws.shape[1:] for draws in samples}) > 1:
            raise ValueError("The members' draws of f differ in shape. Ask each member for its own samples.")
        return torch.cat(samples) if samples else None


def joined(values: Sequence[Tensor], name: str) -> Tensor:
    """The attribute of that name for several blocks of rows, as one."""
    row_dim = 1 if name == "samples" else 0
    check_alike([value.shape[row_dim + 1 :] for value in values])
    return torch.cat(list(values), row_dim)


def check_alike(shapes: Sequence[torch.Size]) -> None:
    """Raise unless a row has the same shape in every block."""
    if len(set(shapes)) > 1:
        raise ValueError("The batches' outputs differ in shape. Pad them alike, or predict each apart.")


def matching(y: Array, predicted: Tensor) -> Tensor:
    """Put `y` on the device of `predicted`, and check that it has as many rows."""
    y = as_tensor("y", y).to(predicted.device)
    if len(y) != len(predicted):
        raise ValueError(f"There are {len(predicted)} predictions but {len(y)} targets.")
    return y


def shaped(
    y: Tensor, shape: Sequence[int], fix: str = "Reshape y, or change the model's number of outputs."
) -> Tensor:
    """Reshape `y` to [rows, *shape]. Only dimensions of size 1 may come and go, so nothing broadcasts."""
    if [size for size in y.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        wanted = ", ".join(map(str, ["rows", *shape]))
        raise ValueError(f"For this model y must have shape [{wanted}], but it has {list(y.shape)}. {fix}")
    return y.reshape(len(y), *shape)


def rounded(values: Tensor, digits: int) -> list[float]:
    """The values as a flat list, to that many significant digits and with no negative zero."""
    return [float(f"{value + 0.0:.{digits}g}") for value in values.flatten().tolist()]
