"""Two years ahead from dates alone: `BayesianRegressor` at its defaults, against exponential smoothing."""

import itertools
import time
import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.dates import DateFormatter, YearLocator
from matplotlib.figure import Figure
from statsmodels.tsa.exponential_smoothing.ets import ETSModel

from experiments import r_series
from experiments.harness import Experiment, peak_megabytes
from pyrobcnn import BayesianRegressor
from pyrobcnn.evaluation import scores

LEVELS = (np.arange(200) + 0.5) / 200


def split(name: str, years_back: int) -> tuple[pd.DataFrame, pd.DataFrame, int]:
    frame, per_year = r_series.load(name)
    origin = len(frame) - (2 + years_back) * per_year
    return frame[:origin], frame[origin : origin + 2 * per_year], per_year


def ets(run: Experiment, name: str, years_back: int) -> dict:
    """The best by AICc of statsmodels' models, which are told the period. It forecasts by simulation."""
    (train, test, per_year), fits = split(name, years_back), []
    trends = ({}, {"trend": "add"}, {"trend": "add", "damped_trend": True})
    kinds = (("add", None), ("add", "add"), ("mul", None), ("mul", "add"), ("mul", "mul"))
    y, began = pd.Series(train.y.to_numpy()), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        for trend, (error, seasonal) in itertools.product(run.size(trends, [{}]), run.size(kinds, kinds[:1])):
            fits.append(
                ETSModel(y, error, seasonal=seasonal, seasonal_periods=per_year, **trend).fit(disp=False)
            )
        np.random.seed(run.seed)
        paths = min(fits, key=lambda fit: fit.aicc).simulate(len(test), "end", repetitions=4000).to_numpy()
    errors, (lower, upper) = (
        test.y.to_numpy() - np.quantile(paths, LEVELS, 1),
        np.quantile(paths, [0.025, 0.975], 1),
    )
    return {
        "crps": 2 * (errors * (LEVELS[:, None] - (errors < 0))).mean(),
        "coverage": ((lower <= test.y) & (test.y <= upper)).mean(),
        "seconds": time.process_time() - began,
    }


def trained(run: Experiment, train: pd.DataFrame) -> BayesianRegressor:
    return BayesianRegressor(random_state=run.seed, device=run.device, verbose=False).fit(
        train[["date"]], train.y
    )


def ours(run: Experiment, name: str, years_back: int) -> dict:
    (train, test, _), began = split(name, years_back), time.process_time()
    regressor = trained(run, train)
    prediction = regressor.predict_distribution(test[["date"]])
    lower, upper = prediction.interval(0.95)
    return scores.summary(prediction, test.y) | {
        "seconds": time.process_time() - began,
        "rows": len(test),
        "chosen": regressor.chosen_,
        "forecast": [column[:, 0].tolist() for column in (prediction.mean, lower, upper)],
    }


def both(run: Experiment, name: str, years_back: int) -> dict:
    return {"name": name, "years_back": years_back} | {
        work.__name__: run.part(f"{name}-{years_back}-{work.__name__}", partial(work, run, name, years_back))
        for work in (ours, ets)
    }


def long_series(run: Experiment) -> dict:
    """Hourly and made up, with a daily and a weekly season."""
    rng, hours = np.random.default_rng(run.seed), np.arange(run.size(20_000, 60) + 168)
    daily = 3 * np.sin(2 * np.pi * hours / 24) + np.cos(2 * np.pi * hours / 8)
    y = (
        50
        + daily
        + 2 * (hours // 24 % 7 > 4)
        + rng.normal(0, 0.05, len(hours)).cumsum()
        + rng.normal(0, 0.5, len(hours))
    )
    frame, began = (
        pd.DataFrame({"date": hours.astype("datetime64[h]").astype("datetime64[s]"), "y": y}),
        time.process_time(),
    )
    regressor = trained(run, frame[:-168])
    summary = scores.summary(regressor.predict_distribution(frame[-168:][["date"]]), y[-168:])
    return summary | {
        "seconds": time.process_time() - began,
        "megabytes": peak_megabytes(),
        "chosen": regressor.chosen_,
    }


def picture(cases: Sequence[dict]) -> Figure:
    figure = Figure(figsize=(11, 5), layout="constrained")
    for ax, case in itertools.zip_longest(figure.subplots(2, 4).flat, cases):
        if case is None:
            ax.set_axis_off()
            ax.legend(*figure.axes[0].get_legend_handles_labels(), loc="center", frameon=False)
            continue
        (train, test, per_year), (mean, lower, upper) = split(case["name"], 0), case["ours"]["forecast"]
        ax.plot(train.date[-4 * per_year :], train.y[-4 * per_year :], "k", linewidth=0.8, label="training")
        ax.plot(test.date, mean, label="forecast")
        ax.fill_between(test.date, lower, upper, alpha=0.2, lw=0, label="95% interval")
        ax.plot(test.date, test.y, "C3.", markersize=3, label="held out")
        ax.set_title(case["name"])
        ax.xaxis.set_major_locator(YearLocator(2))
        ax.xaxis.set_major_formatter(DateFormatter("%Y"))
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("forecasts", __doc__, argv)
    long = run.part("long", partial(long_series, run))  # first, so that the peak of memory is its own
    groups = {
        "main": [(name, 0) for name in r_series.MAIN],
        "earlier": [(name, back) for name in r_series.MAIN for back in (2, 4) if name != "USAccDeaths"],
        "tuning": [(name, 0) for name in r_series.TUNING],
        "unseen": [(name, 0) for name in r_series.UNSEEN],
    }
    results = {
        key: [both(run, *case) for case in run.size(cases, [("USAccDeaths", 0)])]
        for key, cases in groups.items()
    }
    figure = picture(results["main"])
    for case in itertools.chain(*results.values()):
        del case["ours"]["forecast"]
    run.save({"groups": results, "long": long}, figure)


if __name__ == "__main__":
    main()
