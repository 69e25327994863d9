"""Finding out whether a network uses `torch.utils.checkpoint`."""

import inspect
import traceback
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from pyrobcnn import rows
from pyrobcnn.passes.borrowing import Borrowed
from pyrobcnn.passes.modes import Function
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream


def recomputes(network: Borrowed, x: Inputs) -> bool:
    """Whether a pass on rows like `x` does, in training mode or out of it, with gradients on."""
    two = rows.each(torch.clone, rows.take(x, [0, 0]))
    for training in ((), network.modules.keys() - network.running_norms.keys()):
        buffers = network.spare_buffers()
        try:
            with Stream(0), torch.enable_grad(), warnings.catch_warnings(action="ignore"), _Lookout():
                network(two, buffers, training)
        except Exception:  # the lookout's, or any that leaves the answer open
            return True
    return False


class _Lookout(TorchFunctionMode):
    """Stops the pass at the first operation that runs inside a checkpoint."""

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is recomputes.__code__:
                break
            if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                raise InterruptedError
        return func(*args, **(kwargs or {}))
