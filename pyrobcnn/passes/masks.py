"""Masks on the inputs and outputs of layers."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pyrobcnn.devices import CPU
from pyrobcnn.passes.bits import scaled_mask
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.survey import Survey
from pyrobcnn.torch_internals import DisableTorchFunction

_TEMPERATURE = 0.1  # of the relaxed mask, as in Gal, Hron and Kendall's concrete dropout


@dataclass(frozen=True)
class Masks(Noise):
    """A drop probability for each masked layer. One given as a tensor gets a relaxed, differentiable mask."""

    drop_probs: Mapping[str, float | Tensor]
    by_channel: bool = False
    on_input: bool = False
    shared: bool = False

    @contextmanager
    def applied(self, net: nn.Module, weights: Weights, survey: Survey, num_rows: int) -> Iterator[None]:
        with ExitStack() as stack:
            for name in self.drop_probs:
                stack.enter_context(self._attach(name, net.get_submodule(name), survey))
            yield

    def can_share(self, survey: Survey) -> bool:
        """A mask by channel needs no dimension of rows to be shared."""
        dims = [survey.layer_rows.get((name, self.on_input), ()) for name in self.drop_probs]
        return self.by_channel or None not in dims

    def _attach(self, name: str, layer: nn.Module, survey: Survey) -> RemovableHandle:
        drop_prob = self.drop_probs[name]
        row_dims = survey.layer_rows.get((name, self.on_input), (0,)) or ()
        is_used_once = survey.num_calls[name] == 1
        drawn: dict[tuple[int, ...], Tensor] = {}  # a layer called twice in a pass keeps its draw

        def masked(h: Tensor) -> Tensor:
            shape: tuple[int, ...] = h.shape
            if self.by_channel or self.shared:
                varying = [*row_dims, _channel_dim(layer, h)] if self.by_channel else range(h.ndim)
                shape = mask_shape(h, varying, row_dims if self.shared else ())
            elif is_used_once and not torch.is_grad_enabled():  # nothing needs the mask again
                return draw_mask(shape, drop_prob, h, on_cpu=self.is_joint).mul_(h)
            if shape not in drawn:
                drawn[shape] = draw_mask(shape, drop_prob, h, on_cpu=self.is_joint)
            return h * drawn[shape]

        return hook(layer, masked, on_input=self.on_input)


def hook(layer: nn.Module, change: Callable[[Tensor], Tensor | None], *, on_input: bool) -> RemovableHandle:
    """Have `change` replace the layer's input, or its output. A forked child ignores the hook."""
    process = os.getpid()

    def before(
        _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        if os.getpid() != process:
            return None
        if args:
            return (change(args[0]), *args[1:]), dict(kwargs)
        first = next(iter(kwargs))
        return args, {**kwargs, first: change(kwargs[first])}

    def after(_: nn.Module, args: object, output: Tensor) -> Tensor | None:
        return change(output) if os.getpid() == process else None

    if on_input:
        return layer.register_forward_pre_hook(before, with_kwargs=True)
    return layer.register_forward_hook(after)


def mask_shape(h: Tensor, varying: Collection[int], shared: Collection[int]) -> tuple[int, ...]:
    """The shape of `h` in the dimensions that vary and are not shared, and 1 in the others."""
    return tuple(size if dim in varying and dim not in shared else 1 for dim, size in enumerate(h.shape))


def _channel_dim(layer: nn.Module, h: Tensor) -> int:
    return h.ndim - 1 - len(getattr(layer, "kernel_size", ()))


def draw_mask(shape: tuple[int, ...], drop_prob: float | Tensor, h: Tensor, *, on_cpu: bool) -> Tensor:
    """A mask of mean 1 for `h`. One that is drawn `on_cpu` is the same wherever `h` is."""
    with DisableTorchFunction():  # each mode would slow every one of these reads
        dtype = h.dtype
        device = h.device
        is_channels_last = h.ndim == 4 and h.stride(1) == 1
    if is_channels_last:  # lay the mask out as h is, or their product is slow
        shape = (shape[0], *shape[2:], shape[1])
    if isinstance(drop_prob, Tensor):
        mask = _relaxed_mask(shape, drop_prob).to(dtype)
    elif on_cpu:
        mask = scaled_mask(shape, drop_prob, dtype, CPU).to(device)
    else:
        mask = scaled_mask(shape, drop_prob, dtype, device)
    return mask.permute(0, 3, 1, 2) if is_channels_last else mask


def _relaxed_mask(shape: tuple[int, ...], drop_prob: Tensor) -> Tensor:
    logistic = torch.rand(shape, dtype=drop_prob.dtype, device=drop_prob.device).logit_(eps=1e-7)
    kept = torch.sigmoid((logistic - drop_prob.logit()) / _TEMPERATURE)
    return kept / (1 - drop_prob)
