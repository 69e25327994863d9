"""RealMLP, from `pytabkit`, at its tuned defaults.

Only the losses differ, as its documentation advises for quantiles and for log loss. It takes no empty
numbers, so each becomes the median, and is marked in a column of its own.
"""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from experiments.boosted_trees import LEVELS
from experiments.r_tables import Frames


def quantiles(data: Frames) -> NDArray:
    """[levels, rows], sorted so that they do not cross."""
    from pytabkit import RealMLP_TD_Regressor

    loss = f"multi_pinball({','.join(map(str, LEVELS))})"
    model = RealMLP_TD_Regressor(train_metric_name=loss, val_metric_name=loss, **_settings())
    model.fit(_filled(data.x, data), data.y)
    return np.sort(model.predict(_filled(data.x_test, data)).T, axis=0)


def probs(data: Frames) -> NDArray:
    from pytabkit import RealMLP_TD_Classifier

    model = RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **_settings())
    model.fit(_filled(data.x, data), data.y)
    return model.predict_proba(_filled(data.x_test, data))


def _settings() -> dict:
    return {"device": "cpu", "random_state": 0, "n_threads": torch.get_num_threads()}


def _filled(x: pd.DataFrame, data: Frames) -> pd.DataFrame:
    numbers = data.x.drop(columns=data.categorical).astype(float)
    marks = {f"{name} is empty": x[name].isna().astype(float) for name in numbers if numbers[name].hasnans}
    return x.astype(numbers.dtypes).fillna(numbers.median()).assign(**marks)
