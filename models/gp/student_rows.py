"""The spectrum of a Matérn kernel."""

import math
from collections.abc import Sequence

import torch
from pyro.distributions import Chi2, Independent, Normal, TorchDistribution, constraints
from torch import Tensor
from torch.distributions import register_kl

# The range and the size of the quadrature in log s.
_LOWEST = -24.0
_HIGHEST = 3.0
_NODES = 37


class StudentRows(TorchDistribution):
    """Each row of a matrix like `like` is a standard multivariate Student's t. For Matérn-ν, df is 2ν."""

    arg_constraints = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)

    def __init__(self, df: int, like: Tensor, batch_shape: Sequence[int] = ()) -> None:
        self.df = df
        self.like = like
        super().__init__(torch.Size(batch_shape), like.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "StudentRows":
        return StudentRows(self.df, self.like, batch_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self.shape(torch.Size(sample_shape))
        squares = Chi2(self.like.new_full((), self.df)).sample((*shape[:-1], 1))
        return self.like.new_empty(shape).normal_() * (self.df / squares).sqrt()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._from_logs((value.square().sum(-1) / self.df).log1p())

    def expected_log_prob(self, loc: Tensor, scale: Tensor) -> Tensor:
        """The mean of `log_prob` under independent Gaussians, by quadrature.

        It uses log(1 + u) = ∫ e⁻ˢ (1 − e⁻ˢᵘ) ds/s, in which E e⁻ˢᵘ has a closed form.
        """
        s = torch.linspace(_LOWEST, _HIGHEST, _NODES, dtype=loc.dtype, device=loc.device).exp()
        loc = loc[..., None]
        variance = scale.square()[..., None]
        rate = s / self.df
        quadratic = rate * loc.square() / (1 + 2 * rate * variance)
        log_determinant = (2 * rate * variance).log1p()
        exponent = (quadratic + log_determinant / 2).sum(-2)  # −log E e⁻ˢᵘ
        total = -(-exponent).expm1() @ (-s).exp()
        return self._from_logs(total * (_HIGHEST - _LOWEST) / (_NODES - 1))

    def _from_logs(self, logs: Tensor) -> Tensor:
        size = self.like.shape[1]
        power = (self.df + size) / 2
        constant = math.lgamma(power) - math.lgamma(self.df / 2) - size / 2 * math.log(self.df * math.pi)
        return (constant - power * logs).sum(-1)


class GaussianRows(Independent):
    """Independent Gaussians, under a name for which the KL below is registered."""


@register_kl(GaussianRows, StudentRows)
def _kl(q: GaussianRows, p: StudentRows) -> Tensor:
    normal: Normal = q.base_dist
    return -q.entropy() - p.expected_log_prob(normal.loc, normal.scale)
