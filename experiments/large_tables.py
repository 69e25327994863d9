"""kin40k and pol, split 0: pyrobcnn's GPs against a hand-written GPyTorch SVGP, by CPU time.

The SVGP is given every advantage: float32, natural gradients, no Pyro, and a search of its settings on a
validation split. Scoring is off the clock for both.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import gpytorch
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from matplotlib.figure import Figure
from torch import Tensor

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import Posterior, RegressionPrediction, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, FactorisedGuide
from pyrobcnn.models import ExactGP, SpectralGP

SECONDS = 120
# Chosen on the validation splits.
SHORT = {"num_features": 200, "steps": 500, "lr": 0.1}
LONG = {"num_features": 1000, "steps": 4000}
EXACT = {"kernel": "matern32", "max_fit_rows": 2000}

Curve = list[dict[str, float]]


class Setting(NamedTuple):
    points: int = 512  # inducing ones. A batch has twice as many rows, and at least 1,024
    rate: float = 0.1  # Adam's. The natural gradient's is three times that, up to 0.5
    matern: bool = False  # 3/2, in place of the squared exponential


class PeerSVGP(gpytorch.models.ApproximateGP):
    def __init__(self, points: Tensor, matern: bool) -> None:
        q = gpytorch.variational.NaturalVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, q))
        self.mean = gpytorch.means.ConstantMean()
        base = partial(gpytorch.kernels.MaternKernel, 1.5) if matern else gpytorch.kernels.RBFKernel
        self.kernel = gpytorch.kernels.ScaleKernel(base(ard_num_dims=points.shape[1]))
        self.kernel.base_kernel.lengthscale = points.shape[1] ** 0.5
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()
        self.likelihood.noise = 0.04  # the same start as fVSSGP's

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    @torch.no_grad()
    def predict(self, x: Tensor) -> RegressionPrediction:
        f = self.eval()(x)
        return RegressionPrediction.from_moments(f.mean, self.likelihood(f).stddev)


def svgp_curve(data: datasets.Split, setting: Setting, seconds: float) -> Curve:
    x, y, x_test, y_test = (values.float() for values in data)
    batch, rates = max(1024, 2 * setting.points), (setting.rate, min(3 * setting.rate, 0.5))
    model = PeerSVGP(x[torch.randperm(len(x))[: setting.points]], setting.matern)
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x))
    optimisers = [
        torch.optim.Adam(model.hyperparameters()),
        gpytorch.optim.NGD(model.variational_parameters(), len(x)),
    ]
    curve, spent = [], 0.0
    while spent < seconds:
        began, rows = time.process_time(), torch.randint(len(x), (batch,))
        model.train().zero_grad()
        try:
            (-elbo(model(x[rows]), y[rows])).backward()
        except (NanError, NotPSDError):
            return [{"seconds": spent, "log_likelihood": -99.0}]
        for optimiser, rate in zip(optimisers, rates, strict=True):
            optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - spent / seconds))
            optimiser.step()
        spent += time.process_time() - began
        if spent >= seconds * (len(curve) + 1) / 12:
            curve.append({"seconds": spent} | scores.summary(model.predict(x_test), y_test))
    return curve


def tuned(score: Callable[[Setting], float]) -> dict[Setting, float]:
    """The kernel, the points and then the rate. The last two end with a worse value on each side."""
    tried = {setting: score(setting) for setting in (Setting(), Setting(matern=True))}
    for name, factor in (("points", 2), ("rate", 3)):
        while True:
            best = max(tried, key=tried.__getitem__)
            value = getattr(best, name)
            sides = [
                best._replace(**{name: type(value)(round(v, 6))}) for v in (value / factor, value * factor)
            ]
            if not (untried := [side for side in sides if side not in tried]):
                break
            tried[untried[0]] = score(untried[0])
    return tried


def fvssgp_curve(run: Experiment, data: datasets.Split, settings: dict) -> Curve:
    curve, began = [], time.process_time()

    def record(posterior: Posterior) -> None:
        nonlocal began
        spent = time.process_time() - began
        curve.append({"seconds": spent} | scores.summary(posterior.predict(data.x_test), data.y_test))
        began = time.process_time() - spent

    model = SpectralGP(data.x.shape[1], num_features=settings.get("num_features"), num_data=len(data.x))
    epochs = round(settings["steps"] * 512 / len(data.x)) if settings else None
    options = {"epochs": run.size(epochs, 2), "lr": settings.get("lr"), "seed": run.seed, "device": "cpu"}
    fit(model, FactorisedGuide(model, backstop=False), data.train, callback=record, **options)
    return curve


def exact_point(run: Experiment, data: datasets.Split) -> Curve:
    """Its time includes the prediction, which factorises the kernel's matrix."""
    model, began = ExactGP(data.x.shape[1], **EXACT), time.process_time()
    posterior = fit(
        model, BaselineGuide(model), data.train, epochs=run.size(2, 1), seed=run.seed, device="cpu"
    )
    prediction = posterior.predict(data.x_test)
    return [{"seconds": time.process_time() - began} | scores.summary(prediction, data.y_test)]


def compare(run: Experiment, name: str) -> dict:
    data, seconds = datasets.large(run.data, name), run.size(SECONDS, 0.01)

    def score(setting: Setting) -> float:
        key = "-".join(map(str, [name, "tune", *setting]))
        return run.part(key, partial(svgp_curve, data.validation(), setting, seconds))[-1]["log_likelihood"]

    tuning = {Setting(8): score(Setting(8))} if run.smoke else tuned(score)
    best = max(tuning, key=tuning.__getitem__)
    methods = {
        "SVGP, tuned": partial(svgp_curve, data, best, seconds),
        "fVSSGP, short": partial(fvssgp_curve, run, data, SHORT),
        "fVSSGP, defaults": partial(fvssgp_curve, run, data, {}),
    }
    if name == "pol":
        methods["exact GP"] = partial(exact_point, run, data)
    else:  # too large for the exact GP
        methods["fVSSGP, long"] = partial(fvssgp_curve, run, data, LONG)
    curves = {method: run.part(f"{name}-{method}", work) for method, work in methods.items()}
    target = curves["SVGP, tuned"][-1]["log_likelihood"]
    return {
        "svgp_settings": best._asdict(),
        "svgp_validation": [
            setting._asdict() | {"log_likelihood": value} for setting, value in tuning.items()
        ],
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
            ax.plot(curve["seconds"], curve["log_likelihood"], "o-", markevery=[-1], label=method)
        ax.axhline(result["final"]["SVGP, tuned"]["log_likelihood"], color="C0", linestyle=":", linewidth=1)
        ax.set(
            title=name,
            xlabel="CPU seconds",
            ylabel="test log-likelihood",
            xlim=(0, None),
            ylim=(-0.5, 1.4),
        )
        ax.legend(frameon=False, loc="lower right")
    run.save({"sets": results, "short": SHORT, "long": LONG, "exact": EXACT}, figure)


if __name__ == "__main__":
    main()
