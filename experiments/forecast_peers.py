"""The forecasters that ours is set beside. Each is told the period, and forecasts one series at a time.

A peer takes the series' values, the horizon and the period. It gives the mean and then the quantiles at
`LEVELS`, as [series, horizon, 1 + levels].
"""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

LEVELS = (0.025, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.975)
_INTERVALS = [20, 40, 60, 80, 95]


def _statsforecast(name: str, series: Sequence[NDArray], horizon: int, period: int) -> NDArray:
    from statsforecast import models

    lower = [f"lo-{level}" for level in reversed(_INTERVALS)]
    upper = [f"hi-{level}" for level in _INTERVALS]
    forecasts = []
    with warnings.catch_warnings(action="ignore"):
        for y in series:
            found = getattr(models, name)(season_length=period).forecast(y, horizon, level=_INTERVALS)
            forecasts.append(np.column_stack([found[key] for key in ("mean", *lower, "mean", *upper)]))
    return np.stack(forecasts)


def _chronos(series: Sequence[NDArray], horizon: int, period: int) -> NDArray:
    """It needs no period, and its point forecast is the median."""
    from chronos import Chronos2Pipeline

    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")
    inputs = [torch.tensor(y, dtype=torch.float32) for y in series]
    quantiles, points = pipeline.predict_quantiles(inputs, horizon, list(LEVELS), batch_size=32)
    return torch.cat([torch.cat(points)[..., None], torch.cat(quantiles)], 2).double().numpy()


PEERS = {
    "AutoETS": partial(_statsforecast, "AutoETS"),
    "AutoTheta": partial(_statsforecast, "AutoTheta"),
    "Chronos-2": _chronos,
}
