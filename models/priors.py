"""The prior on a tensor of weights."""

import math
from collections.abc import Sequence

import torch
from pyro.distributions import Independent, Normal
from torch import Tensor
from torch.distributions import Distribution

from pyrobcnn.locks import cached_property


class IsotropicNormal(Independent):
    """N(0, scale² I) over tensors like `like`.

    It is an `Independent(Normal)`, so every KL that is registered for those applies. But a step
    builds one for each weight, so it makes that Normal only on demand.
    """

    def __init__(self, scale: float, like: Tensor, batch_shape: Sequence[int] = ()) -> None:
        self.scale = scale
        self.like = like
        self.reinterpreted_batch_ndims = like.ndim
        Distribution.__init__(self, torch.Size(batch_shape), like.shape, validate_args=False)

    @cached_property
    def base_dist(self) -> Normal:  # type: ignore[override]
        shape = self.batch_shape + self.event_shape
        loc = self.like.new_zeros(()).expand(shape)
        scale = self.like.new_full((), self.scale).expand(shape)
        return Normal(loc, scale, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "IsotropicNormal":
        return IsotropicNormal(self.scale, self.like, batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        batch_shape = value.shape[: value.ndim - self.like.ndim]
        squares = (value * value).reshape(*batch_shape, -1).sum(-1)
        normaliser = self.like.numel() * math.log(self.scale * math.sqrt(2 * math.pi))
        return torch.rsub(squares, -normaliser, alpha=0.5 / self.scale**2)
