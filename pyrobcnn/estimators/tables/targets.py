"""What a regression's targets look like: their skew, their bounds and their resolution."""

import math

import torch
from torch import Tensor

from pyrobcnn.likelihoods.warp import Warp
from pyrobcnn.models.scaling import mean_and_scale
from pyrobcnn.prediction.units import Units

_KNEES = (3.0, 1.0, 0.3, 0.1, 0.02)  # in units of the median size of the targets
_STRAIGHT = 1e12  # a knee this far out bends nothing
_LEAST_GAIN = 0.03  # nats a row that a bend must be worth, beyond two in all for luck
_ENOUGH_ROWS = 100_000  # to show what the targets look like


def units_of(x: Tensor, y: Tensor, weights: Tensor) -> Units:
    """Standardise the inputs, and warp the targets to be as near a Gaussian as their skew allows.

    Args:
        x: The inputs, [N, Q].
        y: The targets, [N, D].
        weights: Of the rows, [N].

    Returns:
        The units. They have no warp if the targets are real, unbounded and not skewed.
    """
    sizes = torch.stack([column[column != 0].abs().median() for column in y.T]).nan_to_num(1.0)
    knees = torch.stack([_knee(column, float(size)) for column, size in zip(y.T, sizes, strict=True)])
    is_skewed = knees < _STRAIGHT * sizes
    is_whole = bool((y == y.round()).all() and y.abs().max() < 2**40)
    is_bounded = (y.amin(0) >= 0) & (is_whole | is_skewed | _presses_on_zero(y))
    floor = torch.where(is_bounded, 0.0, -math.inf).double()
    warp = Warp(knees, 2 * y.abs().amax(0), floor, is_whole)

    mean, scale = mean_and_scale(warp.latent(y), weights)
    scale = torch.where(y.amax(0) > y.amin(0), scale, 1e-9 * sizes)  # a constant is as good as known
    needs_warp = is_whole or is_bounded.any() or is_skewed.any()
    return Units(*mean_and_scale(x, weights), mean, scale, warp if needs_warp else None)


def series_kind(y: Tensor) -> tuple[bool, bool]:
    """Whether the targets of some series, [N, 1], are whole numbers, and whether they are never negative."""
    is_whole = bool((y == y.round()).all() and y.abs().max() < 2**40)
    some = y[:: 1 + len(y) // _ENOUGH_ROWS]
    warp = units_of(some, some, torch.ones_like(some[:, 0])).warp
    return is_whole, bool(y.min() >= 0) and warp is not None and bool(warp.floor == 0)


def least_spread(units: Units, y: Tensor) -> float:
    """The standard deviation of rounding the targets, [N, D], to their resolution, in standardised units."""
    is_whole = units.warp is not None and units.warp.whole
    if is_whole and all(_resolution(column) == 1 for column in y.T):
        return 0.0  # whole numbers are scored as ranges, which no spike can exploit
    return 0.3 * min(_resolution(column) for column in units.targets(y).T)


def in_words(units: Units) -> str:
    """Describe the targets for the user, as in "never negative, skewed"."""
    warp = units.warp
    if warp is None:
        return "real numbers"
    traits = {
        "whole numbers": warp.whole,
        "never negative": bool(warp.floor.isfinite().any()),
        "skewed": bool((warp.knee < 1e6 * warp.top).any()),
    }
    return ", ".join(trait for trait, holds in traits.items() if holds)


def _resolution(column: Tensor) -> float:
    """The usual gap between neighbouring values, or 0 for a constant."""
    return float(column.unique().diff().median().nan_to_num(0.0))


def _knee(column: Tensor, size: float) -> Tensor:
    """The knee of the warp under which a Gaussian explains the non-zero targets, [N], best."""
    values = column[column != 0]
    knees = size * column.new_tensor([_STRAIGHT, *_KNEES])
    if len(values.unique()) < 3:
        return knees[0]
    ratios = values / knees[:, None]
    latent_spreads = knees * ratios.asinh().std(1)
    log_slopes = -ratios.square().log1p().mean(1) / 2
    log_likelihoods = log_slopes - latent_spreads.log()  # for each row, less a constant
    log_likelihoods[0] += _LEAST_GAIN + 2 / len(values)
    return knees[log_likelihoods.argmax()]


def _presses_on_zero(y: Tensor) -> Tensor:
    """Whether a Gaussian like these targets would have put several below zero."""
    expected_below = len(y) * torch.special.ndtr(-y.mean(0) / y.std(0))
    return (expected_below > 3) | ((y == 0).sum(0) > 1)
