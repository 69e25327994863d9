"""Outliers and level shifts, found from the smoother's auxiliary residuals (de Jong and Penzer, 1998)."""

import numpy as np
import scipy
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn.models.series import prior
from pyrobcnn.models.series.panel import Batch, Panel
from pyrobcnn.models.series.scales import Scales

_LEAST_Z = 5.5
_MOST_SHARE = 0.1  # of a series' rows
_FEWEST_ROWS = 10
_REACH = 5  # rows, within which only the clearest event is believed
_NEARBY = 21  # rows
_WIDEST = 0.7  # relative size of the outliers to come, past which a logarithm would blow their mean up


def as_random_walk(hyper: Tensor) -> Tensor:
    """Fitted hyperparameters, with a level that takes whole steps and with even noise.

    A fit can hide an event, as by making the latest rows noisy. Under the walk it stands out all the same.
    """
    walk = hyper.clone()
    walk[..., prior.LEVEL] = prior.step_variance(hyper).log() / 2
    walk[..., prior.TILTS] = 0
    return walk


def mark_events(panel: Panel, batch: Batch, outlier: NDArray, shift: NDArray) -> NDArray:
    """Mark a batch's clearest events in the panel.

    Args:
        panel: The rows, which it changes.
        batch: L of its series.
        outlier: The z-score of an error in each row alone, as fitted and `as_random_walk`, [N, L, 2].
        shift: That of a change of level that begins at the row.

    Returns:
        Whether each series has a new event, [L].
    """
    is_seen = batch.weights > 0
    count = is_seen.sum(0)
    outlier = np.abs(outlier) * is_seen[..., None]
    shift = np.abs(shift) * is_seen[..., None]
    usual = _spread(outlier, is_seen)
    is_shift = (shift / usual).max(2) > (outlier / usual).max(2) + 1e-3
    strength = (np.maximum(outlier, shift) / usual).max(2)
    z = np.maximum(outlier / usual, shift / np.maximum(usual, _spread(shift, is_seen))).max(2)

    is_clearest = strength >= scipy.ndimage.maximum_filter1d(strength, 2 * _REACH + 1, axis=0) - 1e-6
    threshold = np.maximum(_LEAST_Z * (1 + 5 / count.clip(1)), z.max(0) / 4)
    has_room = ((panel.is_outlier | panel.is_shift)[batch.rows] & (batch.rows >= 0)).sum(
        0
    ) < _MOST_SHARE * count
    is_event = is_clearest & (z > threshold) & has_room & (count >= _FEWEST_ROWS)
    is_event[1:] &= ~is_event[:-1]
    is_shift |= batch.rows == panel.lasts[batch.series]
    panel.is_shift[batch.rows[is_event & is_shift]] = True
    panel.is_outlier[batch.rows[is_event & ~is_shift]] = True
    return is_event.any(0)


def events_to_come(panel: Panel, scales: Scales, spans: NDArray, warps: NDArray) -> tuple[NDArray, NDArray]:
    """What keeps happening will happen again. One outlier, or a shift and its return, may have been unique.

    Args:
        panel: The rows, with their events.
        scales: Their units.
        spans: Of the series, in steps, [G].
        warps: Which each series mostly takes, [G].

    Returns:
        The share of outliers and their size, [G, 2], and the variance that shifts add in each step, [G].
    """
    outliers = np.zeros((len(spans), 2))
    shifts = np.zeros(len(spans))
    for series in np.flatnonzero(panel.total(panel.is_outlier | panel.is_shift) > 1):
        own = slice(*panel.starts[series : series + 2])
        knee = scales.knees[series, warps[series]]
        latents = knee * np.arcsinh(panel.y[own] / knee) / scales.unit[series, warps[series]]
        is_wild = panel.is_outlier[own]
        plain = np.flatnonzero(~is_wild)
        errors = latents[is_wild] - np.interp(np.flatnonzero(is_wild), plain, latents[plain])
        if len(errors) > 1:
            size = np.median(np.abs(errors))
            can_bend = scales.knees[series, -1] < scales.top[series]
            outliers[series] = (len(errors) - 1) / len(latents), min(size, _WIDEST) if can_bend else size
        jumps = np.diff(latents[plain])[panel.is_shift[own][plain][1:]]
        if len(jumps) > 2:
            shifts[series] = (len(jumps) - 1) * np.median(jumps**2) / max(spans[series], 1)
    return outliers, shifts


def _spread(sizes: NDArray, is_seen: NDArray) -> NDArray:
    """A robust standard deviation of some z-scores, [N, L, 2]: overall, or nearby if that is more."""
    ordered = np.sort(np.where(is_seen[..., None], sizes, np.inf), 0)
    overall = np.take_along_axis(ordered, (0.8 * is_seen.sum(0)).astype(int)[None, :, None], 0)
    nearby = scipy.ndimage.median_filter(sizes, (_NEARBY, 1, 1), mode="reflect")
    return np.maximum(overall / scipy.special.ndtri(0.9), nearby / scipy.special.ndtri(0.75)).clip(0.002)
