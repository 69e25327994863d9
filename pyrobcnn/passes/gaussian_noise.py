"""A separate draw of Gaussian weights for each row, at the price of two passes and not of N."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrobcnn.passes.bits import random_signs
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.layers import CONVOLUTIONS
from pyrobcnn.passes.modes import Function, Interceptor
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.survey import Survey


@dataclass(frozen=True)
class GaussianNoise(Noise):
    """Local reparameterisation for dense layers and Flipout for convolutions.

    Both keep each row's marginal only if the weight meets a row once. Any other use gets the
    sampled weight itself, which is always right.
    """

    loc: Weights
    variance: Weights

    @contextmanager
    def applied(self, net: nn.Module, weights: Weights, survey: Survey, num_rows: int) -> Iterator[None]:
        routed = (survey.convolved & self.loc.keys()) | local_weights(survey, self.loc)
        with _Router({id(weights[name]): (self.loc[name], self.variance[name]) for name in routed}):
            yield


def local_weights(survey: Survey, names: Collection[str]) -> set[str]:
    """Those of `names` whose layer's output can be drawn in their place."""
    layers = ([weight, *biases] for weight, biases in survey.dense.items() if weight in names)
    return {name for layer in layers for name in layer if name in names}


class _Router(Interceptor):
    functions = CONVOLUTIONS | {F.linear}

    def __init__(self, moments: dict[int, tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.moments = moments

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if kwargs or id(args[1]) not in self.moments:
            return function(*args, **kwargs)
        x, weight, bias = cast(Sequence[Tensor], args[:3])
        if function is F.linear:
            return self._local(x, weight, bias)
        return self._flipout(cast(Callable[..., Tensor], function), x, weight, bias, *args[3:])

    def _local(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Draw the layer's output, which is Gaussian, in place of its weights."""
        loc, variance = self.moments[id(weight)]
        bias_loc, bias_variance = self.moments.get(id(bias), (bias, None))
        spread = F.linear(x * x, variance, bias_variance)
        std = spread.clamp_min(torch.finfo(spread.dtype).tiny).sqrt_()
        mean = F.linear(x, loc, bias_loc)
        return torch.addcmul(mean, std, torch.randn(mean.shape, dtype=mean.dtype, device=mean.device))

    def _flipout(
        self, conv: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *options: object
    ) -> Tensor:
        """Share one perturbation of the kernel, and flip its signs at random for each row."""
        loc, _ = self.moments[id(weight)]
        pixels = (1,) * (x.ndim - 2)
        flipped = x * random_signs((len(x), x.shape[1], *pixels), x)
        perturbation = conv(flipped, weight - loc, None, *options)
        signs = random_signs((len(x), len(loc), *pixels), perturbation)
        return torch.addcmul(conv(x, loc, bias, *options), perturbation, signs)
