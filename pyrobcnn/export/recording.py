"""Recording what a function does to its inputs, as a graph of torch's basic operations.

Whatever does not depend on the inputs just runs, and enters the graph as a constant. So the draws of a
prediction are frozen into it, whichever guide made them.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, fx, nn

from pyrobcnn.export.stand_ins import STAND_INS
from pyrobcnn.passes.modes import Function, Interceptor
from pyrobcnn.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    num_writes,
    tree_leaves,
    tree_map_only,
    writes_in_place,
)

_READS_ONLY_SHAPE = frozenset(
    [
        *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")),
        *(f"new_{kind}" for kind in ("empty", "zeros", "ones", "full", "empty_strided")),
    ]
)
_BRANCHES = "it branches on the values of its input, or selects by them"


def recorded(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """A module from `inputs`, which `function` must read, to its results."""
    recorder = _Recorder(inputs)
    with torch.no_grad(), _StayingInTorch(recorder), recorder:
        results = function()
    recorder.graph.output([recorder.node(result) for result in results])
    recorder.graph.eliminate_dead_code()
    return fx.GraphModule(recorder.constants, recorder.graph).eval()


def refusal(reason: str) -> ValueError:
    """The error for a model that cannot be exported. `reason` is a clause that says why."""
    return ValueError(f"This model cannot be exported: {reason}. Serve it from Python, with pyrobcnn.load.")


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants = nn.Module()
        # Each entry holds its tensor, so that no other can take its id or its memory.
        self.varying = {id(x): (x, self.graph.placeholder(f"input_{at}")) for at, x in enumerate(inputs)}
        self.fixed: dict[Hashable, tuple[Tensor, fx.Node]] = {}
        self.overwritten: set[int] = set()  # the memory of constants that varying values were written into

    def node(self, tensor: Tensor) -> fx.Node:
        """The node that stands for a tensor. One that does not depend on the inputs becomes a constant."""
        if id(tensor) in self.varying:
            return self.varying[id(tensor)][1]
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, num_writes(tensor))
        if key not in self.fixed:
            name = f"constant_{len(self.fixed)}"
            self.constants.register_buffer(name, tensor.detach().clone())
            self.fixed[key] = tensor, self.graph.get_attr(name)
        return self.fixed[key][1]

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(id(t) not in self.varying and _memory(t) in self.overwritten for t in tensors):
            raise refusal("it writes into part of a tensor, where torch.cat would do")
        # GPyTorch asks whether two tensors are equal, to learn whether they are the same rows.
        if name in _READS_ONLY_SHAPE or name == "equal" or not any(id(t) in self.varying for t in tensors):
            return func(*args, **kwargs)
        if name in STAND_INS:
            with self:
                return STAND_INS[name](*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise refusal(f"it draws random numbers that depend on its input, in {name}")
        if torch.Tag.data_dependent_output in func.tags or self._selects(func, tensors[1:]):
            raise refusal(_BRANCHES)
        return self._record(func, args, kwargs)

    def _selects(self, func: OpOverload, indices: Sequence[Tensor]) -> bool:
        if func is torch.ops.aten.index.Tensor:
            return any(index.dtype == torch.bool and id(index) in self.varying for index in indices)
        return torch.Tag.dynamic_output_shape in func.tags

    def _record(self, func: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        nodes, named = tree_map_only(Tensor, self.node, (tuple(args), dict(kwargs)))
        if writes_in_place(func) and id(args[0]) not in self.varying:
            nodes = self.graph.call_function(torch.ops.aten.clone.default, nodes[:1]), *nodes[1:]
            self.overwritten.add(_memory(cast(Tensor, args[0])))
        result = func(*args, **kwargs)
        if _changes_nothing(func, args[0], result):  # translating takes milliseconds for each node
            node = nodes[0]
        else:
            node = self.graph.call_function(func, nodes, named)
        if isinstance(result, Tensor):
            self.varying[id(result)] = result, node
        elif isinstance(result, tuple | list):
            for at, part in enumerate(result):
                if isinstance(part, Tensor):
                    self.varying[id(part)] = part, self.graph.call_function(operator.getitem, (node, at))
        return result


class _StayingInTorch(Interceptor):
    functions = frozenset([Tensor.numpy, Tensor.tolist, Tensor.__array__])

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if id(args[0]) in self.recorder.varying:
            raise refusal("part of it is computed outside torch, as the calendar of a series is")
        return function(*args, **kwargs)


def _changes_nothing(func: OpOverload, source: object, result: object) -> bool:
    """Whether `result` is a view of all of `source`, just as it is."""
    if not (func.is_view and isinstance(source, Tensor) and isinstance(result, Tensor)):
        return False
    return result.dtype == source.dtype and (result.shape, result.stride()) == (source.shape, source.stride())


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
