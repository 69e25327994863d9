"""Solar irradiance with five gaps: the exact GP and approximations of size K = 50, over five seeds."""

from collections.abc import Sequence
from functools import partial

import torch
from matplotlib.figure import Figure

from experiments import datasets
from experiments.harness import Experiment, mean_and_spread
from pyrobcnn import fit, load
from pyrobcnn.evaluation import plots, scores
from pyrobcnn.guides import BaselineGuide, VSSGPGuide
from pyrobcnn.models import SGPR, ExactGP, SpectralGP

spectral = partial(SpectralGP, 1, num_features=50)
METHODS = {
    "exact GP": (partial(ExactGP, 1), BaselineGuide),
    "SGPR": (partial(SGPR, 1, num_inducing=50), BaselineGuide),
    "SSGP": (spectral, partial(VSSGPGuide, frequencies="point")),
    "RFF": (spectral, partial(VSSGPGuide, frequencies="fixed")),
    "VSSGP alone": (spectral, partial(VSSGPGuide, backstop=False)),
    "VSSGP": (spectral, VSSGPGuide),
}


def score(run: Experiment, data: datasets.Split, method: str, seed: int) -> dict[str, float]:
    make_model, make_guide = METHODS[method]
    model = make_model()
    guide = make_guide(model, restarts=run.size(None, 1))
    posterior = fit(
        model, guide, data.train, epochs=run.size(None, 1), seed=run.seed + seed, device=run.device
    )
    posterior.save(run.runs / f"{method}-{seed}.safetensors")
    return {
        f"{part}_{name}": value
        for part, (x, y) in {"train": data.train, "test": (data.x_test, data.y_test)}.items()
        for name, value in scores.summary(posterior.predict(x), y).items()
    }


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("solar", __doc__, argv)
    data, seeds, results = datasets.solar(run.data), run.size(5, 1), {}
    grid = torch.linspace(-1.8, 1.8, 700)
    figure = Figure(figsize=(9, 10), layout="constrained")
    for ax, method in zip(figure.subplots(len(METHODS), sharex=True, sharey=True), METHODS, strict=True):
        runs = [
            run.part(f"{method}-{seed}", partial(score, run, data, method, seed)) for seed in range(seeds)
        ]
        results[method] = mean_and_spread(runs)
        plots.bands(ax, grid, load(run.runs / f"{method}-0.safetensors").predict(grid), data=data.train)
        ax.plot(data.x_test, data.y_test, "C3.", markersize=2.5, label="held out")
        ax.set(ylabel=method, xlim=(-1.8, 1.8), ylim=(-3, 3.5))
    ax.set_xlabel("time, standardised")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    run.save({"methods": results, "seeds": seeds}, figure)


if __name__ == "__main__":
    main()
