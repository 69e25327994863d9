"""The strongest periods in unevenly spaced data."""

import math
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

_OVERSAMPLING = 4
_MOST_FREQUENCIES = 40_000


class Peak(NamedTuple):
    """A sinusoid along one input."""

    input: int
    frequency: float  # in radians per unit of that input
    variance: float  # that its sinusoid explains


def find_peaks(x: NDArray, y: NDArray, count: int) -> list[Peak]:
    """Lomb–Scargle peaks of y [N] along the columns of x [N, Q], strongest first.

    A quadratic trend and the peaks so far are removed before each search, so that neither they
    nor their side lobes are found again.
    """
    known = np.column_stack([np.ones(len(x)), x, x**2])
    peaks = []
    for _ in range(count):
        residual = _residual(known, y)
        _, column, frequency = max(_strongest(x[:, q], residual, q) for q in range(x.shape[1]))
        angle = frequency * x[:, column]
        known = np.column_stack([known, np.cos(angle), np.sin(angle)])
        explained = residual.var() - _residual(known, y).var()
        peaks.append(Peak(column, frequency, float(explained)))
    return peaks


def _residual(known: NDArray, y: NDArray) -> NDArray:
    return y - known @ np.linalg.lstsq(known, y, rcond=None)[0]


def _strongest(t: NDArray, y: NDArray, column: int) -> tuple[float, int, float]:
    """The power, column and frequency of the highest peak.

    The search runs from one cycle in the span up to the Nyquist frequency of the median spacing.
    """
    times = np.unique(t)
    if len(times) < 4:
        return 0.0, column, 0.0
    lowest = 2 * math.pi / np.ptp(times)
    highest = math.pi / np.median(np.diff(times))
    step = lowest / _OVERSAMPLING
    count = np.clip((highest - lowest) // step, 1, _MOST_FREQUENCIES)
    coarse = lowest + step * np.arange(count)
    grid = coarse[_power(t, y, coarse).argmax()] + np.linspace(-step, step, 41)
    power = _power(t, y, grid)
    return float(power.max()), column, float(grid[power.argmax()])


def _power(t: NDArray, y: NDArray, grid: NDArray) -> NDArray:
    pieces = np.array_split(grid, min(len(grid), 1 + len(grid) * len(t) // 2**19))
    return np.concatenate([np.atleast_1d(scipy.signal.lombscargle(t, y, piece)) for piece in pieces])
