"""The default model of a table against LightGBM at its defaults, from a raw DataFrame to the answer.

A regression's answer is the 95% interval, for which LightGBM needs two quantile models. It gets its
categories already typed, as it must, and so does pyrobcnn.
"""

import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.timing import OURS, race
from experiments import r_tables
from experiments.harness import Experiment
from pyrobcnn import BayesianClassifier, BayesianRegressor, RegressionPrediction
from pyrobcnn.prediction.predictor import Predictor

# Each table with its number of training rows.
TABLES = {
    "CPS1988": (r_tables.MAIN["CPS1988"], 5000),
    "Computers": (r_tables.MAIN["Computers"], 4000),
    "mlc_churn, classes": (r_tables.MAIN["mlc_churn"], 3000),
    "credit_data, classes, with empty cells": (r_tables.MAIN["credit_data"], 3000),
    "Boston, where GPs join the networks": (r_tables.Source("MASS", "Boston", "medv"), 200),
}
_SCORED = 1000  # rows
_MANY_DRAWS = 1000
_SEEDS = 8  # of the default draws
_MEASURED = """
import sys
import pandas as pd
import pyrobcnn
from experiments.harness import peak_megabytes

rows = pd.read_parquet(sys.argv[2]).sample(int(sys.argv[3]), replace=True, random_state=0)
prediction = pyrobcnn.load(sys.argv[1]).predict(rows)
answers = prediction.tensors(), prediction.interval(0.95)
print(peak_megabytes())
"""


def typed(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))


def lightgbm(x: pd.DataFrame, y: NDArray, task: str) -> Callable[[pd.DataFrame], object]:
    from lightgbm import LGBMClassifier, LGBMRegressor

    options = {"verbose": -1, "n_jobs": torch.get_num_threads()}
    if task == "classification":
        return LGBMClassifier(**options).fit(x, y).predict_proba
    ends = [LGBMRegressor(objective="quantile", alpha=level, **options).fit(x, y) for level in (0.025, 0.975)]
    return lambda rows: [model.predict(rows) for model in ends]


def errors(posterior: Predictor, x: pd.DataFrame, y: NDArray) -> dict:
    """What the default draws lose beside many: in CRPS or NLL, and in the median row's epistemic spread."""

    def summary(num_samples: int | None, seed: int) -> tuple[Tensor, Tensor]:
        prediction = posterior.predict(x, num_samples, seed=seed, joint=True, progress=False)
        if isinstance(prediction, RegressionPrediction):
            return prediction.crps(y).mean(), prediction.epistemic_std
        return -prediction.log_prob(y).mean(), prediction.mutual_information.sqrt()

    scores, spreads = map(torch.stack, zip(*(summary(None, seed) for seed in range(_SEEDS)), strict=True))
    best_score, best_spread = summary(_MANY_DRAWS, _SEEDS)
    return {
        "loss": float(scores.mean() / best_score - 1),
        "spread_error": float((spreads / best_spread - 1).abs().median()),
    }


def races(run: Experiment, name: str) -> dict:
    source, num_training = TABLES[name]
    x, y, new, truth = r_tables.split(source, run.seed, run.size(num_training, 600))
    both = typed(pd.concat([x, new]))
    x = both[: len(x)]
    new = both[len(x) :]
    many = new.sample(run.size(16_000, 5), replace=True, random_state=0)

    is_regression = source.task == "regression"
    estimator = BayesianRegressor if is_regression else BayesianClassifier
    epochs = run.size(None, 1)
    ours = estimator(epochs=epochs, random_state=run.seed, device=run.device, verbose=False).fit(x, y)
    ours.save(run.runs / f"{name}.safetensors")
    many.to_parquet(run.runs / f"{name}.parquet")
    answers = {OURS: ours.predict_interval if is_regression else ours.predict_proba}
    if find_spec("lightgbm") or not run.smoke:
        answers["LightGBM"] = lightgbm(x, y, source.task)

    def timed(rows: pd.DataFrame, rounds: int) -> dict:
        return race({who: partial(answer, rows) for who, answer in answers.items()}, run.size(rounds, 1))

    scored = slice(run.size(_SCORED, 5))
    times = {"rows": len(many), "many": timed(many, 3), "one": timed(many[:1], 5)}
    return times | errors(ours.posterior_, new[scored], truth[scored])


def memory(run: Experiment, name: str) -> dict:
    """The peak of a new process that predicts many rows in one call, and keeps the whole prediction."""
    num_rows = 1_000_000
    files = [run.runs / f"{name}.{kind}" for kind in ("safetensors", "parquet")]
    command = [sys.executable, "-c", _MEASURED, *map(str, files), str(num_rows)]
    printed = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
    ).stdout
    return {"table": name, "rows": num_rows, "megabytes": float(printed)}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("table_speed", __doc__, argv, results=Path(__file__).parent / "results")
    run.runs = run.runs.absolute()
    run.runs.mkdir(parents=True, exist_ok=True)
    names = [*TABLES][: run.size(None, 1)]
    with warnings.catch_warnings(action="ignore"):  # of rare categories, which some test rows have
        results = {"tables": {name: run.part(name, partial(races, run, name)) for name in names}}
    if not run.smoke:
        results["memory"] = run.part("memory", partial(memory, run, names[0]))
    run.save(results)


if __name__ == "__main__":
    main()
