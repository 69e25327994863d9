"""Standing in for some of torch's functions while a network runs."""

from collections.abc import Callable, Mapping, Sequence

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode

Function = Callable[..., object]


class Interceptor(TorchFunctionMode):
    """Sends each call of one of `functions` to `intercept`."""

    functions: frozenset[Function]

    def intercept(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func in self.functions:
            return self.intercept(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def is_recording() -> bool:
    """Whether something, such as `export`, watches torch's basic operations. It needs the plain ones."""
    return _get_current_dispatch_mode() is not None
