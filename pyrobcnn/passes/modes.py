"""Standing in for some of torch's functions while a network runs."""

from collections.abc import Mapping, Sequence

from torch.overrides import TorchFunctionMode

from pyrobcnn.seeding import Function as Function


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
