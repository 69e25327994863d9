"""The predictions of classes: one for each row, one for each pixel or token, or several labels at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyrobcnn.likelihoods.prediction import Errors, Prediction, Reliability, matching, rounded, shaped
from pyrobcnn.messages import option
from pyrobcnn.rows import Array, as_tensor

LABEL_FIX = (
    "For one-hot labels pass y.argmax(1). For several labels a row use likelihood='binary', for regression "
    "'gaussian', and if the output has its classes last CategoricalLikelihood(class_dim=-1)."
)


@dataclass(frozen=True, kw_only=True)
class ClassPrediction(Prediction):
    """Class probabilities for each row, and how unsure they are.

    Attributes:
        probs: The mean of the draws' probabilities, [N, C].
        entropy: All of the uncertainty, in nats, [N].
        mutual_information: The part of it on which the draws disagree, [N].
        num_samples: The draws that each row got, [N].
    """

    probs: Tensor
    entropy: Tensor
    mutual_information: Tensor
    num_samples: Tensor

    score_names = ("error", "nll", "brier", "calibration_error")
    reliability_axes = ("confidence", "accuracy")
    error_name = "error"
    proper_score = "nll"

    @staticmethod
    def from_probs(probs: Array) -> "ClassPrediction":
        """Wrap another model's probabilities, so that the scores and plots take them.

        Args:
            probs: A probability for each class, [N, C], or for the second of two classes, [N].

        Returns:
            A prediction of one draw, and so with no mutual information.
        """
        values = as_tensor("probs", probs).double()
        values = torch.stack([1 - values, values], 1) if values.ndim == 1 else values
        if not ((values >= 0).all() and ((values.sum(1) - 1).abs() < 0.01).all()):
            raise ValueError(
                "probs must be 0 or more, and sum to 1 over the classes. For logits, take the softmax."
            )
        doubt = entropy(values.movedim(1, -1))
        draws = torch.ones(len(values), dtype=torch.long, device=values.device)
        return ClassPrediction(probs=values, entropy=doubt, mutual_information=0 * doubt, num_samples=draws)

    @property
    def by_class(self) -> Tensor:
        """The probabilities with the classes last."""
        return self.probs.movedim(1, -1)

    @property
    def labels(self) -> Tensor:
        """The most probable class of each row, [N]."""
        return self.by_class.argmax(-1)

    @property
    def confidence(self) -> Tensor:
        """The probability of that class, [N]."""
        return self.by_class.amax(-1)

    def targets(self, y: Array) -> Tensor:
        y = shaped(matching(y, self.probs), self.by_class.shape[1:-1], LABEL_FIX)
        check_labels(y[self._counts(y)], self.by_class.shape[-1])
        return y.long()

    def labelled(self, y: Array) -> tuple[Tensor, Tensor]:
        """The probabilities [M, C] and the labels [M] of the rows, pixels or tokens that have a label."""
        labels = self.targets(y)
        counted = self._counts(labels)
        return self.by_class[counted], labels[counted]

    def log_scores(self, y: Array) -> Tensor:
        probs, labels = self.labelled(y)
        of_labels = probs.gather(1, labels[:, None])[:, 0]
        return of_labels.clamp_min(torch.finfo(probs.dtype).tiny).log()

    def log_prob(self, y: Array) -> Tensor:
        """The log predictive probability of each row's label, or its sum over a row's labels, [N]."""
        counted = self._counts(self.targets(y))
        terms = self.probs.new_zeros(counted.shape).masked_scatter(counted, self.log_scores(y))
        return terms.reshape(len(terms), -1).sum(1)

    def columns(
        self, level: float, classes: Sequence[str], threshold: float | None = None
    ) -> dict[str, Sequence[str | float]]:
        numbers = {name: getattr(self, name) for name in ("confidence", "entropy", "mutual_information")}
        numbers |= {f"p_{name}": probs for name, probs in zip(classes, self.probs.T, strict=True)}
        labels = [classes[label] for label in self.labels.tolist()]
        if threshold is not None:
            sets = self.conformal_set(threshold).T
            numbers |= {f"in_set_{name}": inside for name, inside in zip(classes, sets, strict=True)}
        return {"label": labels, **{name: rounded(values.double(), 7) for name, values in numbers.items()}}

    def nonconformity(self, y: Array) -> Tensor:
        labels = self.targets(y)
        counted = self._counts(labels)
        probs = self.by_class.double().gather(-1, (labels * counted)[..., None])[..., 0]
        return 1 - probs.masked_fill(~counted, 1).reshape(len(probs), -1).amin(1)

    def conformal_set(self, threshold: float) -> Tensor:
        """Which classes have a nonconformity of at most `threshold`, laid out as `probs` is."""
        return 1 - self.probs.double() <= threshold

    def exported(self, level: float | None, threshold: float | None = None) -> dict[str, Tensor]:
        if threshold is not None:
            return super().exported(level) | {"in_set": self.conformal_set(threshold)}
        if level is not None:
            raise ValueError("A classifier has no interval. Leave out " + option("level") + ".")
        return super().exported(level)

    def ignoring_inputs(self, y: Array) -> "ClassPrediction":
        counts = as_tensor("y", y).flatten().long().bincount(minlength=self.probs.shape[1]) + 0.5
        return self.from_probs((counts / counts.sum()).expand(len(self.probs), -1))

    def reliability(self, y: Array, bins: int) -> Reliability:
        wrong, doubt, _ = self.errors(y)
        confidence = -doubt.double().cpu()
        right = 1 - wrong.cpu()
        index = confidence_bins(confidence, bins)
        counts = index.bincount()
        filled = counts > 0
        claimed = index.bincount(confidence) / counts
        observed = index.bincount(right) / counts
        return Reliability(claimed[filled], observed[filled], counts[filled].double() / len(index))

    def errors(self, y: Array) -> Errors:
        probs, labels = self.labelled(y)
        wrong = (probs.argmax(1) != labels).double()
        return Errors(wrong, -probs.amax(1), self._counts(self.targets(y)))

    @classmethod
    def mix(cls, parts: Sequence[Self], weights: Tensor) -> Self:
        def average(values: list[Tensor]) -> Tensor:
            return torch.stack(values, -1).double() @ weights.to(values[0].device, torch.float64)

        first = parts[0]
        total = entropy(average([part.by_class for part in parts]))
        of_draws = average([part.entropy.double() - part.mutual_information for part in parts])
        return first.changed(
            probs=average([part.probs for part in parts]).to(first.probs.dtype),
            entropy=total.to(first.probs.dtype),
            mutual_information=(total - of_draws).clamp_min(0).to(first.probs.dtype),
            num_samples=torch.stack([part.num_samples for part in parts]).sum(0),
            samples=cls._all_samples(parts),
        )

    def pooled(self, entries: Tensor) -> Self:
        pooled = self.changed(probs=self.probs[entries].mean(0), **self._pooled_extras(entries))
        total = entropy(pooled.by_class)
        of_draws = (self.entropy - self.mutual_information)[entries].mean(0)
        return pooled.changed(
            entropy=total,
            mutual_information=(total - of_draws).clamp_min(0),
            num_samples=self.num_samples[entries].sum(0),
        )

    def _counts(self, labels: Tensor) -> Tensor:
        return torch.ones_like(labels, dtype=torch.bool)


@dataclass(frozen=True, kw_only=True)
class DensePrediction(ClassPrediction):
    """A class for each pixel or token. `probs` is laid out as the network's output is."""

    class_dim: int = 1
    ignore_index: int | None = None  # the label of places that no score counts

    @property
    def by_class(self) -> Tensor:
        return self.probs.movedim(self.class_dim, -1)

    def _counts(self, labels: Tensor) -> Tensor:
        return super()._counts(labels) if self.ignore_index is None else labels != self.ignore_index


