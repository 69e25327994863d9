"""The estimators' defaults beside LightGBM, CatBoost and RealMLP on real tables, and on few rows."""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LassoCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments import boosted_trees, r_tables, realmlp
from experiments.harness import Experiment
from experiments.r_tables import Frames
from pyrobcnn import BayesianClassifier, BayesianRegressor

WIDE = [(50, 500), (60, 30), (150, 81)]
MOST_FOR_REALMLP = 20_000  # training rows. It takes about 10 CPU seconds for each thousand
# What gives each peer's quantiles, and what gives its probabilities.
PEERS = {
    "LightGBM": (boosted_trees.lightgbm_quantiles, boosted_trees.lightgbm_probs),
    "CatBoost": (boosted_trees.catboost_quantiles, boosted_trees.catboost_probs),
    "RealMLP": (realmlp.quantiles, realmlp.probs),
}


def timed(work: Callable[[], NDArray]) -> tuple[NDArray, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def fitted(run: Experiment, kind: type, data: Frames, seed: int) -> BayesianRegressor | BayesianClassifier:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        estimator = kind(epochs=run.size(None, 1), random_state=seed, device=run.device, verbose=False)
        return estimator.fit(data.x, data.y)


def judged(quantiles: NDArray, y: NDArray) -> dict[str, float]:
    """The first and last of the levels are the ends of the 95% interval."""
    inside = (quantiles[0] <= y) & (y <= quantiles[-1])
    return {
        "score": boosted_trees.pinball(quantiles, y),
        "coverage": inside.mean(),
        "negative": (quantiles[0] < 0).mean(),
    }


def ours(run: Experiment, source: r_tables.Source, data: Frames) -> dict:
    regresses = source.task == "regression"
    kind = BayesianRegressor if regresses else BayesianClassifier
    estimator, seconds = timed(partial(fitted, run, kind, data, run.seed))
    about = {"seconds": seconds, "weights": estimator.weights_}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of levels that are new
        if regresses:
            quantiles = estimator.predict_quantiles(data.x_test, boosted_trees.LEVELS)
            return judged(quantiles.T, data.y_test) | about
        return {"score": log_loss(data.y_test, estimator.predict_proba(data.x_test))} | about


def peer(name: str, source: r_tables.Source, data: Frames) -> dict:
    regresses = source.task == "regression"
    quantiles, probs = PEERS[name]
    output, seconds = timed(partial(quantiles if regresses else probs, data.with_categories()))
    scores = judged(output, data.y_test) if regresses else {"score": log_loss(data.y_test, output)}
    return scores | {"seconds": seconds}


def one_table(run: Experiment, source: r_tables.Source) -> dict:
    data = r_tables.split(source, run.seed)
    data = run.size(data, Frames(*(values[:40] for values in data)))
    results = {"pyrobcnn": run.part(f"{source.name}-pyrobcnn", partial(ours, run, source, data))}
    peers = [name for name in PEERS if name != "RealMLP" or len(data.x) <= MOST_FOR_REALMLP]
    for name in run.size(peers, ()):
        results[name] = run.part(f"{source.name}-{name}", partial(peer, name, source, data))
    levels = max((data.x[name].nunique() for name in data.categorical), default=0)
    size = {"rows": len(data.x), "columns": data.x.shape[1], "levels": levels}
    return {"task": source.task, **size, "methods": results}


def wide(rows: int, columns: int, seed: int) -> Frames:
    """Made up: three of the inputs matter."""
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(rows + 500, columns + 1, generator=generator, dtype=torch.float64).split(
        [columns, 1], 1
    )
    y = x[:, :3] @ x.new_tensor([2.0, -1.5, 1.0]) + 0.5 * noise[:, 0]
    frame = pd.DataFrame(x.numpy()).add_prefix("x")
    return Frames(frame[:rows], y[:rows].numpy(), frame[rows:], y[rows:].numpy())


def few_rows(run: Experiment, make: Callable[[int], Frames]) -> dict:
    """Means over five splits, beside a cross-validated lasso."""
    results = []
    for seed in range(run.seed, run.seed + run.size(5, 1)):
        data = make(seed)
        regressor = fitted(run, BayesianRegressor, data, seed)
        y = data.y_test
        lower, upper = regressor.predict_interval(data.x_test)
        with warnings.catch_warnings(action="ignore"):
            lasso = make_pipeline(StandardScaler(), LassoCV()).fit(data.x, data.y).predict(data.x_test)
        errors = {"rmse": regressor.predict(data.x_test) - y, "lasso_rmse": lasso - y}
        results.append({name: np.sqrt((e**2).mean()) for name, e in errors.items()})
        results[-1]["coverage"] = ((lower <= y) & (y <= upper)).mean()
    return {name: float(mean(r[name] for r in results)) for name in results[0]}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("tables", __doc__, argv)
    small = {
        f"{s.name}, {rows} rows": partial(r_tables.split, s, num_training=rows)
        for s, rows in r_tables.SMALL.items()
    }
    small |= {f"made up, {rows} × {columns}": partial(wide, rows, columns) for rows, columns in WIDE}
    groups = {"main": r_tables.MAIN, "unseen": r_tables.UNSEEN, "many_levels": r_tables.MANY_LEVELS}
    groups = run.size(groups, {"main": {"OJ": r_tables.UNSEEN["OJ"]}})
    results = {
        group: {name: one_table(run, s) for name, s in tables.items()} for group, tables in groups.items()
    }
    chosen = list(small.items())[: run.size(None, 1)]
    results["few_rows"] = {
        name: run.part(f"few-{at}", partial(few_rows, run, make)) for at, (name, make) in enumerate(chosen)
    }
    run.save(results)


if __name__ == "__main__":
    main()
