"""Looking beneath `torch.vmap`, which has no public way to do so."""

from collections.abc import Callable

from torch import Tensor
from torch._C import _functorch


def is_common_to_draws(h: Tensor) -> bool:
    """Whether `vmap` is running many draws, and no noise has touched `h` yet."""
    return _functorch.maybe_current_level() is not None and not _functorch.is_batchedtensor(h)


def beneath_vmap(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply it with the draws as a leading dimension, for operations that `vmap` lacks."""
    if not _functorch.is_batchedtensor(tensor):
        return function(tensor)
    whole = _functorch.get_unwrapped(tensor).movedim(_functorch.maybe_get_bdim(tensor), 0)
    return _functorch._add_batch_dim(beneath_vmap(function, whole), 0, _functorch.maybe_get_level(tensor))


def first_draw(tensor: Tensor) -> Tensor:
    """Of a tensor that has outlived its `vmap`. Any other is returned as it is."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor).select(_functorch.maybe_get_bdim(tensor), 0)
    return tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether no transform of `torch.func` has hold of it."""
    return not _functorch.is_functorch_wrapped_tensor(tensor)
