"""One pass in which each activation is its own mean, and a table beside the pass holds the rest."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.masks import Masks, hook
from pyrobcnn.passes.modes import Function
from pyrobcnn.passes.moments.rules import RULES, NoRuleError
from pyrobcnn.passes.moments.unsure import Unsure
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.outputs import as_rows, heads
from pyrobcnn.passes.survey import Survey
from pyrobcnn.seeding import DROPOUT_FUNCTIONS
from pyrobcnn.torch_internals import tree_leaves, tree_map_only


@dataclass
class Carried(Noise):
    """Stands in for a guide's `noise` and its weights' `variances`. After a pass, `result` describes f."""

    noise: Noise
    variances: Weights
    output: str | int | None  # which part of what the network returns
    result: Unsure = field(init=False)

    @contextmanager
    def applied(self, net: nn.Module, weights: Weights, survey: Survey, num_rows: int) -> Iterator[None]:
        carrier = _Carrier(net, self.noise.own_dropout)
        for name, variance in self.variances.items():
            carrier.note(Unsure(weights[name], variance))

        def finish(returned: object) -> None:
            f = as_rows(heads(returned, self.output)[0], num_rows)
            self.result = carrier.unsure(f).merged()

        with ExitStack() as stack:
            masks = self.noise
            if isinstance(masks, Masks):
                for name, rate in masks.drop_probs.items():
                    masked = partial(carrier.masked, drop_prob=float(rate), by_channel=masks.by_channel)
                    stack.enter_context(hook(net.get_submodule(name), masked, on_input=masks.on_input))
            stack.enter_context(hook(net, finish, on_input=False))
            with carrier:
                yield


class _Carrier(TorchFunctionMode):
    def __init__(self, net: nn.Module, own_dropout: bool) -> None:
        super().__init__()
        self.net = net
        self.own_dropout = own_dropout
        self.table = WeakIdKeyDictionary()

    def note(self, h: Unsure) -> Tensor:
        """Enter a distribution in the table, and return its mean, which stands for it in the pass."""
        self.table[h.mean] = h[1:]
        return h.mean

    def unsure(self, mean: Tensor) -> Unsure:
        """The distribution that a tensor stands for. One that is not in the table has no variance."""
        return Unsure(mean, *self.table.get(mean, ()))

    def masked(self, h: Tensor, drop_prob: float, by_channel: bool) -> Tensor:
        """Mask `h` by way of this mode, which is off while it works."""
        return handle_torch_function(self._masked, (h,), h, drop_prob, by_channel)

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in DROPOUT_FUNCTIONS:
            rate = cast(float, kwargs["p"]) * self.own_dropout
            return self._masked(cast(Tensor, args[0]), rate, func is not F.dropout) if rate else args[0]
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if func == self._masked or not any(tensor in self.table for tensor in tensors):
            return func(*args, **kwargs)
        if func not in RULES:
            result = func(*args, **kwargs)
            if func is Tensor.__setitem__ or any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
                raise self._refusal(func)
            return result  # a shape, say
        described, named = tree_map_only(Tensor, self._described, (args, kwargs))
        try:
            found = RULES[func](func, *described, **named)
        except NoRuleError as error:
            raise self._refusal(func, str(error)) from error
        except TypeError as error:  # for an argument that the rule lacks
            raise self._refusal(func) from error
        if kwargs.get("inplace") or func is Tensor.add_:
            found = found._replace(mean=cast(Tensor, args[0]).copy_(found.mean))
        return self.note(found)

    def _described(self, tensor: Tensor) -> Unsure | Tensor:
        return self.unsure(tensor) if tensor in self.table else tensor

    def _masked(self, h: Tensor, drop_prob: float, by_channel: bool) -> Tensor:
        masked = self.unsure(h).masked(drop_prob, by_channel and h.ndim > 2)
        return self.note(masked._replace(mean=h.view_as(h)))  # a new tensor, for an entry of its own

    def _refusal(self, func: Function, detail: str = "") -> ValueError:
        names = {id(module): name for name, module in self.net.named_modules()}
        frame = inspect.currentframe()
        while frame is not None and id(frame.f_locals.get("self")) not in names:
            frame = frame.f_back
        layer = "" if frame is None else names[id(frame.f_locals["self"])]
        place = f"the layer {layer!r}" if layer else "the network's forward"
        return ValueError(
            f"predict_by_moments has no rule for {getattr(func, '__name__', func)}{detail} "
            f"as {place} calls it, in a {type(self.net.get_submodule(layer)).__name__}. "
            "Use predict, or keep the noise after that layer."
        )
