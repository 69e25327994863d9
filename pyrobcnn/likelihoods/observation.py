"""The distribution at a model's site "y"."""

from collections.abc import Sequence

import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution

from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.locks import cached_property


class Observation(TorchDistribution):
    """The likelihood over a batch of any shape, such as [particles, rows].

    `weights` has one for each row, or for each row and particle. The likelihood itself only ever sees f as
    [rows, ...].
    """

    arg_constraints = {}  # noqa: RUF012

    def __init__(
        self,
        likelihood: Likelihood,
        f: Tensor,
        batch_shape: torch.Size,
        y: Tensor | None,
        weights: Tensor | None,
    ) -> None:
        self.likelihood = likelihood
        self.f = f
        self.y = y
        self.weights = weights
        self.rows = f.reshape(-1, *f.shape[len(batch_shape) :])
        event_shape = (self.base.batch_shape + self.base.event_shape)[1:] if y is None else y.shape[1:]
        super().__init__(batch_shape, event_shape, validate_args=False)

    @cached_property
    def base(self) -> Distribution:
        """The likelihood's own distribution, with the whole batch folded into its rows."""
        # Predictive first runs the model on its prior, where a deep network overflows.
        with pyro.validation_enabled(False):
            return self.likelihood.distribution(self.rows.nan_to_num(0.0, 1e30, -1e30))

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.y is None and self.base.has_rsample

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.base.support, len(self.base.batch_shape) - 1)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "Observation":
        if tuple(batch_shape) == self.batch_shape:
            return self
        f = self.f.expand(*batch_shape, *self.rows.shape[1:])
        return Observation(self.likelihood, f, torch.Size(batch_shape), self.y, self.weights)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with pyro.validation_enabled(False):
            return self.base.sample(torch.Size(sample_shape)).reshape(self.shape(torch.Size(sample_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with pyro.validation_enabled(False):
            return self.base.rsample(torch.Size(sample_shape)).reshape(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        y = value.expand(self.shape()).reshape(len(self.rows), *self.event_shape)
        terms = self.likelihood.log_likelihood(self.rows, y).reshape(self.batch_shape)
        return terms if self.weights is None else terms * self.weights.movedim(0, -1)
