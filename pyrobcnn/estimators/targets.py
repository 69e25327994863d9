"""What a regression's targets look like: their skew, their bounds and their resolution."""

import math

import torch
from torch import Tensor

from pyrobcnn.inference.units import Units
from pyrobcnn.likelihoods.warp import Warp
from pyrobcnn.models.scaling import mean_and_scale

_KNEES = (3.0, 1.0, 0.3, 0.1, 0.02)  # in units of the median size of the targets
_STRAIGHT = 1e12  # a knee this far out bends nothing
_LEAST_GAIN = 0.03  # nats a row that a bend must be worth, beyond two in all for luck
_MOST_GROWTH = 20.0  # times the largest target, past which a forecast stops growing exponentially


def units_of(x: Tensor, y: Tensor, weights: Tensor) -> Units:
    """Standard inputs, and targets warped to be as near a Gaussian as their skew allows."""
    sizes = torch.stack([column[column != 0].abs().median() for column in y.T]).nan_to_num(1.0)
    knees = torch.stack([_knee(column, float(size)) for column, size in zip(y.T, sizes, strict=True)])
    whole = bool((y == y.round()).all() and y.abs().max() < 2**40)
    bounded = (y.amin(0) >= 0) & (whole | (knees < _STRAIGHT * sizes) | _presses_on_zero(y))
    warp = Warp(knees, 2 * y.abs().amax(0), torch.where(bounded, 0.0, -math.inf).double(), whole)
    mean, scale = mean_and_scale(warp.latent(y), weights)
    scale = torch.where(y.amax(0) > y.amin(0), scale, 1e-9 * sizes)  # a constant is as good as known
    is_plain = not (whole or bounded.any() or (knees < _STRAIGHT * sizes).any())
    return Units(*mean_and_scale(x, weights), mean, scale, None if is_plain else warp)


def series_scales(x: Tensor, y: Tensor, weights: Tensor) -> dict[str, Units]:
    """The target as it is and, if it is positive but for a few zeros, a logarithm that is straight near 0."""
    usual, size = units_of(x, y, weights), y.abs().amax(0)
    if not y.max() > y.min():
        return {"the target": usual}
    floor, whole = (-math.inf * size, False) if usual.warp is None else usual.warp[2:]
    warps = {"the target": Warp(_STRAIGHT * size, size, floor, whole) if usual.warp else None}
    if y.min() >= 0 and (y == 0).double().mean() <= 0.1:
        knee = 0.1 * y.amin(0) if y.min() > 0 else 0.3 * y[y > 0].median()[None]
        warps["its logarithm"] = Warp(knee, _MOST_GROWTH * size, 0 * size, whole)
    return {
        name: Units(
            usual.x_mean, usual.x_scale, *mean_and_scale(y if warp is None else warp.latent(y), weights), warp
        )
        for name, warp in warps.items()
    }


def least_spread(units: Units, y: Tensor) -> float:
    """That of rounding to the targets' own resolution, in standardised units."""
    if units.warp is not None and units.warp.whole and all(c.unique().diff().median() == 1 for c in y.T):
        return 0.0  # whole numbers are scored as ranges, which no spike can exploit
    return 0.3 * min(float(column.unique().diff().median().nan_to_num(0.0)) for column in units.targets(y).T)


def in_words(units: Units) -> str:
    warp = units.warp
    if warp is None:
        return "real numbers"
    is_bounded, is_skewed = bool(warp.floor.isfinite().any()), bool((warp.knee < 1e6 * warp.top).any())
    traits = {"whole numbers": warp.whole, "never negative": is_bounded, "skewed": is_skewed}
    return ", ".join(trait for trait, holds in traits.items() if holds)


def _knee(column: Tensor, size: float) -> Tensor:
    """The one under which a Gaussian explains the non-zero targets best."""
    values, knees = column[column != 0], size * column.new_tensor([_STRAIGHT, *_KNEES])
    if len(values.unique()) < 3:
        return knees[0]
    ratios = values / knees[:, None]
    fits = -(knees * ratios.asinh().std(1)).log() - ratios.square().log1p().mean(1) / 2
    fits[0] += _LEAST_GAIN + 2 / len(values)
    return knees[fits.argmax()]


def _presses_on_zero(y: Tensor) -> Tensor:
    """Whether a Gaussian like these targets would have put several below zero."""
    return (len(y) * torch.special.ndtr(-y.mean(0) / y.std(0)) > 3) | ((y == 0).sum(0) > 1)
