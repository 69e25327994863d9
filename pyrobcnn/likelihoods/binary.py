"""Yes or no, for each of any number of labels."""

import torch
from pyro.distributions import Bernoulli
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn.likelihoods import marginals
from pyrobcnn.likelihoods.base import Likelihood, independent, refuse_squashed, targets_of, with_zero
from pyrobcnn.likelihoods.class_prediction import check_labels
from pyrobcnn.likelihoods.class_summary import ClassSummary
from pyrobcnn.likelihoods.summary import Summary


class BinaryLikelihood(Likelihood):
    """f holds one logit for each label, and y a 0 or 1 for each.

    With one label, `probs` has two columns, for no and yes. With several it has one for each label.
    """

    default_drop_prob = 0.5
    default_lr = 3e-3

    def forward(self, f: Tensor) -> Distribution:
        return independent(Bernoulli(logits=f, validate_args=False))

    def class_logits(self, f: Tensor) -> Tensor:
        d = marginals.elementwise(self.distribution(f))
        assert isinstance(d, torch.distributions.Bernoulli)
        return with_zero(d.logits.reshape(f.shape).squeeze(1))

    def information(self, f: Tensor, y: Tensor) -> Tensor:
        if type(self).forward is not BinaryLikelihood.forward:
            return super().information(f, y)
        return torch.diag_embed(f.sigmoid() * (-f).sigmoid())

    def check(self, f: Tensor, y: Tensor) -> None:
        check_labels(targets_of(self.distribution(f), y), 2)

    def check_network(self, last: nn.Module | str | None, f: Tensor) -> None:
        refuse_squashed(last, "sigmoid", "softmax")

    def summary(self, f: Tensor, calibration: float) -> Summary:
        return ClassSummary(self.class_logits, calibration, f.dtype, 1 if f.shape[1] == 1 else None)
