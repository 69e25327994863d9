"""One call of a user's network, on other weights and in other modes than its own."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from pyrobcnn import rows
from pyrobcnn.locks import Lock, Shared
from pyrobcnn.passes.draws import Weights
from pyrobcnn.rows import Inputs
from pyrobcnn.torch_internals import RunningNorm, TensorStore, plain_checkpoints, tensor_stores


@contextmanager
def _cudnn_off() -> Iterator[None]:
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


_PLAIN_CHECKPOINTS = Shared(plain_checkpoints)
_WITHOUT_CUDNN = Shared(_cudnn_off)


class Borrowed:
    """A network whose calls take their weights as an argument. It reads the network's structure once.

    This is what `torch.func.functional_call` does, in a fraction of the time. Tied weights stay tied.

    Args:
        net: The network.
        lock: Held during each call, since another thread would see the weights that the call was given.

    Attributes:
        modules: Each of its modules, by name.
        running_norms: Those that keep running statistics.
        recurrent: The recurrent layers and cells.
        recomputes: Whether it uses `torch.utils.checkpoint`, which a call then turns off. That would run
            layers again in the backward pass, when the sampled weights and the masks are gone.
    """

    def __init__(self, net: nn.Module, lock: Lock) -> None:
        self.net = net
        self.lock = lock
        self.modules = dict(net.named_modules())
        self.running_norms = {name: m for name, m in self.modules.items() if isinstance(m, RunningNorm)}
        self.recurrent = [m for m in self.modules.values() if isinstance(m, nn.RNNBase | nn.RNNCellBase)]
        self.recomputes = False
        self._slots = _slots(self.modules)

    def __call__(self, x: Inputs, weights: Weights, training: Collection[str] = ()) -> object:
        """Run the network.

        Args:
            x: Its input. A tuple is passed in order, and a dict as keywords.
            weights: What takes the place of some of its parameters and buffers, by name.
            training: The names of the modules that are in training mode. The others are in evaluation mode.

        Returns:
            What the network does.
        """
        with self.lock, ExitStack() as stack:
            self._lend(stack, weights, training)
            if self.recomputes:
                stack.enter_context(_PLAIN_CHECKPOINTS)
            if self.recurrent and rows.device(x).type != "cpu":
                self._avoid_cudnn(stack)
            if isinstance(x, dict):
                return self.net(**x)
            return self.net(*x) if isinstance(x, tuple) else self.net(x)

    def spare_buffers(self) -> Weights:
        """Copies of its buffers, for a trial call in training mode, which would move the real ones."""
        return {name: buffer.clone() for name, buffer in self.net.named_buffers()}

    def _lend(self, stack: ExitStack, weights: Weights, training: Collection[str]) -> None:
        changes: list[tuple[dict, str, object]] = [
            (store, key, weight) for name, weight in weights.items() for store, key in self._slots[name]
        ]
        for name, module in self.modules.items():
            if module.training != (name in training):
                changes.append((vars(module), "training", not module.training))
        originals = [(store, key, store[key]) for store, key, _ in changes]
        self.lock.undo.append(partial(_assign, originals))
        stack.callback(self.lock.undo.pop)
        stack.callback(_assign, originals)
        _assign(changes)

    def _avoid_cudnn(self, stack: ExitStack) -> None:
        """Have recurrent layers run on torch's own kernels, which behave as a CPU's do.

        cuDNN's refuse a backward pass in evaluation mode, keep their dropout's random state to themselves,
        and repack the sampled weights in place.
        """
        within_layer = stack.enter_context(ExitStack())
        for layer in self.recurrent:
            stack.enter_context(
                layer.register_forward_pre_hook(lambda *_: within_layer.enter_context(_WITHOUT_CUDNN))
            )
            stack.enter_context(layer.register_forward_hook(lambda *_: within_layer.close()))


def _slots(modules: dict[str, nn.Module]) -> dict[str, list[tuple[TensorStore, str]]]:
    """For the name of each parameter and buffer, every place that holds that tensor."""
    places = defaultdict(list)
    names = {}
    for prefix, module in modules.items():
        for store in tensor_stores(module):
            for key, tensor in store.items():
                if tensor is not None:
                    places[id(tensor)].append((store, key))
                    names[f"{prefix}.{key}" if prefix else key] = id(tensor)
    return {name: places[identity] for name, identity in names.items()}


def _assign(changes: list[tuple[dict, str, object]]) -> None:
    for store, key, value in changes:
        store[key] = value
