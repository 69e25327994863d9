"""The dropout that a network brings with it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, repeat
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.passes.borrowing import Borrowed
from pyrobcnn.passes.layers import DROPOUTS, traced
from pyrobcnn.passes.masks import draw_mask, mask_shape
from pyrobcnn.passes.modes import Function, Interceptor
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.survey import RowDims, Survey
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import DROPOUT_FUNCTIONS, DROPOUT_KERNELS, Stream, generators
from pyrobcnn.torch_internals import Dropout, RunningNorm

_RATE_POSITIONS: dict[Function, int] = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
_DROPPING_LAYERS = (nn.MultiheadAttention, nn.RNNBase, Dropout)


@dataclass(frozen=True)
class OwnDropout(Noise):
    """The network's own dropout, left on."""

    inner_dropout: bool = True
    shared: bool = False
    own_dropout = True

    def can_share(self, survey: Survey) -> bool:
        return None not in survey.dropout_rows


class DropoutSwitch(Interceptor):
    """Takes over a network's dropout, as modules or as functions, whatever mode the network is in."""

    functions = DROPOUT_FUNCTIONS.union(_RATE_POSITIONS)

    def __init__(self, noise: Noise, survey: Survey) -> None:
        super().__init__()
        self.is_on = noise.own_dropout
        self.in_attention = noise.inner_dropout
        self.is_joint = noise.is_joint
        self.shared: Iterator[RowDims] = (
            chain(survey.dropout_rows, repeat((0,))) if noise.shared else repeat(())
        )

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if function in _RATE_POSITIONS:
            return function(*self._with_draws(args, kwargs, _RATE_POSITIONS[function]), **kwargs)
        h = cast(Tensor, args[0])
        drop_prob = cast(float, kwargs["p"])
        shared = next(self.shared)
        if not self.is_on or drop_prob == 0:
            return h
        shape = mask_shape(h, _varying_dims(function, h.ndim), shared or ())
        return h * draw_mask(shape, drop_prob, h, on_cpu=self.is_joint)

    def _with_draws(self, args: Sequence[object], kwargs: Mapping[str, object], at: int) -> Sequence[object]:
        """Attention drops in place, which vmap allows only once the query has a dimension of draws."""
        if not (self.in_attention and args and (args[at] if len(args) > at else kwargs.get("dropout_p"))):
            return args
        query = cast(Tensor, args[0])
        return query + 0 * torch.rand((), dtype=query.dtype, device=query.device), *args[1:]


def _varying_dims(function: Function, ndim: int) -> range:
    """As in torch, dropout by channel takes an input with too few dimensions to have no batch."""
    if function is F.dropout:
        return range(ndim)
    return range(1 if (function, ndim) == (F.dropout1d, 2) or (function is F.dropout3d and ndim < 5) else 2)


def dropout_rates(net: nn.Module) -> list[float]:
    """Of the modules that drop."""
    layers = (m for m in net.modules() if isinstance(m, _DROPPING_LAYERS))
    return [float(getattr(layer, "p", 0) or getattr(layer, "dropout", 0)) for layer in layers]


def may_have_dropout(net: nn.Module) -> bool:
    """False only if it is plain, without running the network, that it has none."""
    if any(dropout_rates(net)):
        return True
    nodes = traced(net, training=True)
    return not nodes or any(node.target in DROPOUT_FUNCTIONS | DROPOUT_KERNELS for node in nodes)


def inner_dropout(network: Borrowed, x: Inputs) -> frozenset[str]:
    """The modules that drop something only in training mode, which `DropoutSwitch` cannot turn on."""
    training = [name for name, m in network.modules.items() if not isinstance(m, (RunningNorm, *DROPOUTS))]
    asleep = _Watcher(network, x, ())
    awake = _Watcher(network, x, training)
    return frozenset(awake.random_kernels | (awake.plain_dropouts - asleep.plain_dropouts))


class _Watcher(Interceptor):
    """Runs the network once, and notes which module is running at each dropout."""

    functions = DROPOUT_FUNCTIONS | DROPOUT_KERNELS

    def __init__(self, network: Borrowed, x: Inputs, training: Sequence[str]) -> None:
        super().__init__()
        self.plain_dropouts: set[str] = set()
        self.random_kernels: set[str] = set()
        self.running: list[str] = []
        self.device = rows.device(x)
        buffers = network.spare_buffers()
        with torch.no_grad(), Stream(0), ExitStack() as stack:
            for name, module in network.modules.items():
                stack.enter_context(
                    module.register_forward_pre_hook(lambda *_, n=name: self.running.append(n))
                )
                stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                network(rows.take(x, [0, 0]), buffers, training)

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if function in DROPOUT_FUNCTIONS:
            self.plain_dropouts.update(self.running[-1:] if kwargs["p"] else ())
            return args[0]
        before = self._random_state()
        result = function(*args, **kwargs)
        if not torch.equal(before, self._random_state()):
            self.random_kernels.add(self.running[-1])
        return result

    def _leave(self, *_: object) -> None:
        self.running.pop()

    def _random_state(self) -> Tensor:
        return generators(self.device)[-1].get_state()
