"""The moments and cdf of each value under any torch distribution, even one that offers only a density.

Each function takes the closed form if there is one, then sums or integrates the density, and draws
samples as a last resort.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import singledispatch

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, biject_to, constraints

from pyrobcnn.messages import option
from pyrobcnn.seeding import Stream
from pyrobcnn.torch_internals import is_recording

_NODES = np.polynomial.legendre.leggauss(64)
_AT_ONCE = 2**20  # values of the density
_REACH = 3.3  # sinh(sinh(3.3)) is 400,000 spreads
_LOST_MASS = 1e-3  # quadrature that misses more than this has met an atom or a narrow peak
_MOST_TERMS = 4096
_SAMPLES = 256


def elementwise(d: Distribution) -> Distribution:
    """The distribution of each value alone, where that has a closed form."""
    while isinstance(d, dist.Independent):
        d = d.base_dist
    if isinstance(d, dist.MultivariateNormal | dist.LowRankMultivariateNormal):
        return dist.Normal(d.mean, d.stddev, validate_args=False)
    return d


def support(d: Distribution) -> constraints.Constraint:
    """The support of each value alone."""
    if isinstance(elementwise(d), dist.VonMises):  # torch calls it real, but its density repeats
        return constraints.interval(-math.pi, math.pi)
    found = d.support or constraints.real
    while hasattr(found, "base_constraint"):
        found = found.base_constraint
    return constraints.integer_interval(0, 1) if found is constraints.boolean else found


def bounds(d: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and upper ends of the support, which may be infinite, as tensors `like` that."""
    found = support(d)
    lower = torch.as_tensor(getattr(found, "lower_bound", -math.inf), dtype=like.dtype, device=like.device)
    upper = torch.as_tensor(getattr(found, "upper_bound", math.inf), dtype=like.dtype, device=like.device)
    return lower, upper


def log_prob(d: Distribution, y: Tensor) -> Tensor:
    """`d.log_prob(y)`, but −∞ and not an error outside the support."""
    inside = support(d).check(y)
    if inside.all():
        return d.log_prob(y)
    mask = inside.reshape(*inside.shape, *[1] * (y.ndim - inside.ndim))
    values = d.log_prob(torch.where(mask, y, _typical(d)))
    return values.masked_fill(~inside.reshape(*values.shape, -1).all(-1), -math.inf)


def moments(d: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each value."""
    if not isinstance(elementwise(d), dist.VonMises):  # whose own are circular
        with suppress(NotImplementedError):
            return d.mean, d.variance
    d = elementwise(d)
    if not d.event_shape and not support(d).is_discrete:
        centre = _draws(d, 16).detach().median(0).values
        sums = like.new_zeros(())
        for side in (-1, 1):
            for y, w in _nodes(d, centre, side):
                sums = sums + torch.stack([w, w * (y - centre), w * (y - centre) ** 2]).sum(1)
        mass, first, second = sums
        if _is_whole(mass):
            return centre + first / mass, second / mass - (first / mass) ** 2
    draws = _draws(d, _SAMPLES)
    return draws.mean(0), draws.var(0)


def cdf(d: Distribution, y: Tensor) -> Tensor:
    """P(value ≤ y), for any real y."""
    d = elementwise(d)
    if is_recording() and cdf_inside.dispatch(type(d)) is not cdf_inside.dispatch(Distribution):
        raise ValueError(
            f"This model cannot be exported as it is: ONNX lacks the cdf of a {type(d).__name__}. An "
            "interval needs that, so leave out " + option("level") + ". So does a count that was calibrated, "
            "which must be served from Python."
        )
    if d.event_shape:
        return _sampled_cdf(d, y)
    lower, upper = bounds(d, y)
    discrete = support(d).is_discrete
    y = y.floor() if discrete else y
    below = y < lower if discrete else y <= lower
    above = y >= upper
    y = torch.where(below | above, _interior(lower, upper, discrete), y)
    return cdf_inside(d, y).masked_fill(below, 0).masked_fill(above, 1)


@singledispatch
def cdf_inside(d: Distribution, y: Tensor) -> Tensor:
    """The cdf within the support. A likelihood registers the closed forms that torch lacks."""
    try:
        return d.cdf(y)
    except NotImplementedError:
        return _summed_cdf(d, y) if support(d).is_discrete else _integrated_cdf(d, y)


def with_slope(value: Tensor, point: Tensor, slope: Tensor) -> Tensor:
    """`value`, which was computed outside torch, with that derivative with respect to `point`."""
    return value + slope.detach().nan_to_num(0, 0, 0) * (point - point.detach())


def _summed_cdf(d: Distribution, y: Tensor) -> Tensor:
    start = bounds(d, y)[0].expand_as(y)
    span = float((y - start).max())
    if span > _MOST_TERMS:
        return _sampled_cdf(d, y)
    terms = (log_prob(d, start + k).exp() * (start + k <= y) for k in range(int(span) + 1))
    return sum(terms, torch.zeros_like(y)).clamp_max(1)


def _integrated_cdf(d: Distribution, y: Tensor) -> Tensor:
    def mass(side: int) -> Tensor:
        return sum((w.sum(0) for _, w in _nodes(d, y, side)), torch.zeros_like(y))

    left = mass(-1)
    right = mass(1)
    return left / (left + right) if _is_whole(left + right) else _sampled_cdf(d, y)


def _nodes(d: Distribution, start: Tensor, side: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Gauss–Legendre points and their masses, [some, ...], on one side of `start`.

    The support is stretched onto the real line, which sinh(sinh(·)) then covers with few points in the tails.
    """
    onto = biject_to(support(d))
    draws = onto.inv(_draws(d, 16).detach()).nan_to_num(0, 700, -700).sort(0).values
    centre = draws[8]
    spread = (draws[12] - draws[3]).clamp_min(1e-12)
    first = ((onto.inv(start) - centre) / spread).asinh().asinh().clamp(-_REACH, _REACH)
    half = (side * _REACH - first) / 2
    rule = start.new_tensor(np.stack(_NODES)).reshape(2, -1, *[1] * start.ndim)
    for node, weight in rule.split(max(1, _AT_ONCE // start.numel()), dim=1):
        t = first + half * (1 + node)
        u = centre + spread * t.sinh().sinh()
        y = onto(u).clamp(-1e100, 1e100)
        log_density = log_prob(d, y) + onto.log_abs_det_jacobian(u, y)
        density = log_density.masked_fill(y.abs() == 1e100, -math.inf).exp().nan_to_num(0, 0, 0)
        yield y, density * spread * t.sinh().cosh() * t.cosh() * half.abs() * weight


def _is_whole(mass: Tensor) -> bool:
    return bool(((mass - 1).abs() < _LOST_MASS).all())


def _sampled_cdf(d: Distribution, y: Tensor) -> Tensor:
    return (_draws(d, _SAMPLES) <= y).to(y.dtype).mean(0)


def _typical(d: Distribution) -> Tensor:
    return _draws(d, 1)[0].detach()


def _interior(lower: Tensor, upper: Tensor, discrete: bool) -> Tensor:
    middle = torch.where(lower.isinf(), upper - 1, (lower + upper) / 2)
    middle = torch.where(upper.isinf(), lower + 1, middle).nan_to_num(0, 0, 0)
    return middle.floor() if discrete else middle


def _draws(d: Distribution, count: int) -> Tensor:
    """The same draws in every call."""
    with Stream(0):
        return (d.rsample if d.has_rsample else d.sample)(torch.Size([count]))
