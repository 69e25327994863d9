"""LightGBM and CatBoost as a careful user would run them, with their own handling of categories.

Each picks its tree size and its number of trees by early stopping on a fifth of the training rows, and then
trains again on all of them.
"""

from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import NDArray

from experiments.r_tables import Frames

LEVELS = [(index + 0.5) / 20 for index in range(20)]
MOST_TREES, PATIENCE, RATE = 3000, 50, 0.05


def lightgbm_quantiles(data: Frames) -> NDArray:
    """[levels, rows], sorted so that they do not cross."""
    return np.sort([_lightgbm(data, {"objective": "quantile", "alpha": level}) for level in LEVELS], axis=0)


def lightgbm_probs(data: Frames) -> NDArray:
    return _lightgbm(data, {"objective": "multiclass", "num_class": int(data.y.max()) + 1})


def _lightgbm(data: Frames, objective: dict) -> NDArray:
    import lightgbm

    x, y, x_held, y_held = data.validation(0.2)
    common = objective | {
        "learning_rate": RATE,
        "verbose": -1,
        "seed": 0,
        "num_threads": torch.get_num_threads(),
    }
    trials = []
    for leaves in (7, 31):
        settings, stop = common | {"num_leaves": leaves}, lightgbm.early_stopping(PATIENCE, verbose=False)
        own, held = lightgbm.Dataset(x, y), lightgbm.Dataset(x_held, y_held)
        model = lightgbm.train(settings, own, MOST_TREES, valid_sets=[held], callbacks=[stop])
        trials.append((min(model.best_score["valid_0"].values()), model.best_iteration, settings))
    _, trees, settings = min(trials, key=lambda trial: trial[0])
    x, y, x_test, _ = data
    return lightgbm.train(settings, lightgbm.Dataset(x, y), trees).predict(x_test)


def catboost_quantiles(data: Frames) -> NDArray:
    mean, variance = _catboost(data, "RMSEWithUncertainty", "RMSEWithUncertainty").T
    return np.array([mean + NormalDist().inv_cdf(level) * np.sqrt(variance) for level in LEVELS])


def catboost_probs(data: Frames) -> NDArray:
    return _catboost(data, "Logloss" if data.y.max() == 1 else "MultiClass", "Probability")


def _catboost(data: Frames, loss: str, output: str) -> NDArray:
    from catboost import CatBoost

    x, y, x_held, y_held = data.validation(0.2)
    common = {"loss_function": loss, "learning_rate": RATE, "verbose": False, "random_seed": 0}
    common |= {"allow_writing_files": False, "thread_count": torch.get_num_threads()}
    common |= {"cat_features": data.categorical}
    trials = []
    for depth in (4, 6):
        model = CatBoost(common | {"depth": depth, "iterations": MOST_TREES})
        model.fit(x, y, eval_set=(x_held, y_held), early_stopping_rounds=PATIENCE)
        trials.append((model.best_score_["validation"][loss], model.best_iteration_ + 1, depth))
    _, trees, depth = min(trials)
    x, y, x_test, _ = data
    model = CatBoost(common | {"depth": depth, "iterations": trees}).fit(x, y)
    return model.predict(x_test, prediction_type=output)


def pinball(quantiles: NDArray, y: NDArray) -> float:
    """CRPS from the quantiles at `LEVELS`, which is all that LightGBM gives."""
    errors, levels = y - quantiles, np.array(LEVELS)[:, None]
    return float(2 * np.maximum(levels * errors, (levels - 1) * errors).mean())
