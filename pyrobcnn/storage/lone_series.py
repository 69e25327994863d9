"""Version 2's model of one series, as a case of today's model of many."""

import math
from typing import cast

import torch
from torch import Tensor

from pyrobcnn.storage.tree import Saved

_NONE = -100.0  # the logarithm of a size that is as good as 0


def as_one_of_many(saved: Saved) -> None:
    """Rewrite a saved `SeriesGP` in place. Any other model is left as it is.

    Its `units` go on standardising and warping the data, so its own scales change nothing. Its slope is not
    damped, it has no drift, and its first level has a standard deviation of 3.
    """
    description = saved["description"]["model"]
    if description["class"] != "SeriesGP":
        return
    settings = description["settings"]
    time = cast(int, settings["time"])
    step = cast(float, settings.pop("step"))
    seasons = cast(list[tuple[float, list[int]]], settings.pop("seasons"))
    others = [column for column in range(cast(int, settings["num_inputs"])) if column != time]
    settings |= {"structure": ((step, False), seasons, [], len(seasons)), "others": others, "damped": False}

    rows = cast(dict[str, Tensor], saved["model"]["_extra_state"])
    span = float(rows["x"][-1, time] - rows["x"][0, time]) / step
    jump = max(float(rows["y"].diff().std(correction=0)), 1e-3)
    loc, loadings = _log_hyperparameters(jump, span, [period for period, _ in seasons])
    particles = cast(Tensor, saved["guide"].pop("particles"))
    count = len(particles)
    saved["guide"]["_extra_state"] = {
        "bank": loc + particles @ loadings,
        "positions": torch.arange(count)[None],
        "scale": _full(1, 1, count),
        "warp": torch.zeros(1, count, dtype=torch.uint8),
    }

    unmarked = torch.zeros(len(rows["y"]), dtype=torch.bool)
    panel = rows | {"starts": torch.tensor([0, len(unmarked)]), "is_outlier": unmarked, "is_shift": unmarked}
    scales = {
        "knees": _full(1e30, 1, 3),
        "top": _full(1e15, 1),
        "floor": _full(-math.inf, 1),
        "centre": _full(0, 1, 3),
        "unit": _full(1, 1, 3),
        "level_spread": _full(3, 1),
        "is_censored": torch.tensor([False]),
        "input_centre": _full(0, 1, len(others)),
        "input_unit": _full(1, 1, len(others)),
    }
    num_states = 4 + 2 * sum(len(harmonics) for _, harmonics in seasons) + len(others)
    population = {
        "span": _full(span),
        "hyper": torch.stack([loc, loadings.norm(dim=0).clamp_min(1e-6)]).expand(2, 2, 2, -1),
        "warps": _full(1 / 3, 2, 2, 3),
        "scale": torch.tensor([[1e6, 1]]).double(),
        "pattern": _full(0, 2, num_states),
        "is_young": torch.tensor([False]),
        "outliers": _full(0, 1, 2),
        "shifts": _full(0, 1),
        "slow_loadings": _full(0, 1, 0),
        "fast_loadings": _full(0, 1, 0),
    }
    saved["model"]["_extra_state"] = {"panel": panel, "scales": scales, "population": population}


def _log_hyperparameters(jump: float, span: float, periods: list[float]) -> tuple[Tensor, Tensor]:
    """Today's hyperparameters are `loc + z @ loadings`, where z are version 2's standard normals."""
    slope = 3 / span
    slope_drift = 0.5 * span**-1.5
    entries = [  # each one's value where z is 0, which z it follows, and by how much
        (math.log(0.3 * jump), 0, 1.5),
        (math.log(0.2 * jump), 1, 1.5),
        (math.log(slope), 0, 0),
        (math.log(slope_drift**2 / (2 * slope**2)), 2, 4),
        (_NONE, 0, 0),
        (math.log(0.3 * jump), 3, 1.5),
        (-math.log(5), 4, -1.5),
        (math.log(0.3), 5, 1),
        *((0, column, 0.5) for column in (6, 7, 8)),
    ]
    for index, period in enumerate(periods):
        first = 9 + 3 * index
        entries += [
            (math.log(0.5 * jump**0.5), first, 1.5),
            (1, first + 1, 0.7),
            (-math.log(300 * period), first + 2, -2),
        ]
    loadings = _full(0, 9 + 3 * len(periods), len(entries))
    for index, (_, column, loading) in enumerate(entries):
        loadings[column, index] = loading
    return torch.tensor([loc for loc, _, _ in entries], dtype=torch.float64), loadings


def _full(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float64)
