"""Two costs of a convnet on a CPU that are not arithmetic, and how to avoid them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_TWO = (2, (2, 2), [2, 2])


class PoolingWithoutIndices(TorchFunctionMode):
    """Torch's max-pooling always records where each maximum was, which only a backward pass needs.

    For the usual 2 × 2 window, two element-wise maxima give the same values in a third of the time.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is F.max_pool2d
            and _halves(*args[1:], **kwargs)
            and not any(s % 2 for s in args[0].shape[-2:])
        ):
            h = torch.maximum(args[0][..., ::2, :], args[0][..., 1::2, :])
            return torch.maximum(h[..., ::2], h[..., 1::2])
        return func(*args, **(kwargs or {}))


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of large tensors, where it would unmap it and fault it in again.

    It keeps blocks up to the largest size that it has seen freed, to a limit of 32 MB. This block is
    never touched, so it costs nothing, here or under any other allocator.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _halves(kernel_size: Any, *, stride: Any, padding: Any, dilation: Any, **_: Any) -> bool:
    return kernel_size in _TWO and (stride or 2) in _TWO and padding == 0 and dilation == 1
