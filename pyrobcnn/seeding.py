"""Seeded randomness that belongs to one thread, and leaves torch's global generators as they were."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Self, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from pyrobcnn.devices import CPU
from pyrobcnn.locks import Lock
from pyrobcnn.torch_internals import SAMPLERS, tree_leaves, tree_map_only

Function = Callable[..., object]
Item = TypeVar("Item")

_FILLS: frozenset[Function] = frozenset(
    [
        *(Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.exponential_, Tensor.random_),
        *(Tensor.cauchy_, Tensor.log_normal_, Tensor.geometric_),
    ]
)
_TAKE_A_GENERATOR: frozenset[Function] = _FILLS.union(
    (torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.binomial, torch.poisson),
    (torch.bernoulli, Tensor.bernoulli, torch.multinomial, Tensor.multinomial, *SAMPLERS),
    (nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_),
)
_BY_SHAPE: dict[Function, Function] = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}
# These draw from the global generator, if they are given a rate above 0.
DROPOUT_FUNCTIONS: frozenset[Function] = frozenset([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d])
DROPOUT_KERNELS: frozenset[Function] = frozenset(
    [
        *(F.scaled_dot_product_attention, F.multi_head_attention_forward),
        *(F.alpha_dropout, F.feature_alpha_dropout, torch.dropout, torch.dropout_),
        *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    ]
)
_ALWAYS_GLOBAL: frozenset[Function] = frozenset(
    [torch.randint_like, F.rrelu, F.gumbel_softmax, F.fractional_max_pool2d, F.fractional_max_pool3d]
)
_RANDOM = _TAKE_A_GENERATOR.union(_BY_SHAPE, DROPOUT_FUNCTIONS, DROPOUT_KERNELS, _ALWAYS_GLOBAL)
_GLOBAL_GENERATORS = Lock()


class Stream(TorchFunctionMode):
    """Within `with stream:`, torch's random functions draw from this stream, in this thread alone.

    It gives the numbers that the global generators would after `torch.manual_seed(seed)`. Entering it again
    carries on from where it stopped.

    Args:
        seed: Where it starts.
        portable: Have the CPU make all the numbers, so that they are the same on every device.
    """

    def __init__(self, seed: int, *, portable: bool = False) -> None:
        super().__init__()
        self._seed = seed
        self._portable = portable
        self._generators: dict[torch.device, torch.Generator] = {}
        self._loans_on_entry = 0

    def __enter__(self) -> Self:
        self._loans_on_entry = _GLOBAL_GENERATORS.depth_here
        return super().__enter__()

    def reseed(self, seed: int) -> None:
        """Start again from `seed`."""
        self._seed = seed
        for generator in self._generators.values():
            generator.manual_seed(seed)

    @contextmanager
    def lent(self, device: torch.device = CPU) -> Iterator[None]:
        """Put the stream into the global generators for a while, for code that can use no others."""
        with _GLOBAL_GENERATORS:
            pairs = list(zip(_global_generators(device), self._generators_for(device), strict=False))
            _exchange_states(pairs)
            try:
                yield
            finally:
                _exchange_states(pairs)

    def reading(self, items: Iterator[Item]) -> Iterator[Item]:
        """Lend the stream while each item is made. A user's Dataset may seed or copy the global generator."""
        while True:
            with self.lent():
                taken = list(islice(items, 1))
            if not taken:
                return
            yield taken[0]

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func not in _RANDOM and func is not generators:
            return func(*args, **kwargs)
        if _GLOBAL_GENERATORS.depth_here > self._loans_on_entry:  # a stream has since been lent
            return func(*args, **kwargs)
        if func is generators:
            return self._generators_for(cast(torch.device, args[0]))
        if func in _BY_SHAPE:
            like = cast(Tensor, args[0])
            options = {"dtype": like.dtype, "device": like.device} | dict(kwargs)
            options.pop("memory_format", None)
            return self._draw(_BY_SHAPE[func], (like.shape,), options)
        if func in _TAKE_A_GENERATOR or func in _ALWAYS_GLOBAL or _has_a_rate(args, kwargs):
            return self._draw(func, args, kwargs)
        return func(*args, **kwargs)

    def _draw(self, func: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        device = _device_of(args, kwargs)
        if self._portable and device.type != "cpu":
            return self._draw_on_cpu(func, args, kwargs, device)
        if func not in _TAKE_A_GENERATOR:
            with self.lent(device):
                return func(*args, **kwargs)
        generator = kwargs.get("generator") or self._generators_for(device)[-1]
        return func(*args, **{**kwargs, "generator": generator})

    def _draw_on_cpu(
        self, func: Function, args: Sequence[object], kwargs: Mapping[str, object], device: torch.device
    ) -> object:
        target = cast(Tensor, args[0]) if func in _FILLS else None
        if target is not None:
            args = (torch.empty_like(target, device=CPU), *args[1:])
        args, options = tree_map_only(Tensor, Tensor.cpu, (args, dict(kwargs)))
        if "device" in options:
            options["device"] = CPU
        result = self._draw(func, args, options)
        if target is not None:
            return target.copy_(cast(Tensor, result))
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), result)

    def _generators_for(self, device: torch.device) -> list[torch.Generator]:
        """The CPU's, and then any that the device has."""
        places = [CPU] if self._portable or device.type != "cuda" else [CPU, _numbered(device)]
        for place in places:
            if place not in self._generators:
                self._generators[place] = torch.Generator(place).manual_seed(self._seed)
        return [self._generators[place] for place in places]


def derive(*parts: int | str) -> int:
    """A seed for one purpose, such as `derive(seed, "step", 12)`, unrelated to its neighbours."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def fresh_seed() -> int:
    """A seed from the current stream or else from torch's own, so that `torch.manual_seed` repeats it."""
    generator = generators(CPU)[0]
    with _GLOBAL_GENERATORS if generator is torch.default_generator else nullcontext():
        return int(torch.randint(2**31, (), generator=generator, device=CPU))


def generators(device: torch.device) -> list[torch.Generator]:
    """What this thread now draws from, on the CPU and on `device`: a stream's generators, or torch's own."""
    if has_torch_function((device,)):
        return handle_torch_function(generators, (device,), device)
    return _global_generators(device)


@contextmanager
def rewound(device: torch.device) -> Iterator[None]:
    """Put the current generators back after a block, so that what follows meets the same numbers."""
    states = [(generator, generator.get_state()) for generator in generators(device)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _global_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[_numbered(device).index]]


def _numbered(gpu: torch.device) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if gpu.index is None else gpu


def _exchange_states(pairs: Sequence[tuple[torch.Generator, torch.Generator]]) -> None:
    for first, second in pairs:
        state = first.get_state()
        first.set_state(second.get_state())
        second.set_state(state)


def _device_of(args: Sequence[object], kwargs: Mapping[str, object]) -> torch.device:
    """Where a random function's result will be."""
    if (named := kwargs.get("device")) is not None:
        return torch.device(cast(str, named))
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    return next((tensor.device for tensor in tensors), torch.get_default_device())


def _has_a_rate(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    return any(isinstance(value, float) and 0 < value < 1 for value in (*args, *kwargs.values()))
