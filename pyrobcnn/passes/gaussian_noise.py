"""A separate draw of Gaussian weights for each row, at the price of two passes and not of N."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobcnn.passes.bits import random_signs
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.survey import Survey

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


@dataclass(frozen=True)
class GaussianNoise(Noise):
    """Local reparameterisation for dense layers and Flipout for convolutions.

    Both keep each row's marginal only if the weight is used once, on a batch of rows. Any other
    use gets the sampled weight itself, which is always right.
    """

    loc: Weights
    scale: Weights

    @contextmanager
    def applied(self, net: nn.Module, weights: Weights, survey: Survey, num_rows: int) -> Iterator[None]:
        moments = {
            id(weights[name]): (loc, self.scale[name])
            for name, loc in self.loc.items()
            if name in survey.used_once
        }
        with _Router(moments, num_rows):
            yield


class _Router(TorchFunctionMode):
    def __init__(self, moments: dict[int, tuple[Tensor, Tensor]], num_rows: int) -> None:
        super().__init__()
        self.moments, self.num_rows = moments, num_rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        routed = (func is F.linear or func in _CONVOLUTIONS) and not kwargs and len(args) > 2
        if routed and id(args[1]) in self.moments and args[0].shape[0] == self.num_rows:
            if func is F.linear and args[0].ndim == 2:
                return self._local(*args)
            if func is not F.linear and args[0].ndim == args[1].ndim:
                return self._flipout(func, *args)
        return func(*args, **(kwargs or {}))

    def _local(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Draw the layer's output, which is Gaussian, in place of its weights."""
        loc, scale = self.moments[id(weight)]
        bias_loc, bias_scale = self.moments.get(id(bias), (bias, None))
        variance = F.linear(x.square(), scale.square(), None if bias_scale is None else bias_scale.square())
        std = variance.clamp_min(torch.finfo(variance.dtype).tiny).sqrt()
        mean = F.linear(x, loc, bias_loc)
        return mean + std * torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)

    def _flipout(self, conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        """Share one perturbation of the kernel, and flip its signs at random for each row."""
        loc, _ = self.moments[id(weight)]
        pixels = (1,) * (x.ndim - 2)
        flipped = x * random_signs((len(x), x.shape[1], *pixels), x)
        perturbation = conv(flipped, weight - loc, None, *options)
        signs = random_signs((len(x), len(loc), *pixels), perturbation)
        return torch.addcmul(conv(x, loc, bias, *options), perturbation, signs)
