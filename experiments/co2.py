"""Mauna Loa CO₂: spectral mixtures from their default start, carried through five held-out years."""

from collections.abc import Sequence
from functools import partial

import torch
from matplotlib.figure import Figure

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import fit
from pyrobcnn.evaluation import plots, scores
from pyrobcnn.guides import BaselineGuide, VSSGPGuide
from pyrobcnn.models import ExactGP, SpectralGP

with_trend = partial(SpectralGP, num_features=20, trend=True)
with_line = partial(SpectralGP, num_features=20, linear_mean=True)
alone = partial(VSSGPGuide, backstop=False)
METHODS = {
    "VSSGP with a trend": (with_trend, VSSGPGuide),
    "VSSGP with a trend, alone": (with_trend, alone),
    "VSSGP": (with_line, VSSGPGuide),
    "VSSGP alone": (with_line, alone),
    "exact GP": (partial(ExactGP, max_fit_rows=800, linear_mean=True), BaselineGuide),
}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("co2", __doc__, argv)
    data, results = datasets.co2(), {}
    x, y = (values[:: run.size(1, 20)] for values in data.train)
    grid = torch.linspace(1990, 2002, 600, dtype=torch.float64)
    figure = Figure(figsize=(9, 11), layout="constrained")
    for ax, method in zip(figure.subplots(len(METHODS), sharex=True, sharey=True), METHODS, strict=True):
        make_model, make_guide = METHODS[method]
        model = make_model(1, kernel="spectral_mixture")
        guide = make_guide(model, restarts=run.size(None, 1))
        options = {"seed": run.seed, "device": run.device, "checkpoint": run.runs / f"{method}.safetensors"}
        posterior = fit(model, guide, (x, y), epochs=run.size(None, 1), **options)
        results[method] = scores.summary(posterior.predict(data.x_test), data.y_test)
        results[method]["seconds"] = posterior.history.seconds[-1]
        if isinstance(model, SpectralGP):
            results[method]["periods"] = model.period[int(not model.has_trend) :, 0].tolist()
        plots.bands(ax, grid, posterior.predict(grid), data=data.train)
        ax.plot(data.x_test, data.y_test, "C3.", markersize=2.5, label="held out")
        ax.set(title=method, ylabel="CO₂ in ppm", xlim=(1990, 2002), ylim=(348, 380))
    ax.set_xlabel("year")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    print(results)
    run.save({"methods": results}, figure)


if __name__ == "__main__":
    main()
