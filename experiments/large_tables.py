"""kin40k and pol, split 0: fVSSGP against a hand-written GPyTorch SVGP, by wall time.

The SVGP is given every advantage: float32, natural gradients, no Pyro, and the best of several
settings on a validation split. Scoring is off the clock for both.
"""

import time
from collections.abc import Sequence
from functools import partial

import gpytorch
import torch
from matplotlib.figure import Figure
from torch import Tensor

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import Posterior, RegressionPrediction, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import FactorisedGuide
from pyrobcnn.models import SpectralGP

SECONDS = 60
# Inducing points, batch size, Adam's rate, and the natural gradient's rate.
SVGP_SETTINGS = [(256, 1024, 0.1, 0.3), (512, 1024, 0.1, 0.3), (512, 1024, 0.03, 0.1), (1024, 2048, 0.1, 0.5)]
SHORT = {"num_features": 200, "steps": 500, "lr": 0.1}  # chosen on kin40k's validation split

Curve = list[dict[str, float]]


class PeerSVGP(gpytorch.models.ApproximateGP):
    def __init__(self, points: Tensor) -> None:
        q = gpytorch.variational.NaturalVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, q))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=points.shape[1]))
        self.kernel.base_kernel.lengthscale = points.shape[1] ** 0.5
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()
        self.likelihood.noise = 0.04  # the same start as fVSSGP's

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    @torch.no_grad()
    def predict(self, x: Tensor) -> RegressionPrediction:
        f = self.eval()(x)
        std = self.likelihood(f).stddev[:, None]
        return RegressionPrediction(mean=f.mean[:, None], std=std, epistemic_std=f.stddev[:, None])


def svgp_curve(data: datasets.Split, settings: Sequence[float], seconds: float) -> Curve:
    x, y, x_test, y_test = (values.float() for values in data)
    points, batch, *rates = settings
    model = PeerSVGP(x[torch.randperm(len(x))[: int(points)]])
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x))
    optimisers = [
        torch.optim.Adam(model.hyperparameters()),
        gpytorch.optim.NGD(model.variational_parameters(), len(x)),
    ]
    curve, spent = [], 0.0
    while spent < seconds:
        began, rows = time.perf_counter(), torch.randint(len(x), (int(batch),))
        model.train().zero_grad()
        (-elbo(model(x[rows]), y[rows])).backward()
        for optimiser, rate in zip(optimisers, rates, strict=True):
            optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - spent / seconds))
            optimiser.step()
        spent += time.perf_counter() - began
        if spent >= seconds * (len(curve) + 1) / 12:
            curve.append({"seconds": spent} | scores.summary(model.predict(x_test), y_test))
    return curve


def fvssgp_curve(run: Experiment, data: datasets.Split, settings: dict) -> Curve:
    curve = []

    def record(posterior: Posterior) -> None:
        score = scores.summary(posterior.predict(data.x_test), data.y_test)
        curve.append({"seconds": posterior.history.seconds[-1]} | score)

    model = SpectralGP(data.x.shape[1], num_features=settings.get("num_features"), num_data=len(data.x))
    epochs = round(settings["steps"] * 512 / len(data.x)) if settings else None
    options = {"epochs": run.size(epochs, 2), "lr": settings.get("lr"), "seed": run.seed, "device": "cpu"}
    fit(model, FactorisedGuide(model), data.train, callback=record, **options)
    return curve


def compare(run: Experiment, name: str) -> dict:
    data, seconds = datasets.large(run.data, name), run.size(SECONDS, 0.01)
    tuning = {
        settings: run.part(f"{name}-tune-{index}", partial(svgp_curve, data.validation(), settings, seconds))[
            -1
        ]
        for index, settings in enumerate(run.size(SVGP_SETTINGS, [(8, 16, 0.1, 0.1)]))
    }
    best = max(tuning, key=lambda settings: tuning[settings]["log_likelihood"])
    curves = {
        "SVGP, tuned": run.part(f"{name}-svgp", partial(svgp_curve, data, best, seconds)),
        "fVSSGP, short": run.part(f"{name}-short", partial(fvssgp_curve, run, data, SHORT)),
        "fVSSGP, defaults": run.part(f"{name}-defaults", partial(fvssgp_curve, run, data, {})),
    }
    target = curves["SVGP, tuned"][-1]["log_likelihood"]
    return {
        "svgp_settings": best,
        "svgp_validation": [[*settings, score["log_likelihood"]] for settings, score in tuning.items()],
        "final": {method: curve[-1] for method, curve in curves.items()},
        "seconds_to_match": {
            method: next((point["seconds"] for point in curve if point["log_likelihood"] >= target), None)
            for method, curve in curves.items()
        },
        "curves": {
            m: {key: [p[key] for p in c] for key in ("seconds", "log_likelihood")} for m, c in curves.items()
        },
    }


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("large_tables", __doc__, argv)
    results = {name: compare(run, name) for name in ("kin40k", "pol")}
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for ax, (name, result) in zip(figure.subplots(1, 2, sharey=True), results.items(), strict=True):
        for method, curve in result.pop("curves").items():
            ax.plot(curve["seconds"], curve["log_likelihood"], label=method)
        ax.axhline(result["final"]["SVGP, tuned"]["log_likelihood"], color="C0", linestyle=":", linewidth=1)
        ax.set(
            title=name,
            xlabel="seconds of training",
            ylabel="test log-likelihood",
            xlim=(0, None),
            ylim=(-0.5, 1.3),
        )
    ax.legend(frameon=False, loc="lower right")
    run.save({"sets": results, "short": SHORT}, figure)


if __name__ == "__main__":
    main()
