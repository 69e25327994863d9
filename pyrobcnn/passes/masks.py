"""Masks on the inputs and outputs of layers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pyrobcnn.passes.bits import scaled_mask
from pyrobcnn.passes.cpu import Pooled, masked_and_pooled
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.survey import Survey
from pyrobcnn.passes.vectorised import is_common_to_draws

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

    def pooled_at_once(self, survey: Survey) -> Collection[str]:
        if not survey.channels_last or self.on_input or self.is_joint or self.by_channel:
            return ()
        return survey.halved & {
            name for name, p in self.drop_probs.items() if isinstance(p, float) and p == 0.5
        }

    def _attach(self, name: str, layer: nn.Module, survey: Survey) -> RemovableHandle:
        drop_prob, once = self.drop_probs[name], sum(called == name for called, _ in survey.calls) == 1
        row_dims = survey.layer_rows.get((name, self.on_input), (0,)) or ()
        drawn: dict[tuple[int, ...], Tensor] = {}  # a layer called twice in a pass keeps its draw

        can_choose = name in self.pooled_at_once(survey)

        def masked(h: Tensor) -> Tensor | Pooled:
            varying = [*row_dims, _channel_dim(layer, h)] if self.by_channel else range(h.ndim)
            shape = mask_shape(h, varying, row_dims if self.shared else ())
            if once and shape == h.shape and not torch.is_grad_enabled():
                if can_choose and h.ndim == 4 and h.is_cpu and is_common_to_draws(h):
                    return masked_and_pooled(h)
                return draw_mask(shape, drop_prob, h, on_cpu=self.is_joint).mul_(h)  # no other use for it
            if shape not in drawn:
                drawn[shape] = draw_mask(shape, drop_prob, h, on_cpu=self.is_joint)
            return h * drawn[shape]

        return hook(layer, masked, on_input=self.on_input)


def hook(layer: nn.Module, change: Callable[[Tensor], object], *, on_input: bool) -> RemovableHandle:
    """Have `change` replace the layer's input, or its output."""

    def before(
        _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        if args:
            return (change(args[0]), *args[1:]), {**kwargs}
        return args, kwargs | {key: change(h) for key, h in list(kwargs.items())[:1]}

    if on_input:
        return layer.register_forward_pre_hook(before, with_kwargs=True)
    return layer.register_forward_hook(lambda _, args, output: change(output))


def mask_shape(h: Tensor, varying: Collection[int], shared: Collection[int]) -> tuple[int, ...]:
    """The shape of `h` in the dimensions that vary and are not shared, and 1 in the others."""
    return tuple(size if dim in varying and dim not in shared else 1 for dim, size in enumerate(h.shape))


def _channel_dim(layer: nn.Module, h: Tensor) -> int:
    return h.ndim - 1 - len(getattr(layer, "kernel_size", ()))


def draw_mask(shape: tuple[int, ...], drop_prob: float | Tensor, h: Tensor, *, on_cpu: bool) -> Tensor:
    """A mask of mean 1 for `h`. One that is drawn `on_cpu` is the same wherever `h` is."""
    with torch._C.DisableTorchFunction():  # no mode has work to do here, and each would slow every call
        like = torch.empty(0, dtype=h.dtype, device="cpu") if on_cpu else h
        if h.ndim == 4 and h.stride(1) == 1:  # lay the mask out as h is, or their product is slow
            rows, channels, height, width = shape
            mask = _draw_dense((rows, height, width, channels), drop_prob, like).permute(0, 3, 1, 2)
        else:
            mask = _draw_dense(shape, drop_prob, like)
        return mask.to(h.device)


def _draw_dense(shape: tuple[int, ...], drop_prob: float | Tensor, h: Tensor) -> Tensor:
    if not isinstance(drop_prob, Tensor):
        return scaled_mask(shape, drop_prob, h)
    logistic = torch.rand(shape, dtype=drop_prob.dtype, device=h.device).logit_(eps=1e-7)
    kept = torch.sigmoid((logistic - drop_prob.logit()) / _TEMPERATURE)
    return (kept / (1 - drop_prob)).to(h.dtype)
