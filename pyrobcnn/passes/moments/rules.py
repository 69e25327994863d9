"""What each of torch's functions does to a mean, a variance and a deviation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from types import EllipsisType
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.passes.layers import CONVOLUTIONS
from pyrobcnn.passes.modes import Function
from pyrobcnn.passes.moments import maxima, units
from pyrobcnn.passes.moments.deviation import (
    Deviation,
    Pullback,
    broadcast,
    independent,
    transposed,
    unchanged,
)
from pyrobcnn.passes.moments.products import Size, as_unsure, convolution, dense, each_dim
from pyrobcnn.passes.moments.unsure import Unsure

# Each takes the function, and then its arguments, of which those that are random are `Unsure`.
Rule = Callable[..., Unsure]
Operation = Callable[..., Tensor]
Index = tuple[EllipsisType | slice | int, ...]


class NoRuleError(Exception):
    """The rule does not cover these arguments. Its text, if it has one, says which."""


def _activation(
    function: Operation, h: Unsure, *args: object, inplace: bool = False, **kwargs: object
) -> Unsure:
    """A kept value goes through the function, and a dropped one gives its value at 0."""

    def plain(values: Tensor) -> Tensor:
        return function(values, *args, **kwargs)

    keep_prob = 1 - h.drop_prob
    at_zero = float(plain(torch.zeros(())))
    mean = h.mean / keep_prob if h.drop_prob else h.mean
    if h.variance is None:
        result = h._replace(mean=plain(mean))
    else:
        before = h.variance / keep_prob**2 if h.drop_prob else h.variance
        fit = _CLOSED_FORMS.get(function, partial(units.of_smooth, plain))(mean, before)
        variance = fit.variance.clamp_min_(0)
        if h.drop_prob:
            variance = variance * keep_prob**2
        residual = fit.slope.square().mul_(h.variance).neg_().add_(variance).clamp_min_(0)
        deviation = Deviation(h.links(fit.slope.mul), [independent(residual)])
        result = h._replace(mean=fit.mean, variance=variance, source=None, deviation=deviation)
    if h.drop_prob or at_zero:
        result = result._replace(mean=(result.mean - at_zero) * keep_prob)
    if not at_zero:
        return result
    return result.merged()._replace(mean=result.mean + at_zero)


def _largest(h: Unsure, margins: Sequence[int], rivals: Sequence[Index], *, overlaps: bool = False) -> Unsure:
    """The maximum of the values at each index in `rivals`, once they are padded with those margins.

    If the windows overlap, then they share masks, whose noise so cannot count as each window's own.
    """

    def padded(values: Tensor, fill: float) -> Tensor:
        return F.pad(values, margins, value=fill) if any(margins) else values

    mean = padded(h.mean, maxima.ABSENT)
    means = [mean[index] for index in rivals]
    variances = []
    if h.variance is not None:
        variance = padded(h.variance, 0.0)
        variances = [variance[index] for index in rivals]

    def pullback(slopes: Sequence[Tensor], adjoint: Tensor) -> Tensor:
        total = torch.zeros_like(mean)
        for index, slope in zip(rivals, slopes, strict=True):
            total[index].addcmul_(adjoint, slope)
        return F.pad(total, [-margin for margin in margins]) if any(margins) else total

    masks_each = h.drop_prob and not h.by_channel
    found = (
        maxima.of_masked(means, variances, h.drop_prob)
        if masks_each
        else maxima.of_gaussians(means, variances)
    )
    links = h.links(partial(pullback, found.slopes))
    residual = found.variance
    for slope, variance in zip(found.slopes, variances, strict=True):
        residual = residual.addcmul(slope * slope, variance, value=-1)
    if masks_each and overlaps and h.mask is not None:
        slopes = maxima.slopes_in_masks(means, h.drop_prob)
        links.append((h.mask, partial(pullback, slopes)))
        for slope in slopes:
            residual = residual.addcmul(slope, slope, value=-h.drop_prob / (1 - h.drop_prob))
    deviation = Deviation(links, [independent(residual.clamp_min(0))])
    if masks_each:
        return Unsure(found.mean, found.variance, deviation=deviation)
    return h._replace(mean=found.mean, variance=found.variance, deviation=deviation)


def _keeps_order(h: Unsure) -> bool:
    """Whether a channel's pixels move together, so that the largest mean is always the largest value."""
    return (h.by_channel or not h.drop_prob) and (h.coherent or h.variance is None)


def _winners(h: Unsure, mean: Tensor, places: Tensor) -> Unsure:
    """The values, of that mean, at some `places` [..., channels, winners] among each channel's pixels."""
    if h.variance is None:
        return h._replace(mean=mean)
    shape = h.mean.shape
    variance = h.variance.flatten(places.ndim - 1).mT  # the channels go last, as they do in memory

    def pullback(adjoint: Tensor) -> Tensor:
        total = adjoint.new_zeros(variance.shape)
        return total.scatter_add_(-2, places.mT, adjoint.reshape(places.shape).mT).mT.view(shape)

    of_winners = variance.gather(-2, places.mT).mT.view(mean.shape)
    return h._replace(mean=mean, variance=of_winners, deviation=Deviation(h.links(pullback)))


