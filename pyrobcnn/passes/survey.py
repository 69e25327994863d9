"""What one trial pass shows about a network."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pyrobcnn.passes.layers import DROPOUT_FUNCTIONS, affine_layers

DROPOUT = "<dropout>"


@dataclass(frozen=True)
class Survey:
    num_outputs: int
    calls: list[tuple[str, int]]  # each layer or DROPOUT as it ran, with its widest tensor's size per row
    used_once: frozenset[str]  # the parameters that exactly one operation read
    on_vectors: list[str]  # the layers whose input was one vector a row
    channels_last: bool  # whether images may take that faster layout; `.view` refuses it
    ends_in_softmax: bool

    @property
    def has_dropout(self) -> bool:
        return any(name == DROPOUT for name, _ in self.calls)


def to_channels_last(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also marks a one-channel image, so that convolutions keep the layout."""
    return x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)


def as_rows(output: object, num_rows: int) -> Tensor:
    """A network's output as [N, D]."""
    if not isinstance(output, Tensor):
        raise ValueError(
            f"The network returns a {type(output).__name__}. Wrap it in a module that returns one tensor."
        )
    if num_rows == 1 and output.ndim < 2:  # the network squeezed the batch away
        return output.reshape(1, -1)
    if output.shape[:1] != (num_rows,) or any(size != 1 for size in output.shape[2:]):
        raise ValueError(
            f"The network returns shape {list(output.shape)} for {num_rows} rows. "
            "It must return [rows] or [rows, outputs]."
        )
    return output.reshape(num_rows, -1)


def survey(net: nn.Module, x: Tensor) -> Survey:
    """Run `net`, which must be in evaluation mode, on two copies of the first row of `x`."""
    x = torch.cat([x[:1], x[:1]]).detach()
    watcher = _Watcher(net)
    with torch.no_grad(), ExitStack() as stack:
        for name, layer in affine_layers(net).items():
            stack.enter_context(layer.register_forward_hook(watcher.hook(name)))
        try:
            with watcher:
                output = net(x.clone())
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise ValueError(
                f"The network cannot take rows of shape {list(x.shape[1:])} and type {x.dtype}. "
                f"Reshape or convert x, or build the network for it. Torch says: {error}"
            ) from error
    used_once = frozenset(name for name, uses in watcher.uses.items() if uses == 1)
    num_outputs = as_rows(output, 2).shape[1]
    channels_last, ends_in_softmax = _takes_channels_last(net, x), output is watcher.softmaxed
    return Survey(num_outputs, watcher.calls, used_once, watcher.on_vectors, channels_last, ends_in_softmax)


def _takes_channels_last(net: nn.Module, x: Tensor) -> bool:
    if x.ndim != 4 or not any(isinstance(m, nn.Conv2d) for m in net.modules()):
        return False
    try:
        with torch.no_grad(), _Watcher(net):
            net(to_channels_last(x))
    except RuntimeError:
        return False
    return True


class _Watcher(TorchFunctionMode):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.names = {id(p): name for name, p in net.named_parameters()}
        self.uses: Counter[str] = Counter()
        self.calls: list[tuple[str, int]] = []
        self.on_vectors: list[str] = []
        self.softmaxed: Tensor | None = None

    def hook(self, name: str) -> Callable[..., None]:
        def note(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
            self.calls.append((name, max(t.numel() for t in (*args[:1], output)) // 2))
            if output.shape[:-1] == (2,):
                self.on_vectors.append(name)

        return note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DROPOUT_FUNCTIONS:
            self.calls.append((DROPOUT, args[0].numel() // 2))
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func in (F.softmax, torch.softmax, Tensor.softmax):
            self.softmaxed = result
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # reading a shape is no use
            self.uses.update(self.names[id(a)] for a in tree_leaves((args, kwargs)) if id(a) in self.names)
        return result