@dataclass(frozen=True, kw_only=True)
class LabelPrediction(ClassPrediction):
    """Several yes-or-no labels. `probs` holds the probability of each, and the other fields match it."""

    @property
    def by_class(self) -> Tensor:
        rounding = torch.finfo(self.probs.dtype).eps / 4  # what a probability of exactly 1 may hide
        return torch.stack([(1 - self.probs).clamp_min(rounding), self.probs], -1)

    def conformal_set(self, threshold: float) -> Tensor:
        """Whether a no, and whether a yes, is in each label's set: [N, L, 2]."""
        return 1 - self.by_class.double() <= threshold


def check_labels(labels: Tensor, num_classes: int) -> None:
    """Raise unless each label is a whole number from 0 to `num_classes` − 1."""
    wrong = (labels < 0) | (labels.long() >= num_classes) | (labels != labels.long())
    if wrong.any():
        label = labels[wrong][0].item()
        fix = "For regression, pass likelihood='gaussian'."
        if label % 1 == 0:
            fix = f"If it means no label, pass CategoricalLikelihood(ignore_index={int(label)})."
        if label == num_classes and labels.min() > 0:
            fix = f"If your classes count from 1, subtract 1. {fix}"
        raise ValueError(
            f"Label {label} is out of range. For this model each label must be a whole number from 0 to "
            f"{num_classes - 1}. {fix}"
        )


def confidence_bins(confidence: Tensor, bins: int) -> Tensor:
    """Which of that many equal bins over (0, 1] each confidence falls in."""
    return ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)


def entropy(probs: Tensor) -> Tensor:
    """The entropy of the probabilities along the last dimension, in nats."""
    return -(probs * probs.clamp_min(torch.finfo(probs.dtype).tiny).log()).sum(-1)
