"""One class for each row, pixel or token."""

import torch
import torch.nn.functional as F
from pyro.distributions import Categorical
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn import checks
from pyrobcnn.likelihoods.base import Likelihood, refuse_squashed, sum_by_row, targets_of, with_zero
from pyrobcnn.likelihoods.class_prediction import LABEL_FIX, check_labels
from pyrobcnn.likelihoods.class_summary import ClassSummary
from pyrobcnn.likelihoods.prediction import shaped
from pyrobcnn.likelihoods.summary import Summary
from pyrobcnn.rows import Array, as_tensor

_LEAST_LABEL = -(2**63)  # that an int64 can hold


class CategoricalLikelihood(Likelihood):
    """f holds a logit for each class. A single logit is that of the second of two classes.

    Args:
        label_smoothing: As in torch. The objective is then a loss, and no longer a likelihood.
        ignore_index: The label of rows, pixels or tokens that neither training nor scores count.
        class_weights: What each class's rows weigh in training. This shifts the probabilities towards
            the heavy classes.
        class_dim: Where f has its classes: 1 for [N, C, H, W], which is the default, or −1 for [N, L, C].
    """

    default_drop_prob = 0.5
    default_lr = 3e-3
    class_weights: Tensor | None

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        class_weights: Array | None = None,
        class_dim: int | None = None,
    ) -> None:
        super().__init__()
        if class_dim not in (None, 1, -1):
            raise ValueError(f"class_dim must be 1 or -1, but is {class_dim!r}.")
        self.label_smoothing = checks.rate("label_smoothing", label_smoothing)
        self.class_dim = class_dim
        if ignore_index is not None:
            ignore_index = checks.count("ignore_index", ignore_index, _LEAST_LABEL)
        self.ignore_index = ignore_index
        weights = None if class_weights is None else as_tensor("class_weights", class_weights).float()
        if weights is not None and (weights.ndim != 1 or not (weights.isfinite() & (weights >= 0)).all()):
            raise ValueError("class_weights must hold one number for each class, and none below 0.")
        self.register_buffer("class_weights", weights, persistent=False)

    def logits(self, f: Tensor) -> Tensor:
        """Turn f, or draws of it, into logits.

        Args:
            f: The model's output, with the classes last.

        Returns:
            The logits, [..., C]. A single output becomes the logits of two classes.
        """
        return with_zero(f[..., 0]) if f.shape[-1] == 1 else f

    def forward(self, f: Tensor) -> Distribution:
        """The distribution of the labels, given f with the classes last."""
        return Categorical(logits=self.logits(f), validate_args=False)

    def distribution(self, f: Tensor) -> Distribution:
        return super().distribution(self.classes_last(f))

    def classes_last(self, f: Tensor) -> Tensor:
        """Move the classes of f from `class_dim` to the last dimension."""
        return f if f.ndim == 2 else f.movedim(self.class_dim or 1, -1)

    def class_logits(self, f: Tensor) -> Tensor:
        if type(self).forward is CategoricalLikelihood.forward:  # no need to normalise them
            return self.logits(self.classes_last(f))
        return super().class_logits(f)

    def log_likelihood(self, f: Tensor, y: Tensor) -> Tensor:
        logits = self.class_logits(f)
        labels = shaped(y, logits.shape[1:-1], LABEL_FIX).long()
        losses = F.cross_entropy(
            logits.movedim(-1, 1),
            labels,
            self.class_weights,
            ignore_index=_LEAST_LABEL if self.ignore_index is None else self.ignore_index,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        return -sum_by_row(losses)

    def information(self, f: Tensor, y: Tensor) -> Tensor:
        if type(self).forward is CategoricalLikelihood.forward:
            probs = self.logits(f).softmax(1)[:, -f.shape[1] :]
            information = torch.diag_embed(probs) - probs[:, :, None] * probs[:, None, :]
        else:
            information = super().information(f, y)
        labels = y.flatten().long()
        counts = torch.ones_like(labels) if self.ignore_index is None else labels != self.ignore_index
        if self.class_weights is not None:
            counts = counts * self.class_weights[labels * counts]
        return information * counts[:, None, None]

    def check(self, f: Tensor, y: Tensor) -> None:
        num_classes = self.class_logits(f).shape[-1]
        y = targets_of(self.distribution(f), y)
        if self.ignore_index is not None:
            y = y[y.long() != self.ignore_index]
        check_labels(y, num_classes)
        if self.class_weights is not None and len(self.class_weights) != num_classes:
            raise ValueError(f"There are {len(self.class_weights)} class_weights, but {num_classes} classes.")

    def check_network(self, last: nn.Module | str | None, f: Tensor) -> None:
        refuse_squashed(last, "softmax")
        if self.classes_last(f).shape[-1] == 1:
            refuse_squashed(last, "sigmoid")
        classes_seem_last = isinstance(last, nn.Linear) and f.shape[1] != f.shape[-1] == last.out_features
        if self.class_dim is None and classes_seem_last:
            raise ValueError(
                f"The network returns rows of shape {list(f.shape[1:])} from a dense layer, so its "
                "classes seem to come last, and not second. Pass CategoricalLikelihood(class_dim=-1)."
            )

    def summary(self, f: Tensor, calibration: float) -> Summary:
        return ClassSummary(self.class_logits, calibration, f.dtype, self.class_dim or 1, self.ignore_index)
