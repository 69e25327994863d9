"""Bayesian optimisation of Hartmann-6, and the honesty of each GP on the random rows that it starts from.

Every model meets the same starting rows and the same acquisition function, BoTorch's qLogEI. It is fitted
anew at its defaults after each batch.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.exceptions import BotorchWarning
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from matplotlib.figure import Figure
from torch import Tensor

from experiments.harness import Experiment, mean_and_spread
from pyrobcnn import fit
from pyrobcnn.guides import BaselineGuide, VSSGPGuide
from pyrobcnn.models import ExactGP, SpectralGP

FIRST_ROWS = 15
BATCH = 4
ROUNDS = 10
HARTMANN = Hartmann(6, negate=True)


def botorch_gp(run: Experiment, x: Tensor, y: Tensor) -> Model:
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def ours(make_model: Callable, make_guide: Callable, run: Experiment, x: Tensor, y: Tensor) -> Model:
    model = make_model(6)
    posterior = fit(
        model, make_guide(model), (x, y), epochs=run.size(None, 1), device=run.device, progress=False
    )
    return posterior.to_botorch()


METHODS = {
    "BoTorch's GP": botorch_gp,
    "ExactGP": partial(ours, ExactGP, BaselineGuide),
    "VSSGP": partial(ours, SpectralGP, VSSGPGuide),
    "random search": None,
}


def next_batch(run: Experiment, model: Model, best: Tensor) -> Tensor:
    acquisition = qLogExpectedImprovement(model, best, SobolQMCNormalSampler(torch.Size([run.size(128, 4)])))
    options = {"maxiter": run.size(40, 1)}
    with warnings.catch_warnings(action="ignore", category=BotorchWarning):  # of flat acquisitions
        batch, _ = optimize_acqf(
            acquisition,
            HARTMANN.bounds,
            q=BATCH,
            num_restarts=run.size(4, 1),
            raw_samples=run.size(256, 4),
            options=options,
            retry_on_optimization_warning=False,
        )
    return batch


@torch.no_grad()
def honesty(model: Model) -> dict[str, float]:
    """On new random rows, from the mean and the variance that BoTorch is given."""
    x = torch.rand(1000, 1, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    posterior = model.posterior(x, observation_noise=True)
    predictive = torch.distributions.Normal(posterior.mean.flatten(), posterior.variance.flatten().sqrt())
    y = HARTMANN(x).flatten()
    inside = (predictive.cdf(y) - 0.5).abs() < 0.475
    return {"coverage": inside.double().mean().item(), "log_likelihood": predictive.log_prob(y).mean().item()}


def one_run(run: Experiment, method: str, seed: int) -> dict:
    torch.manual_seed(run.seed + seed)
    x = torch.rand(FIRST_ROWS, 6, dtype=torch.float64)
    train = METHODS[method]
    scores = {}
    began = time.process_time()
    for _ in range(run.size(ROUNDS, 1)):
        y = HARTMANN(x)[:, None]
        if train is None:
            batch = torch.rand(BATCH, 6, dtype=torch.float64)
        else:
            model = train(run, x, y)
            scores = scores or honesty(model)
            batch = next_batch(run, model, y.max())
        x = torch.cat([x, batch])
    best = HARTMANN(x).cummax(0).values[FIRST_ROWS - 1 :: BATCH]
    return {
        "curve": best.tolist(),
        "scores": scores | {"best": best[-1].item(), "seconds": time.process_time() - began},
    }


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("optimisation", __doc__, argv)
    seeds = run.size(10, 1)
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    ax = figure.subplots()
    results = {}
    for method in METHODS:
        runs = [run.part(f"{method}-{seed}", partial(one_run, run, method, seed)) for seed in range(seeds)]
        results[method] = mean_and_spread([one["scores"] for one in runs])
        curves = torch.tensor([one["curve"] for one in runs])
        evaluations = FIRST_ROWS + BATCH * torch.arange(curves.shape[1])
        error = curves.std(0, correction=0) / seeds**0.5
        ax.plot(evaluations, curves.mean(0), label=method)
        ax.fill_between(evaluations, curves.mean(0) - error, curves.mean(0) + error, alpha=0.15)
    ax.axhline(HARTMANN.optimal_value, color="grey", linestyle=":")
    ax.set(xlabel="evaluations", ylabel="best value so far, ± a standard error")
    ax.legend(frameon=False)
    run.save({"methods": results, "seeds": seeds, "evaluations": FIRST_ROWS + BATCH * ROUNDS}, figure)


if __name__ == "__main__":
    main()
