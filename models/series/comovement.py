"""Series that move together: their surprises at one time share a few Gaussian factors.

Each series' surprises stay standard normal, so its own forecast is what it would be alone.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MOST_TIMES = 120
_MOST_FACTORS = 6
_FEWEST_TIMES = 8  # for a series to have loadings of its own
_SHUFFLES = 3
_MOST_SHARED = 0.98


class Factors:
    """How the surprises at M rows go together.

    Args:
        times: Of the rows, [M].
        owners: Their series, [M].
        loadings: Theirs, [M, K].
        device: Where the draws are.
    """

    def __init__(self, times: NDArray, owners: NDArray, loadings: NDArray, device: torch.device) -> None:
        distinct, self._times = np.unique(times.round(3), return_inverse=True)
        self._num_times = len(distinct)
        is_first = np.zeros(len(times), bool)  # a series' rows at one time must be independent
        is_first[np.unique(owners * len(distinct) + self._times, return_index=True)[1]] = True
        self._loadings = torch.from_numpy(loadings * is_first[:, None]).to(device)

    def surprises(self, count: int) -> Callable[[NDArray], Tensor]:
        """Draw the factors. The result gives the surprises at any rows, [rows, count], once for each."""
        normal = partial(torch.randn, dtype=torch.float64, device=self._loadings.device)
        factors = normal(self._loadings.shape[1], self._num_times, count)

        def at(rows: NDArray) -> Tensor:
            loadings = self._loadings[rows]
            draws = normal(len(rows), count) * (1 - loadings.square().sum(1, keepdim=True)).sqrt()
            for loading, factor in zip(loadings.T, factors, strict=True):
                draws.addcmul_(loading[:, None], factor[self._times[rows]])
            return draws

        return at


def find_loadings(
    times: NDArray, owners: NDArray, innovations: NDArray, count: int
) -> tuple[NDArray, NDArray]:
    """How the lasting surprises of each series load on the factors, and how the passing ones do.

    Independent noise hides a shared trend from one step's innovations, but not from their sums over many.

    Args:
        times: Of N rows, in steps.
        owners: Their series.
        innovations: Their standardised errors of forecasting one step ahead.
        count: G, the number of series.

    Returns:
        The two sets of loadings, each [G, K].
    """
    _, positions, sizes = np.unique(times.round(), return_inverse=True, return_counts=True)
    shared = np.flatnonzero(sizes > 1)[-_MOST_TIMES:]
    if len(shared) < _FEWEST_TIMES:
        return np.zeros((count, 0)), np.zeros((count, 0))
    is_used = np.isin(positions, shared)
    table = np.zeros((len(shared), count))
    table[np.searchsorted(shared, positions[is_used]), owners[is_used]] = innovations[is_used].clip(-4, 4)

    window = min(len(table) // 8, 12)
    sums = np.cumsum(np.vstack([np.zeros(count), table]), 0)
    fast = _loadings(table)
    slow = _loadings(sums[window:] - sums[:-window])
    return slow if slow.size else fast, fast


def _loadings(table: NDArray) -> NDArray:
    """Probabilistic PCA of [T, G], with 0 for an empty cell. Parallel analysis counts the factors."""
    is_known = (table != 0).sum(0) >= min(_FEWEST_TIMES, len(table) // 2)
    if is_known.sum() < 2:
        return np.zeros((table.shape[1], 0))
    known = table[:, is_known] / np.linalg.norm(table[:, is_known], axis=0)
    variances, factors = np.linalg.eigh(known @ known.T)

    rng = np.random.default_rng(0)
    by_chance = []
    for _ in range(_SHUFFLES):
        turns = (np.arange(len(known))[:, None] + rng.integers(len(known), size=known.shape[1])) % len(known)
        shuffled = np.take_along_axis(known, turns, 0)
        by_chance.append(np.linalg.eigvalsh(shuffled @ shuffled.T)[-1])
    count = min(int((variances > 1.1 * np.mean(by_chance)).sum()), _MOST_FACTORS, known.shape[1] - 1)
    variances = variances[::-1][:count]
    factors = factors[:, ::-1][:, :count]

    unshared = (known.shape[1] - variances.sum()) / (known.shape[1] - count)
    correlations = known.T @ factors / np.sqrt((known != 0).T @ factors**2).clip(1e-9)
    own = correlations * np.sqrt((1 - unshared / variances).clip(0))
    own /= np.sqrt(np.square(own).sum(1, keepdims=True) / _MOST_SHARED).clip(1)
    loadings = np.tile(own.mean(0), (table.shape[1], 1))
    loadings[is_known] = own
    return loadings