def _max_pool(
    function: Operation,
    h: Unsure,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Unsure:
    if return_indices or _pair(dilation) != (1, 1):
        raise NoRuleError
    if _keeps_order(h):
        mean, places = F.max_pool2d(h.mean, kernel_size, stride, padding, 1, ceil_mode, return_indices=True)
        return _winners(h, mean, places.flatten(-2))
    height, width = function(h.mean[:1], kernel_size, stride, padding, ceil_mode=ceil_mode).shape[-2:]
    tall, wide = _pair(kernel_size)
    down, across = _pair(stride or kernel_size)
    top, left = _pair(padding)
    below = max(0, (height - 1) * down + tall - top - h.mean.shape[-2])
    right = max(0, (width - 1) * across + wide - left - h.mean.shape[-1])
    downwards = [slice(i, i + height * down, down) for i in range(tall)]
    sideways = [slice(j, j + width * across, across) for j in range(wide)]
    rivals = [(..., *pair) for pair in product(downwards, sideways)]
    return _largest(h, (left, right, top, below), rivals, overlaps=tall > down or wide > across)


def _amax(function: Operation, h: Unsure, dim: Size = ()) -> Unsure:
    _require_pixels(h, dim)
    if _keeps_order(h):
        return _winners(h, h.mean.amax(dim), h.mean.flatten(2).argmax(2, keepdim=True))
    return _largest(h, (), [(..., *pixel) for pixel in product(*map(range, h.mean.shape[2:]))])


def _average(function: Operation, h: Unsure, *args: object, **kwargs: object) -> Unsure:
    """The mean over some of each channel's pixels."""
    if not h.by_channel:
        h = h.merged()
    count = None
    if function is F.avg_pool2d:
        count = math.prod(_pair(cast(Size, args[0] if args else kwargs["kernel_size"])))
    elif function is not F.adaptive_avg_pool2d:
        _require_pixels(h, cast(Size, args[0] if args else kwargs.get("dim", ())))
    mean = function(h.mean, *args, **kwargs)
    variance = h.variance
    if variance is not None and h.coherent:
        variance = function(variance.sqrt(), *args, **kwargs).square()
    elif variance is not None:
        variance = function(variance, *args, **kwargs) / (count or h.mean.numel() / mean.numel())
    pullback = transposed(lambda values: function(values, *args, **kwargs), h.mean.shape)
    return h._replace(mean=mean, variance=variance, deviation=Deviation(h.links(pullback)))


def _batch_norm(
    function: Operation,
    h: Unsure,
    centre: Tensor | None,
    spread: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Unsure:
    if training or spread is None or isinstance(weight, Unsure) or isinstance(bias, Unsure):
        raise NoRuleError
    h = h.merged()
    gain = ((1 if weight is None else weight) * (spread + eps).rsqrt()).view(-1, *[1] * (h.mean.ndim - 2))
    mean = function(h.mean, centre, spread, weight, bias, eps=eps)
    variance = h.total_variance() * gain.square()
    return Unsure(mean, variance, coherent=h.coherent, deviation=Deviation(h.links(gain.mul)))


def _sum(function: Operation, a: Unsure | Tensor | float, b: Unsure | Tensor | float) -> Unsure:
    """A sum or a difference. The two terms' variances add, and their covariance is left to the deviation."""
    if function is Tensor.add_:
        function = Tensor.add
    means = [part.mean if isinstance(part, Unsure) else part for part in (a, b)]
    mean = function(*means)
    slopes: list[Pullback] = [unchanged, torch.neg if function is Tensor.sub else unchanged]
    terms = [(h.merged(), slope) for h, slope in zip((a, b), slopes, strict=True) if isinstance(h, Unsure)]
    variance = sum((h.total_variance() for h, _ in terms), torch.zeros_like(mean))
    deviation = Deviation([(_spread_to(mean.shape, h, slope), unchanged) for h, slope in terms])
    return Unsure(mean, variance, coherent=any(h.coherent for h, _ in terms), deviation=deviation)


def _scaled(function: Operation, h: Unsure | Tensor, by: Unsure | Tensor | float) -> Unsure:
    if function is Tensor.mul and isinstance(by, Unsure):
        h, by = by, h
    if isinstance(by, Unsure) or not isinstance(h, Unsure):
        raise NoRuleError(" with a noisy second operand")
    h = h.merged()
    mean = function(h.mean, by)
    slope = function(mean.new_ones(()), by)
    deviation = _spread_to(mean.shape, h, slope.mul)
    return Unsure(mean, h.total_variance() * slope.square(), coherent=h.coherent, deviation=deviation)


def _spread_to(shape: torch.Size, h: Unsure, slope: Pullback) -> Deviation:
    """The deviation of h, broadcast to that shape and multiplied by a slope."""
    own_shape = h.mean.shape
    spans_rows = len(own_shape) < len(shape) or own_shape[:1] != shape[:1]
    if spans_rows and h.deviation is None:
        return Deviation(sources=[broadcast(h.total_variance(), slope)])
    return Deviation(h.links(lambda adjoint: slope(adjoint).sum_to_size(own_shape)), mixes_rows=spans_rows)


def _reshaped(function: Operation, h: Unsure, *args: object, **kwargs: object) -> Unsure:
    """A function that keeps the values in their order."""
    mean = function(h.mean, *args, **kwargs)
    h = h.merged()
    variance = h.total_variance().reshape(mean.shape).to(mean.dtype)
    shape = h.mean.shape
    dtype = h.mean.dtype
    source = h.source if mean.shape == shape else None
    links = h.links(lambda adjoint: adjoint.reshape(shape).to(dtype))
    deviation = None if h.deviation is None else Deviation(links)
    return Unsure(mean, variance, coherent=h.coherent, source=source, deviation=deviation)


def _moved(function: Operation, h: Unsure, *args: object, **kwargs: object) -> Unsure:
    """A function that takes values to other places."""

    def move(values: Tensor) -> Tensor:
        return function(values, *args, **kwargs)

    h = h.merged()
    mean = move(h.mean)
    mixes_rows = not torch.equal(move(_leading_index(h.mean)), _leading_index(mean))
    deviation = Deviation(h.links(transposed(move, h.mean.shape)), mixes_rows=mixes_rows)
    return Unsure(mean, move(h.total_variance()), coherent=h.coherent, deviation=deviation)


def _joined(function: Operation, parts: Sequence[Unsure | Tensor], dim: int = 0) -> Unsure:
    described = [as_unsure(part).merged() for part in parts]
    mean = function([part.mean for part in described], dim)
    variance = function([part.total_variance() for part in described], dim)
    links = []
    start = 0
    for part in described:
        length = part.mean.shape[dim]
        links += part.links(partial(torch.narrow, dim=dim, start=start, length=length))
        start += length
    return Unsure(mean, variance, deviation=Deviation(links, mixes_rows=dim % mean.ndim == 0))


def _normalised(function: Operation, h: Unsure, *args: object, **kwargs: object) -> Unsure:
    """A log-softmax shifts all of a row's logits alike, which the likelihood's softmax ignores."""
    return h.merged()._replace(mean=function(h.mean, *args, **kwargs))


def _require_pixels(h: Unsure, dim: Size) -> None:
    dims = sorted(one % h.mean.ndim for one in ([dim] if isinstance(dim, int) else dim))
    if not dims or dims != list(range(2, h.mean.ndim)):
        raise NoRuleError(" over anything but all the pixels")


def _leading_index(values: Tensor) -> Tensor:
    """Each value's place along the first dimension."""
    index = torch.arange(values.shape[:1].numel(), device=values.device)
    return index.expand(values.shape[::-1] or 1).permute(*reversed(range(max(1, values.ndim))))


def _pair(size: Size) -> tuple[int, ...]:
    return each_dim(size, 2)


_RELUS = (F.relu, torch.relu, Tensor.relu)
_CLOSED_FORMS: dict[Function, Callable[[Tensor, Tensor], units.Fit]] = {
    **dict.fromkeys(_RELUS, units.of_relu),
    **dict.fromkeys((torch.cos, Tensor.cos), units.of_cos),
}
_SMOOTH = (
    F.gelu,
    F.silu,
    F.elu,
    F.leaky_relu,
    F.softplus,
    torch.tanh,
    Tensor.tanh,
    torch.sigmoid,
    Tensor.sigmoid,
)
_KEEPS_ORDER = (
    *(torch.flatten, Tensor.flatten, Tensor.view, Tensor.reshape, torch.reshape, Tensor.unflatten),
    *(Tensor.squeeze, torch.squeeze, Tensor.unsqueeze, Tensor.contiguous, Tensor.clone, Tensor.float),
)

RULES: dict[Function, Rule] = {
    F.linear: dense,
    **dict.fromkeys(CONVOLUTIONS, convolution),
    **dict.fromkeys((*_CLOSED_FORMS, *_SMOOTH), _activation),
    F.max_pool2d: _max_pool,
    **dict.fromkeys((Tensor.amax, torch.amax), _amax),
    **dict.fromkeys((F.avg_pool2d, F.adaptive_avg_pool2d, Tensor.mean, torch.mean), _average),
    F.batch_norm: _batch_norm,
    **dict.fromkeys((Tensor.add, Tensor.add_, torch.add, Tensor.sub), _sum),
    **dict.fromkeys((Tensor.mul, Tensor.div), _scaled),
    **dict.fromkeys(_KEEPS_ORDER, _reshaped),
    **dict.fromkeys((Tensor.permute, Tensor.transpose, Tensor.movedim, Tensor.__getitem__), _moved),
    torch.cat: _joined,
    **dict.fromkeys((F.log_softmax, torch.log_softmax, Tensor.log_softmax), _normalised),
}
