"""One watched pass of a network, with its dropout off."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobcnn import rows
from pyrobcnn.passes.borrowing import Borrowed
from pyrobcnn.passes.layers import CONVOLUTIONS, affine_layers
from pyrobcnn.passes.modes import Function
from pyrobcnn.passes.outputs import as_rows, heads
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import DROPOUT_FUNCTIONS
from pyrobcnn.torch_internals import is_view, num_writes

DROPOUT = "<dropout>"
_SQUASHES: dict[Function, str] = {
    **dict.fromkeys((F.softmax, torch.softmax, Tensor.softmax), "<softmax>"),
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid, torch.special.expit), "<sigmoid>"),
}


class Call(NamedTuple):
    """One call of a layer, or of dropout."""

    name: str  # of a conv or dense layer, or DROPOUT
    input: torch.Size
    output: torch.Size


class Product(NamedTuple):
    """A dense or conv operation on parameters of the network."""

    is_dense: bool
    input: torch.Size
    weight: str
    bias: str | None


class Trial(TorchFunctionMode):
    """Runs the network on `x` in evaluation mode when it is built, and keeps what it saw."""

    def __init__(self, network: Borrowed, x: Inputs, output: str | int | None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.products: list[Product] = []
        self.uses: Counter[str] = Counter()  # of each parameter
        self.strays: set[int] = set()  # the parameters that were not read through their module
        self.vector_norms: set[str] = set()  # those that see one value a channel from each row
        self.unread: dict[int, Tensor] = {}  # the results of in-place dropout that nothing has read
        self._makers: dict[int, tuple[Tensor, str]] = {}  # what made a tensor that may be the output
        self._num_rows = rows.count(x)

        stand_ins = {name: p.detach() for name, p in network.net.named_parameters()}
        self._names = {id(tensor): name for name, tensor in stand_ins.items()}
        own = rows.each(torch.clone, x)
        with torch.no_grad(), ExitStack() as stack:
            for name, layer in affine_layers(network.net).items():
                stack.enter_context(layer.register_forward_hook(self._layer_hook(name), with_kwargs=True))
            for name, norm in network.running_norms.items():
                stack.enter_context(norm.register_forward_hook(self._norm_hook(name)))
            with self:
                result = heads(network(own, stand_ins), output)[0]
        self.unread.pop(id(result), None)
        self.ending = self._makers.get(id(result), (None, None))[1]  # a layer's name, or a squash's
        self.overwrites_input = any(map(num_writes, rows.tensors(own)))
        self.output = as_rows(result, self._num_rows)

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = self._dropout(args[0], kwargs) if func in DROPOUT_FUNCTIONS else func(*args, **kwargs)
        if not isinstance(result, Tensor) and next(_tensors(result), None) is None:
            return result  # reading a shape is no use
        for tensor in _tensors([*args, *kwargs.values()]):
            self._note_use(tensor)
        if func is F.linear or func in CONVOLUTIONS:
            self._note_product(func is F.linear, args, kwargs)
        elif func in _SQUASHES:
            self._makers[id(result)] = cast(Tensor, result), _SQUASHES[func]
        elif args and id(args[0]) in self._makers and _is_reshaped(result, args[0]):
            self._makers[id(result)] = cast(Tensor, result), self._makers[id(args[0])][1]
        return result

    def _dropout(self, h: object, kwargs: Mapping[str, object]) -> Tensor:
        h = cast(Tensor, h)
        self.calls.append(Call(DROPOUT, h.shape, h.shape))
        result = h.view_as(h)
        if kwargs["inplace"] and kwargs["p"]:
            self.unread[id(result)] = result
        return result

    def _note_use(self, tensor: Tensor) -> None:
        self.unread.pop(id(tensor), None)
        if id(tensor) in self._names:
            self.uses[self._names[id(tensor)]] += 1
        elif isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            self.strays.add(id(tensor))

    def _note_product(self, is_dense: bool, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if not kwargs and len(args) > 2 and id(args[1]) in self._names:
            h = cast(Tensor, args[0])
            weight = cast(Tensor, args[1])
            if h.ndim == weight.ndim and len(h) == self._num_rows:
                names = self._names[id(weight)], self._names.get(id(args[2]))
                self.products.append(Product(is_dense, h.shape, *names))

    def _layer_hook(self, name: str) -> Callable[..., None]:
        def note(_: nn.Module, args: Sequence[Tensor], kwargs: Mapping[str, Tensor], output: Tensor) -> None:
            self.calls.append(Call(name, [*args, *kwargs.values()][0].shape, output.shape))
            self._makers[id(output)] = output, name

        return note

    def _norm_hook(self, name: str) -> Callable[..., None]:
        def note(_: nn.Module, args: object, output: Tensor) -> None:
            if output.shape[2:].numel() == 1 and len(output) == self._num_rows:
                self.vector_norms.add(name)

        return note


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _is_reshaped(result: object, source: object) -> bool:
    """Whether `result` holds the same values, as after `squeeze`."""
    if not isinstance(result, Tensor) or not isinstance(source, Tensor) or result is source:
        return False
    return is_view(result) and result.numel() == source.numel()
