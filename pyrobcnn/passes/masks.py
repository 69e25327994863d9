"""Masks on the inputs and outputs of layers, and in place of a network's own dropout."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobcnn.passes.bits import scaled_mask
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.layers import DROPOUT_FUNCTIONS
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.survey import Survey

_TEMPERATURE = 0.1  # of the relaxed mask, as in Gal, Hron and Kendall's concrete dropout


@dataclass(frozen=True)
class Masks(Noise):
    """A drop probability for each masked layer. One given as a tensor gets a relaxed, differentiable mask."""

    drop_probs: Mapping[str, float | Tensor]
    by_channel: bool = False
    on_input: bool = False
    own_dropout: bool = False
    shared: bool = False

    def encode(self, layers: Sequence[str], like: Tensor) -> Tensor:
        """As one vector, which is all that can pass through `Predictive`."""
        values = [self.by_channel, self.on_input, self.own_dropout]
        return like.new_tensor([*values, *(float(self.drop_probs.get(name, 0)) for name in layers)])

    @classmethod
    def decode(cls, vector: Tensor, layers: Sequence[str]) -> "Masks":
        """The masks of `encode`, shared between rows so that a draw is one function."""
        by_channel, on_input, own_dropout, *rates = vector.reshape(-1, len(layers) + 3)[0].tolist()
        drop_probs = {name: rate for name, rate in zip(layers, rates, strict=True) if rate > 0}
        return cls(drop_probs, bool(by_channel), bool(on_input), bool(own_dropout), shared=True)

    @contextmanager
    def applied(self, net: nn.Module, weights: Weights, survey: Survey, num_rows: int) -> Iterator[None]:
        with ExitStack() as stack:
            for name, drop_prob in self.drop_probs.items():
                once = sum(called == name for called, _ in survey.calls) == 1
                stack.enter_context(self._attach(net.get_submodule(name), drop_prob, once))
            yield

    def _attach(self, layer: nn.Module, drop_prob: float | Tensor, once: bool) -> Any:
        channel_dim = (-1 if isinstance(layer, nn.Linear) else 1) if self.by_channel else None
        drawn: dict[tuple[int, ...], Tensor] = {}  # a layer called twice in a pass keeps its draw

        def masked(h: Tensor) -> Tensor:
            shape = _mask_shape(h, channel_dim, self.shared)
            if once and shape == h.shape and not torch.is_grad_enabled():
                return _draw(shape, drop_prob, h).mul_(h)  # nothing needs the mask again
            if shape not in drawn:
                drawn[shape] = _draw(shape, drop_prob, h)
            return h * drawn[shape]

        if self.on_input:
            return layer.register_forward_pre_hook(lambda _, args: (masked(args[0]), *args[1:]))
        return layer.register_forward_hook(lambda _, args, output: masked(output))


class OwnDropout(TorchFunctionMode):
    """Takes over a network's dropout, as modules or as functions, whatever mode the network is in."""

    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self.noise = noise

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in DROPOUT_FUNCTIONS:
            return func(*args, **(kwargs or {}))
        h, drop_prob = args[0], kwargs["p"]
        if not self.noise.own_dropout or drop_prob == 0:
            return h
        shape = _mask_shape(h, 1 if DROPOUT_FUNCTIONS[func] else None, self.noise.shared)
        return h * _draw(shape, drop_prob, h)


def _mask_shape(h: Tensor, channel_dim: int | None, shared: bool) -> tuple[int, ...]:
    shape = list(h.shape)
    if channel_dim is not None:
        shape = [size if dim in (0, channel_dim % h.ndim) else 1 for dim, size in enumerate(shape)]
    if shared and h.ndim > 1:
        shape[0] = 1
    return tuple(shape)


def _draw(shape: tuple[int, ...], drop_prob: float | Tensor, h: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():  # no mode has work to do here, and each would slow every call
        if h.ndim == 4 and h.stride(1) == 1:  # lay the mask out as h is, or their product is slow
            rows, channels, height, width = shape
            return _draw_dense((rows, height, width, channels), drop_prob, h).permute(0, 3, 1, 2)
        return _draw_dense(shape, drop_prob, h)


def _draw_dense(shape: tuple[int, ...], drop_prob: float | Tensor, h: Tensor) -> Tensor:
    if not isinstance(drop_prob, Tensor):
        return scaled_mask(shape, drop_prob, h)
    logistic = torch.rand(shape, dtype=drop_prob.dtype, device=h.device).logit_(eps=1e-7)
    kept = torch.sigmoid((logistic - drop_prob.logit()) / _TEMPERATURE)
    return (kept / (1 - drop_prob)).to(h.dtype)
