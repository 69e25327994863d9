"""The time and peak memory of one full-batch step, as N and K grow tenfold, and a fit to a million rows."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure

from experiments.harness import Experiment, peak_megabytes
from pyrobcnn import fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import FactorisedGuide, VSSGPGuide
from pyrobcnn.models import SpectralGP

GUIDES = {"fVSSGP": FactorisedGuide, "VSSGP": VSSGPGuide}
SIZES = [(10_000, 100), (100_000, 100), (1_000_000, 100), (10_000, 1000), (100_000, 1000)]


def made_up(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(rows, 8)
    return x, x[:, 0].sin() * x[:, 1] + x[:, 2].cos() + 0.1 * torch.randn(rows)


def step(method: str, rows: int, features: int) -> dict[str, float]:
    model, data = SpectralGP(8, num_features=features), made_up(rows)
    options = {"batch_size": rows, "optimizer": torch.optim.Adam, "device": "cpu", "progress": False}
    seconds = fit(model, GUIDES[method](model, backstop=False), data, epochs=2, **options).history.seconds
    return {"seconds": seconds[1] - seconds[0], "megabytes": peak_megabytes()}


def whole_fit(rows: int) -> dict[str, float]:
    model, (x, y), began = SpectralGP(8, num_data=rows), made_up(2000), time.perf_counter()
    posterior = fit(
        model, FactorisedGuide(model, backstop=False), made_up(rows), epochs=1, device="cpu", seed=0
    )
    measured = {"rows": rows, "seconds": time.perf_counter() - began, "megabytes": peak_megabytes()}
    return measured | {"features": model.num_features, "rmse": scores.rmse(posterior.predict(x), y)}


def in_new_process(work: Callable[..., Any], *args: Any) -> Any:
    """A process's peak memory never falls, so each measurement needs its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, args)


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("gp_scaling", __doc__, argv)
    isolated = run.size(in_new_process, lambda work, *args: work(*args))
    steps = [
        {"method": method, "rows": rows, "features": features}
        | run.part(f"{method}-{rows}-{features}", partial(isolated, step, method, rows, features))
        for method in GUIDES
        for rows, features in run.size(SIZES, [(20, 2), (40, 2)])
    ]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    time_ax, memory_ax = figure.subplots(1, 2, sharex=True)
    for method, features in dict.fromkeys((s["method"], s["features"]) for s in steps):
        line = [s for s in steps if (s["method"], s["features"]) == (method, features)]
        for ax, key in ((time_ax, "seconds"), (memory_ax, "megabytes")):
            ax.plot(
                [s["rows"] for s in line], [s[key] for s in line], "o-", label=f"{method}, K = {features}"
            )
    time_ax.set(xlabel="rows", ylabel="seconds a step", xscale="log", yscale="log")
    memory_ax.set(xlabel="rows", ylabel="peak MB of the process", ylim=(0, None))
    memory_ax.legend(frameon=False)
    million = run.part("whole", partial(isolated, whole_fit, run.size(1_000_000, 50)))
    run.save({"steps": steps, "whole_fit": million}, figure)


if __name__ == "__main__":
    main()
