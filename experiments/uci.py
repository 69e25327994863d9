"""Nine UCI sets, splits 0–4: `BayesianRegressor` at its defaults, against Gal's tuned MC dropout."""

import csv
import time
from collections.abc import Sequence
from functools import partial
from statistics import mean

from experiments import datasets
from experiments.harness import Experiment, mean_and_spread
from pyrobcnn import BayesianRegressor
from pyrobcnn.evaluation import scores

SETS = (
    *("bostonHousing", "concrete", "energy", "kin8nm", "naval-propulsion-plant", "power-plant"),
    *("protein-tertiary-structure", "wine-quality-red", "yacht"),
)


def one_fit(run: Experiment, name: str, method: str, split: int) -> dict:
    data, began = datasets.uci(run.data, name, split), time.perf_counter()
    options = {"epochs": run.size(None, 1), "random_state": run.seed, "device": run.device, "verbose": False}
    try:
        regressor = BayesianRegressor(method, **options).fit(data.x.numpy(), data.y.numpy())
    except ValueError as error:
        if "GB of memory" not in str(error):
            raise
        return {"refused": str(error)}
    summary = scores.summary(regressor.predict_distribution(data.x_test.numpy()), data.y_test)
    return {"scores": summary | {"seconds": time.perf_counter() - began}, "weights": regressor.weights_}


def over_splits(run: Experiment, name: str, method: str) -> dict:
    fits = [
        run.part(f"{name}-{method}-{split}", partial(one_fit, run, name, method, split))
        for split in range(run.size(5, 1))
    ]
    if "refused" in fits[0]:
        return fits[0]
    names = sorted({name for one in fits for name in one["weights"]})
    chosen = (
        {"weights": {name: mean(one["weights"].get(name, 0) for one in fits) for name in names}}
        if names
        else {}
    )
    return mean_and_spread([one["scores"] for one in fits]) | chosen


def published(run: Experiment, name: str) -> dict[str, float]:
    with datasets.existing(run.data, "UCI_Datasets", "mc_dropout_published.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["dataset"] == name and int(row["split"]) < 5]
    return {key: mean(float(row[key]) for row in rows) for key in ("rmse", "log_likelihood")}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("uci", __doc__, argv)
    results = {
        name: {"published": published(run, name), "auto": over_splits(run, name, "auto")}
        for name in run.size(SETS, SETS[:1])
    }
    wins = sum(r["auto"]["log_likelihood"][0] >= r["published"]["log_likelihood"] for r in results.values())
    print(f"auto is at least as good as the published MC dropout on {wins} of {len(results)} sets")
    run.save({"sets": results, "wins": wins})


if __name__ == "__main__":
    main()
