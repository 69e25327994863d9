"""Running one stochastic pass many times."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from pyrobcnn.devices import is_out_of_memory
from pyrobcnn.locks import Shared

Weights = Mapping[str, Tensor]
Pass = Callable[[Weights], tuple[Tensor, ...]]


@contextmanager
def _quiet_about_loops() -> Iterator[None]:
    """Where `vmap` has to loop over one operation, it is no slower than a loop of ours."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


_QUIET_ABOUT_LOOPS = Shared(_quiet_about_loops)


def in_sequence(one_pass: Pass, stacked: Weights, num_draws: int) -> tuple[Tensor, ...]:
    """Stack each of the results of `one_pass` over the draws. `stacked` has weights as [T, ...]."""
    results = [one_pass({name: weight[t] for name, weight in stacked.items()}) for t in range(num_draws)]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def in_parallel(one_pass: Pass, stacked: Weights, num_draws: int, *, warn: bool = True) -> tuple[Tensor, ...]:
    """The same, vectorised.

    `vmap` gives a tensor a dimension of draws only once something random has touched it. So
    whatever a network computes before its first draw runs once, whatever its architecture.
    """
    if num_draws == 1:
        return in_sequence(one_pass, stacked, 1)
    vectorised = torch.vmap(lambda weights, _: one_pass(weights), randomness="different")
    try:
        with _QUIET_ABOUT_LOOPS:
            return vectorised(dict(stacked), torch.empty(num_draws, device="cpu"))
    except (RuntimeError, TypeError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        draws = in_sequence(one_pass, stacked, num_draws)  # a real fault raises again here
        if warn:
            reason = str(error).splitlines()[0][:120]
            warnings.warn(
                f"torch.vmap cannot run this network, so draws run one by one: {reason}", stacklevel=2
            )
        return draws
