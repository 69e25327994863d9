"""What each of torch's functions does to a mean and a variance."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.passes.activations import cos_moments, relu_moments, smooth_moments
from pyrobcnn.passes.layers import CONVOLUTIONS
from pyrobcnn.passes.modes import Function
from pyrobcnn.passes.moments import maxima
from pyrobcnn.passes.moments.unsure import Unsure

# Each takes the function, and then its arguments, of which those that are random are `Unsure`.
Rule = Callable[..., Unsure]
Operation = Callable[..., Tensor]
Size = int | Sequence[int]


class NoRuleError(Exception):
    """The rule does not cover these arguments. Its text, if it has one, says which."""


def _affine(
    function: Operation,
    h: Unsure | Tensor,
    weight: Unsure | Tensor,
    bias: Unsure | Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> Unsure:
    """A dense layer or a convolution. For independent h and W, Var[Wh] = E[W²] Var[h] + Var[W] E[h]²."""
    h = _unsure(h)
    weight = _unsure(weight)
    offset, offset_variance = (None, None) if bias is None else _unsure(bias)[:2]
    mean = function(h.mean, weight.mean, offset, *args, **kwargs)
    spread = h.total_variance()
    squares = weight.mean.square() if weight.variance is None else weight.mean.square() + weight.variance
    variance = function(spread, squares, offset_variance, *args, **kwargs)
    if weight.variance is not None:
        variance = variance + function(h.mean.square(), weight.variance, None, *args, **kwargs)
    if function is F.linear:
        return Unsure(mean, variance, source=(weight.mean, spread) if mean.ndim == 2 else None)
    return Unsure(mean, variance, coherent=h.merged().coherent or weight.variance is not None)


def _activation(
    function: Operation, h: Unsure, *args: object, inplace: bool = False, **kwargs: object
) -> Unsure:
    """A kept value goes through the function, and a dropped one gives its value at 0."""

    def plain(values: Tensor) -> Tensor:
        return function(values, *args, **kwargs)

    keep_prob = 1 - h.drop_prob
    at_zero = float(plain(torch.zeros(())))
    mean = h.mean / keep_prob
    variance = None
    if h.variance is None:
        mean = plain(mean)
    else:
        moments = _CLOSED_FORMS.get(function, partial(smooth_moments, plain, num_nodes=9))
        mean, variance = moments(mean, h.variance / keep_prob**2)
        variance = variance.clamp_min(0) * keep_prob**2
    result = h._replace(mean=(mean - at_zero) * keep_prob, variance=variance, source=None)
    if not at_zero:
        return result
    return result.merged()._replace(mean=result.mean + at_zero)


def _largest(h: Unsure, parts: Callable[[Tensor, float], list[Tensor]]) -> Unsure:
    """The maximum of the values that `parts` takes from a tensor, padded with a given number."""
    means = parts(h.mean, maxima.ABSENT)
    variances = None if h.variance is None else parts(h.variance, 0.0)
    if h.drop_prob and not h.by_channel:
        return Unsure(*maxima.of_masked(means, variances, h.drop_prob))
    if variances is None:
        return h._replace(mean=torch.stack(means).amax(0))
    maximum = maxima.of_one_noise if h.coherent else maxima.of_gaussians
    mean, variance = maximum(means, variances)
    return h._replace(mean=mean, variance=variance)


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
    height, width = function(h.mean[:1], kernel_size, stride, padding, ceil_mode=ceil_mode).shape[-2:]
    tall, wide = _pair(kernel_size)
    down, across = _pair(stride or kernel_size)
    top, left = _pair(padding)
    below = max(0, (height - 1) * down + tall - top - h.mean.shape[-2])
    right = max(0, (width - 1) * across + wide - left - h.mean.shape[-1])
    margins = (left, right, top, below)

    def windows(values: Tensor, fill: float) -> list[Tensor]:
        if any(margins):
            values = F.pad(values, margins, value=fill)
        offsets = product(range(tall), range(wide))
        return [values[..., i::down, j::across][..., :height, :width] for i, j in offsets]

    return _largest(h, windows)


def _amax(function: Operation, h: Unsure, dim: Size = ()) -> Unsure:
    _require_pixels(h, dim)
    return _largest(h, lambda values, _: list(values.flatten(2).unbind(2)))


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
    return h._replace(mean=mean, variance=variance)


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
    gain = (1 if weight is None else weight.square()) / (spread + eps)
    variance = h.total_variance() * gain.view(-1, *[1] * (h.mean.ndim - 2))
    return Unsure(function(h.mean, centre, spread, weight, bias, eps=eps), variance, coherent=h.coherent)


def _sum(function: Operation, a: Unsure | Tensor | float, b: Unsure | Tensor | float) -> Unsure:
    """A sum or a difference, whose two terms count as independent."""
    if function is Tensor.add_:
        function = Tensor.add
    means = [part.mean if isinstance(part, Unsure) else part for part in (a, b)]
    mean = function(*means)
    parts = [part.merged() for part in (a, b) if isinstance(part, Unsure)]
    variance = sum((part.total_variance() for part in parts), torch.zeros_like(mean))
    return Unsure(mean, variance, coherent=any(part.coherent for part in parts))


def _scaled(function: Operation, h: Unsure | Tensor, by: Unsure | Tensor | float) -> Unsure:
    if function is Tensor.mul and isinstance(by, Unsure):
        h, by = by, h
    if isinstance(by, Unsure) or not isinstance(h, Unsure):
        raise NoRuleError(" with a noisy second operand")
    h = h.merged()
    return Unsure(function(h.mean, by), function(h.total_variance(), by * by), coherent=h.coherent)


def _moved(function: Operation, h: Unsure, *args: object, **kwargs: object) -> Unsure:
    """A function that keeps each value, perhaps in another place."""
    mean = function(h.mean, *args, **kwargs)
    h = h.merged()
    source = h.source if mean.shape == h.mean.shape and function in _KEEPS_ORDER else None
    # The variance may be laid out otherwise than the mean.
    move = cast(Operation, Tensor.reshape) if function is Tensor.view else function
    return Unsure(mean, move(h.total_variance(), *args, **kwargs), coherent=h.coherent, source=source)


def _joined(function: Operation, parts: Sequence[Unsure | Tensor], *args: object, **kwargs: object) -> Unsure:
    described = [_unsure(part) for part in parts]
    means = [part.mean for part in described]
    variances = [part.total_variance() for part in described]
    return Unsure(function(means, *args, **kwargs), function(variances, *args, **kwargs))


def _normalised(function: Operation, h: Unsure, *args: object, **kwargs: object) -> Unsure:
    """A log-softmax shifts all of a row's logits alike, which the likelihood's softmax ignores."""
    return h.merged()._replace(mean=function(h.mean, *args, **kwargs))


def _require_pixels(h: Unsure, dim: Size) -> None:
    dims = sorted(one % h.mean.ndim for one in ([dim] if isinstance(dim, int) else dim))
    if not dims or dims != list(range(2, h.mean.ndim)):
        raise NoRuleError(" over anything but all the pixels")


def _pair(size: Size) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _unsure(value: Unsure | Tensor) -> Unsure:
    return value if isinstance(value, Unsure) else Unsure(value)


_RELUS = (F.relu, torch.relu, Tensor.relu)
_CLOSED_FORMS: dict[Function, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    **dict.fromkeys(_RELUS, relu_moments),
    **dict.fromkeys((torch.cos, Tensor.cos), cos_moments),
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
    **dict.fromkeys((F.linear, *CONVOLUTIONS), _affine),
    **dict.fromkeys((*_CLOSED_FORMS, *_SMOOTH), _activation),
    F.max_pool2d: _max_pool,
    **dict.fromkeys((Tensor.amax, torch.amax), _amax),
    **dict.fromkeys((F.avg_pool2d, F.adaptive_avg_pool2d, Tensor.mean, torch.mean), _average),
    F.batch_norm: _batch_norm,
    **dict.fromkeys((Tensor.add, Tensor.add_, torch.add, Tensor.sub), _sum),
    **dict.fromkeys((Tensor.mul, Tensor.div), _scaled),
    **dict.fromkeys(
        (*_KEEPS_ORDER, Tensor.permute, Tensor.transpose, Tensor.movedim, Tensor.__getitem__), _moved
    ),
    torch.cat: _joined,
    **dict.fromkeys((F.log_softmax, torch.log_softmax, Tensor.log_softmax), _normalised),
}
