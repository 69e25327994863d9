"""Every private name of torch that pyrobcnn uses. Each one's test fails if a new torch changes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Self, cast

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._C import DisableTorchFunction, _functorch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["DisableTorchFunction", "OpOverload", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

Conversion = Callable[[Tensor], Tensor]
TensorStore = dict[str, Tensor | None]

RunningNorm = nn.modules.batchnorm._NormBase  # BatchNorm and InstanceNorm
BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
SAMPLERS = (torch._standard_gamma, torch._sample_dirichlet)  # that torch's distributions call


class Converting(nn.Module):
    """A module that has a say in what `.to`, `.half` and the like do to its tensors."""

    def conversion(self, convert: Conversion) -> Conversion:
        """What to apply to each tensor, where torch would apply `convert`."""
        return convert

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        return super()._apply(self.conversion(fn), recurse)


def tensor_stores(module: nn.Module) -> tuple[TensorStore, TensorStore]:
    """The dictionaries of a module's own parameters and buffers, which take any tensor in their place."""
    return cast(TensorStore, module._parameters), module._buffers


def with_children(module: nn.Module, children: dict[str, nn.Module]) -> dict[str, object]:
    """The attributes of `module`, as `vars` gives them, with other submodules."""
    return vars(module) | {"_modules": children}


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped in this one, if it did."""
    return dict(module.named_children()).get("_orig_mod")


def num_writes(tensor: Tensor) -> int:
    """How often the tensor's memory has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    """Whether the tensor shares the memory of one that it was made from."""
    return tensor._base is not None


def writes_in_place(operation: OpOverload) -> bool:
    """Whether one of torch's basic operations changes an argument."""
    return operation._schema.is_mutable


def is_recording() -> bool:
    """Whether something, such as `export`, watches torch's basic operations. It needs the plain ones."""
    return _get_current_dispatch_mode() is not None


def norms(tensors: Sequence[Tensor], order: float = 2) -> Sequence[Tensor]:
    """The norm of each tensor, in one call."""
    return torch._foreach_norm(list(tensors), order)


def add_each(targets: Sequence[Tensor], values: Sequence[Tensor], factor: float) -> None:
    """Add `factor` times each of `values` to its target, in one call."""
    torch._foreach_add_(list(targets), list(values), alpha=factor)


def beneath_vmap(function: Conversion, tensor: Tensor) -> Tensor:
    """Apply `function` with the draws as a leading dimension, for operations that `vmap` lacks."""
    if not _functorch.is_batchedtensor(tensor):
        return function(tensor)
    whole = _functorch.get_unwrapped(tensor).movedim(_functorch.maybe_get_bdim(tensor), 0)
    return _functorch._add_batch_dim(beneath_vmap(function, whole), 0, _functorch.maybe_get_level(tensor))


def first_draw(tensor: Tensor) -> Tensor:
    """Of a tensor that has outlived its `vmap`. Any other is returned as it is."""
    if not _functorch.is_batchedtensor(tensor):
        return tensor
    return first_draw(_functorch.get_unwrapped(tensor)).select(_functorch.maybe_get_bdim(tensor), 0)


@contextmanager
def plain_checkpoints() -> Iterator[None]:
    """Make both kinds of `torch.utils.checkpoint` plain calls, in the whole process. Torch has no switch."""
    plain = {
        "CheckpointFunction": SimpleNamespace(apply=lambda function, _, *args: function(*args)),
        "_checkpoint_hook": nullcontext,
    }
    names = vars(torch.utils.checkpoint)
    originals = {name: names[name] for name in plain}
    names.update(plain)
    try:
        yield
    finally:
        names.update(originals)
