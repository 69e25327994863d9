"""Quantiles and atoms of any distribution, from its cdf."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.special import ndtri

Cdf = Callable[[Tensor], Tensor]

_TOLERANCE = 1e-7  # in normal scores
_MOST_STEPS = 300
_CELLS = 256
_GRID = 32  # cells in each round of `search`
_ROUNDS = 4
_FEW_VALUES = 32


def invert(
    cdf: Cdf, level: float, mean: Tensor, std: Tensor, *, discrete: bool, floor: Tensor | None = None
) -> Tensor:
    """The least y at which `cdf` reaches `level`, for each value. `mean` and `std` only guide the search.

    It works on normal scores, in which most cdfs are nearly straight, so false position needs few steps.
    """
    goal = ndtri(mean.new_tensor(level))

    def gap(y: Tensor) -> Tensor:
        return ndtri(cdf(y).clamp(0, 1)) - goal

    with torch.no_grad():
        step = std.nan_to_num(1, 1, 1).clamp_min(1e-12) / 4
        guess = mean.nan_to_num(0, 0, 0) + 4 * goal * step
        if discrete:
            guess = guess.floor()
            step = step.ceil()
        low, low_gap = _beyond(gap, guess, -step)
        high, high_gap = _beyond(gap, guess, step)
        if floor is not None:  # no search could close in on a jump
            floor = floor.expand_as(low)
            on_floor = gap(floor.clamp_min(-1e100)) >= 0
            low = torch.where(on_floor, floor, low)
            high = torch.where(on_floor, floor, high)
        root = _narrowed(gap, low, low_gap, high, high_gap, discrete)
    if discrete or not (torch.is_grad_enabled() and mean.requires_grad):
        return root
    # The implicit function theorem: the quantile moves against the cdf, by the inverse of the density.
    density = ((cdf(root + 1e-4 * step) - cdf(root - 1e-4 * step)) / (2e-4 * step)).detach()
    reached = cdf(root)
    return root - (reached - reached.detach()) / density.clamp_min(1e-300)


def search(
    cdf: Cdf, level: float, mean: Tensor, std: Tensor, *, discrete: bool, floor: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The central interval at `level`, by a fixed number of grids that each divide one cell of the last.

    The variance must be finite, since by Cantelli's inequality it bounds the first grid.
    """
    tail = (1 - level) / 2
    goals = mean.new_tensor([tail, 1 - tail]).reshape(2, *[1] * mean.ndim)
    steps = torch.arange(1, _GRID).to(mean).reshape(-1, *[1] * goals.ndim)
    reach = 1.1 * std * ((1 - tail) / tail) ** 0.5 + 2 * discrete
    low = (mean - reach).expand(2, *mean.shape)
    width = 2 * reach
    for _ in range(_ROUNDS + (tail < 0.01)):
        width = width / _GRID
        points = low + width * steps
        reached = at_each(cdf, points.flatten(0, 1)).reshape(points.shape)
        low = low + width * (reached < goals).to(mean).sum(0)
    ends = (low + width).floor() if discrete else low + width / 2
    if floor is not None:
        ends = torch.where(low < floor, floor, ends)
    return ends[0], ends[1]


def at_each(cdf: Cdf, points: Tensor) -> Tensor:
    """`cdf` at several points for each value, [P, N, ...]. For few rows, in one call."""
    if points[0].numel() > _FEW_VALUES:
        return torch.stack([*map(cdf, points)])
    return torch.vmap(cdf)(points)


@torch.no_grad()
def cell_edges(quantile: Callable[[float], Tensor], *, discrete: bool) -> Tensor:
    """The edges, [cells + 1, ...], of fine cells that cover all but 10⁻⁵ of each tail, and widen outwards."""
    first, lower, upper, last = map(quantile, (1e-5, 0.25, 0.75, 1 - 1e-5))
    centre = (lower + upper) / 2
    spread = (upper - lower).maximum(1e-6 * (last - first)).clamp_min(1 if discrete else 1e-300)
    start = ((first - int(discrete) - centre) / spread).asinh()
    end = ((last - centre) / spread).asinh()
    steps = torch.linspace(0, 1, _CELLS + 1).to(centre).reshape(-1, *[1] * centre.ndim)
    edges = centre + spread * torch.lerp(start, end, steps).sinh()
    return edges.round() if discrete else edges


def atoms(cdf: Cdf, quantile: Callable[[float], Tensor], *, discrete: bool) -> tuple[Tensor, Tensor]:
    """A fine discrete copy of each value's distribution: sorted points and their masses, [cells, ...]."""
    edges = cell_edges(quantile, discrete=discrete)
    levels = [torch.zeros_like(edges[0]), *map(cdf, edges[1:-1]), torch.ones_like(edges[0])]
    points = (edges[:-1] + edges[1:] + int(discrete)) / 2
    return points.clamp(edges[0] + int(discrete), edges[-1]), torch.stack(levels).diff(dim=0)


def mean_and_variance(points: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of discrete distributions, whose points and masses are [cells, ...]."""
    mean = (masses * points).sum(0)
    return mean, (masses * (points - mean).square()).sum(0)


def _beyond(gap: Cdf, start: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """A point past the root in the direction of `step`, and its gap."""
    point = start + step
    for _ in range(_MOST_STEPS):
        value = gap(point)
        short = torch.where(step < 0, value >= 0, value < 0)
        if not short.any():
            break
        step = 4 * step
        point = torch.where(short, point + step, point)
    return point, value


def _narrowed(
    gap: Cdf, low: Tensor, low_gap: Tensor, high: Tensor, high_gap: Tensor, discrete: bool
) -> Tensor:
    """Close in on the root between `low` and `high`, by false position with bisection as a safeguard."""
    for index in range(_MOST_STEPS):
        middle = (low + high) / 2
        is_open = high - low > 1 if discrete else (high_gap > _TOLERANCE) & (low < middle) & (middle < high)
        if not is_open.any():
            break
        # Aiming just past the root lets the upper end, which is the answer, close in on it.
        share = (_TOLERANCE / 2 - low_gap) / (high_gap - low_gap)
        trusted = (share > 0) & (share < 1) & (index < 5 or index % 2 == 0)
        point = torch.where(trusted, torch.lerp(low, high, share), middle)
        if discrete:
            point = point.floor().clamp(low + 1, high - 1)
        value = gap(point)
        above = is_open & (value >= 0)
        below = is_open & (value < 0)
        high = torch.where(above, point, high)
        high_gap = torch.where(above, value, high_gap)
        low = torch.where(below, point, low)
        low_gap = torch.where(below, value, low_gap)
    return high.masked_fill(high_gap.isnan(), torch.nan)
