"""Targets that are probably mistakes: neither the tail of the others nor the inputs can explain them."""

from typing import NamedTuple

import scipy
import torch
from torch import Tensor

_FEWEST_ROWS = 10
_MOST_SHARE = 0.02  # of the rows, that can be wild
_LEAST_GAP = 15.0  # times as far from the median as any other target
_TAIL_ROWS = 50  # that the tail index is estimated from
_SUSPECT_LEVEL = 0.05  # the chance that a table with a Pareto tail has a suspect
_MISTAKE_LEVEL = 0.005  # and that it loses a row
_INPUT_GAP = 2.0  # times as far from an input's median as any ordinary row
_INPUT_LEVEL = 0.05  # the chance that mistakes in random rows seem to be neighbours
_MOST_MISTAKES = 4  # different values, beyond which they are a tail of their own


class Wild(NamedTuple):
    """The rows whose targets lie far from all the others, though no input marks them out.

    Attributes:
        suspects: Whether each row is worth a look, [N].
        mistakes: Whether it is also beyond doubt, and so safe to leave out, [N].
    """

    suspects: Tensor
    mistakes: Tensor


def wild_rows(x: Tensor, y: Tensor) -> Wild:
    """Find the targets that neither the tail of the others nor the inputs can explain.

    Many different wild values are a rare kind of case, and a model without them would miss much of the total.
    So they are only suspects. One value that repeats, such as the code 99999, counts once.

    Args:
        x: The inputs, [N, Q].
        y: The targets, [N, D].

    Returns:
        The suspects, and the mistakes among them.
    """
    suspects = torch.zeros(len(y), dtype=torch.bool)
    mistakes = torch.zeros(len(y), dtype=torch.bool)
    if len(y) < _FEWEST_ROWS:
        return Wild(suspects, mistakes)
    for column in y.T:
        p_values = _tail_p_values(column)
        far = p_values < _SUSPECT_LEVEL
        if not far.any():
            continue
        explained = _has_extreme_input(x, far) | _has_far_neighbours(x, far)
        suspects |= far & ~explained
        certain = (p_values < _MISTAKE_LEVEL) & ~explained
        if len(column[certain].unique()) <= _MOST_MISTAKES:
            mistakes |= certain
    return Wild(suspects, mistakes)


def _tail_p_values(y: Tensor) -> Tensor:
    """For each target, [N], the chance that a power law would leave such a gap between it and the rest."""
    p_values = torch.ones(len(y))
    distances, order = (y - y.median()).abs().sort(descending=True)
    if distances[len(y) // 5] == 0:  # among mostly equal targets, the few others are the signal
        return p_values

    most = max(1, int(_MOST_SHARE * len(y)))
    gaps = distances[:most] / distances[1 : most + 1]
    for index in (gaps > _LEAST_GAP).nonzero()[:, 0].tolist():
        beyond = order[: index + 1]
        rank = len(y[beyond].unique())
        num_tests = rank * (rank + 1)  # Bonferroni's correction, with shares that sum to 1 over the ranks
        p_value = num_tests * _gap_p_value(gaps[index], rank, distances[index + 1 :])
        p_values[beyond] = p_values[beyond].clamp_max(p_value)
    return p_values


def _gap_p_value(gap: Tensor, rank: int, nearer: Tensor) -> float:
    """The chance that a Pareto tail leaves this gap between its `rank` largest values and the `nearer` ones.

    With d₁ ≥ d₂ ≥ …, the spacings k·log(dₖ / dₖ₊₁) of such a tail are independent exponentials (Rényi). So
    one spacing over the sum of the next m exceeds r with probability (1 + r)⁻ᵐ, whatever the tail index.
    """
    last = nearer[min(_TAIL_ROWS, 2 + len(nearer) // 3)]
    tail = nearer[(nearer >= last) & (nearer > 0)]
    # The tail starts half way to the next value, which allows for rounded targets.
    following = nearer[len(tail)] if len(tail) < len(nearer) else 0.0
    start = (tail[-1] + following) / 2
    next_spacings = (tail / start).log().sum() + rank * (tail[0] / start).log()
    ratio = rank * gap.log() / next_spacings
    return float((1 + ratio) ** -len(tail))


def _has_extreme_input(x: Tensor, far: Tensor) -> Tensor:
    """Which rows, [N], have an input far beyond those of the ordinary rows, as a flag of their own is."""
    offsets = x - x[~far].median(0).values
    above = offsets > _INPUT_GAP * offsets[~far].amax(0)
    below = offsets < _INPUT_GAP * offsets[~far].amin(0)
    return (above | below).any(1)


def _has_far_neighbours(x: Tensor, far: Tensor) -> Tensor:
    """Which rows, [N], lie in a range of one input that holds too many far targets for chance.

    The ranges run from each far row to the next one, two or three along that input.
    """
    columns = x.T.contiguous().sort().values
    far_columns, order = x[far].T.contiguous().sort()
    num_inputs, num_far = far_columns.shape
    clustered = torch.zeros(num_far, dtype=torch.bool)
    for step in range(1, min(num_far, 4)):
        lower = far_columns[:, :-step].contiguous()
        upper = far_columns[:, step:].contiguous()

        # One far row places the range. By chance, each other one falls in it with this probability.
        share = (_count_between(columns, lower, upper) - 1) / (len(x) - 1)
        others = _count_between(far_columns, lower, upper) - 1
        p_values = scipy.special.bdtrc(others.numpy() - 1, num_far - 1, share.numpy())
        is_dense = torch.from_numpy(p_values < _INPUT_LEVEL / (num_inputs * num_far))
        for offset in range(step + 1):
            clustered[order[:, offset : num_far - step + offset][is_dense]] = True
    return far.masked_scatter(far, clustered)


def _count_between(ordered: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """How many of each sorted row of [Q, N] lie in each closed range of [Q, R]."""
    return torch.searchsorted(ordered, upper, right=True) - torch.searchsorted(ordered, lower)
