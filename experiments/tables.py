"""The estimators' defaults beside LightGBM and CatBoost on real tables, and on tables with few rows."""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LassoCV
from sklearn.metrics import log_loss

from experiments import boosted_trees, r_tables
from experiments.datasets import Split
from experiments.harness import Experiment
from pyrobcnn import BayesianClassifier, BayesianRegressor

WIDE = [(50, 500), (60, 30), (150, 81)]


def timed(work: Callable[[], NDArray]) -> tuple[NDArray, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def fitted(run: Experiment, kind: type, data: Split, seed: int) -> BayesianRegressor | BayesianClassifier:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        estimator = kind(epochs=run.size(None, 1), random_state=seed, device=run.device, verbose=False)
        return estimator.fit(data.x.numpy(), data.y.numpy())


def judged(quantiles: NDArray, y: NDArray) -> dict[str, float]:
    """The first and last of the levels are the ends of the 95% interval."""
    inside = (quantiles[0] <= y) & (y <= quantiles[-1])
    return {
        "score": boosted_trees.pinball(quantiles, y),
        "coverage": inside.mean(),
        "negative": (quantiles[0] < 0).mean(),
    }


def ours(run: Experiment, source: r_tables.Source, data: Split) -> dict:
    regresses, x, y = source.task == "regression", data.x_test.numpy(), data.y_test.numpy()
    estimator, seconds = timed(
        partial(fitted, run, BayesianRegressor if regresses else BayesianClassifier, data, run.seed)
    )
    about = {"seconds": seconds, "weights": estimator.weights_}
    if regresses:
        return judged(estimator.predict_quantiles(x, boosted_trees.LEVELS).T, y) | about
    return {"score": log_loss(y, estimator.predict_proba(x))} | about


def peer(name: str, source: r_tables.Source, data: Split) -> dict:
    regresses = source.task == "regression"
    output, seconds = timed(
        partial(getattr(boosted_trees, f"{name.lower()}_{'quantiles' if regresses else 'probs'}"), data)
    )
    y = data.y_test.numpy()
    return (judged(output, y) if regresses else {"score": log_loss(y, output)}) | {"seconds": seconds}


def one_table(run: Experiment, source: r_tables.Source) -> dict:
    data = r_tables.split(source, run.seed)
    data = run.size(data, Split(*(values[:40] for values in data)))
    results = {"pyrobcnn": run.part(f"{source.name}-pyrobcnn", partial(ours, run, source, data))}
    for name in run.size(("LightGBM", "CatBoost"), ()):
        results[name] = run.part(f"{source.name}-{name}", partial(peer, name, source, data))
    return {"task": source.task, "rows": len(data.x), "inputs": data.x.shape[1], "methods": results}


def wide(rows: int, columns: int, seed: int) -> Split:
    """Made up: three of the inputs matter."""
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(rows + 500, columns + 1, generator=generator, dtype=torch.float64).split(
        [columns, 1], 1
    )
    y = x[:, :3] @ x.new_tensor([2.0, -1.5, 1.0]) + 0.5 * noise[:, 0]
    return Split(x[:rows], y[:rows], x[rows:], y[rows:])


def few_rows(run: Experiment, make: Callable[[int], Split]) -> dict:
    """Means over five splits, beside a cross-validated lasso."""
    results = []
    for seed in range(run.seed, run.seed + run.size(5, 1)):
        data = make(seed)
        regressor, y = fitted(run, BayesianRegressor, data, seed), data.y_test.numpy()
        lower, upper = regressor.predict_interval(data.x_test.numpy())
        scaled = Split(data.x, data.y[:, None], data.x_test, data.y_test[:, None]).standardised()
        with warnings.catch_warnings(action="ignore"):
            lasso = LassoCV().fit(scaled.x.numpy(), data.y.numpy()).predict(scaled.x_test.numpy())
        errors = {"rmse": regressor.predict(data.x_test.numpy()) - y, "lasso_rmse": lasso - y}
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
    groups = run.size(
        {"main": r_tables.MAIN, "unseen": r_tables.UNSEEN}, {"main": {"OJ": r_tables.UNSEEN["OJ"]}}
    )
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
