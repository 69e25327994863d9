"""Running one stochastic pass many times."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pyrobcnn.devices import is_out_of_memory

Weights = Mapping[str, Tensor]


def in_sequence(one_pass: Callable[[Weights], Tensor], stacked: Weights, num_draws: int) -> Tensor:
    """Stack `one_pass` over the draws. Each tensor of `stacked` has one draw per leading index."""
    return torch.stack([one_pass({name: w[t] for name, w in stacked.items()}) for t in range(num_draws)])


def in_parallel(
    one_pass: Callable[[Weights], Tensor], stacked: Weights, num_draws: int, *, warn: bool = True
) -> Tensor:
    """The same, vectorised.

    `vmap` gives a tensor a dimension of draws only once something random has touched it. So
    whatever a network computes before its first draw runs once, whatever its architecture.
    """
    if num_draws == 1:
        return in_sequence(one_pass, stacked, 1)
    vectorised = torch.vmap(lambda weights, _: one_pass(weights), randomness="different")
    try:
        with warnings.catch_warnings():  # where vmap loops over one operation, it is no slower than we are
            warnings.filterwarnings("ignore", "There is a performance drop")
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
