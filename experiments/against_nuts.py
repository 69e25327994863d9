"""Every guide against NUTS, on one small network: a curve with a gap, and the yacht data.

All methods share the model: 20 tanh units, a N(0, 1) prior, and one fixed noise level, since NUTS samples
only what has a prior. A second, independent run of NUTS shows how much distance is just sampling error.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoMultivariateNormal, init_to_value
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor, nn

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import Ensemble, Posterior, RegressionPrediction, fit, load
from pyrobcnn.evaluation import plots, scores
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, GaussianLikelihood

WIDTH, STEPS, RATES = 20, 4000, (0.003, 0.01, 0.03, 0.1)
WARMUP, DRAWS, CHAINS, TREE_DEPTH = 200, 250, 2, 9
NOISE = {"gap": 0.1, "yacht": 0.05}  # of the standardised target
GRID = torch.linspace(-3, 3, 121)[:, None]
LEVELS = [(index + 0.5) / 20 for index in range(20)]


def pyros(kind: type, model: BayesianNetwork, **options: int) -> nn.Module:
    """From the same first weights and scales as `MeanFieldGuide`."""
    return kind(model, init_loc_fn=init_to_value(values=model.starting_values()), init_scale=0.01, **options)


# Each method's guide, and its number of networks.
METHODS: dict[str, tuple[Callable[[BayesianNetwork], nn.Module], int]] = {
    "point": (PointGuide, 1),
    "ensemble of five": (PointGuide, 5),
    "Bernoulli": (BernoulliGuide, 1),
    "concrete": (ConcreteGuide, 1),
    "mean-field": (MeanFieldGuide, 1),
    "low rank": (partial(pyros, AutoLowRankMultivariateNormal, rank=10), 1),
    "full covariance": (partial(pyros, AutoMultivariateNormal), 1),
}


def gap() -> datasets.Split:
    """Made up. The test rows lie in the gap too."""
    generator = torch.Generator().manual_seed(0)
    sides = 0.6 + torch.rand(40, 1, generator=generator)
    x = torch.cat([-sides[:20], sides[20:], 3.2 * torch.rand(200, 1, generator=generator) - 1.6])
    y = (2.5 * x).sin() + 0.3 * x + NOISE["gap"] * torch.randn(240, 1, generator=generator)
    return datasets.Split(x[:40], y[:40], x[40:], y[40:])


def new_model(name: str, data: datasets.Split, seed: int) -> BayesianNetwork:
    torch.manual_seed(seed)
    net = MLP(data.x.shape[1], widths=[WIDTH], activation="tanh")
    return BayesianNetwork(net, GaussianLikelihood(noise=NOISE[name], learn=False), len(data.x))


def by_nuts(run: Experiment, name: str, data: datasets.Split, seed: int) -> Posterior:
    """On the model's density written out in plain torch, which spares NUTS the cost of tracing."""
    model, chains = new_model(name, data, seed), []
    shapes = model.latents()

    def sites(flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([shape.numel() for shape in shapes.values()], -1)
        return {site: part.unflatten(-1, shapes[site]) for site, part in zip(shapes, parts, strict=True)}

    def energy(position: dict[str, Tensor]) -> Tensor:
        first, first_bias, second, second_bias = sites(position["flat"]).values()
        f = F.linear(F.linear(data.x, first, first_bias).tanh(), second, second_bias)
        return (
            ((f.flatten() - data.y.flatten()) / NOISE[name]).square().sum() + position["flat"].square().sum()
        ) / 2

    def log_joint(flat: Tensor) -> Tensor:
        return poutine.trace(poutine.condition(model, sites(flat))).get_trace(*data.train).log_prob_sum()

    for _ in range(CHAINS):
        start = 0.3 * torch.randn(sum(shape.numel() for shape in shapes.values()))
        drop = energy({"flat": start}) - energy({"flat": 0 * start})
        torch.testing.assert_close(drop, log_joint(0 * start) - log_joint(start), rtol=1e-3, atol=0.1)
        kernel = NUTS(potential_fn=energy, max_tree_depth=run.size(TREE_DEPTH, 1))
        mcmc = MCMC(
            kernel, run.size(DRAWS, 4), run.size(WARMUP, 1), {"flat": start}, disable_progbar=run.smoke
        )
        mcmc.run()
        chains.append(mcmc.get_samples()["flat"])
    return Posterior.from_samples(model, sites(torch.stack(chains)))


def by_svi(
    run: Experiment, name: str, data: datasets.Split, method: str, lr: float, members: int
) -> Ensemble:
    fits = []
    for seed in range(run.seed, run.seed + members):
        model = new_model(name, data, seed)
        options = {
            "epochs": run.size(STEPS, 2),
            "batch_size": len(data.x),
            "lr": lr,
            "progress": not run.smoke,
        }
        fits.append(fit(model, METHODS[method][0](model), data.train, seed=seed, device="cpu", **options))
    return Ensemble(fits)


def kept(run: Experiment, key: str, train: Callable[[], Posterior | Ensemble]) -> Posterior | Ensemble:
    """The trained model, from `--runs` if it is there. Its metadata holds the CPU time that it took."""

    def train_and_save() -> float:
        began, result = time.process_time(), train()
        seconds = time.process_time() - began
        result.save(run.runs / f"{key}.safetensors")
        return seconds

    seconds = run.part(key, train_and_save)
    result = load(run.runs / f"{key}.safetensors")
    result.metadata["seconds"] = seconds
    return result


def tuned(run: Experiment, name: str, data: datasets.Split, method: str) -> Posterior | Ensemble:
    """At the learning rate with the best training objective, so that no held-out row decides it."""

    def final_loss(lr: float) -> float:
        trial = kept(run, f"{name}-{method}-{lr}", partial(by_svi, run, name, data, method, lr, 1))
        return float(torch.tensor(trial.members[0].history.loss[-200:]).mean())

    lr, members = min(run.size(RATES, RATES[:1]), key=final_loss), METHODS[method][1]
    key = f"{name}-{method}-{lr}" + "-all" * (members > 1)
    result = kept(run, key, partial(by_svi, run, name, data, method, lr, members))
    result.metadata["lr"] = lr
    return result


def quantiles(prediction: RegressionPrediction) -> Tensor:
    return torch.stack([prediction.quantile(level) for level in LEVELS])


def compare(run: Experiment, name: str, data: datasets.Split, scale: float) -> tuple[dict, dict]:
    """Each method's results in the units of the target, whose spread is `scale`, and the methods."""
    trained = {
        label: kept(run, f"{name}-{label}", partial(by_nuts, run, name, data, run.seed + CHAINS * index))
        for index, label in enumerate(["NUTS", "NUTS again"])
    }
    trained |= {method: tuned(run, name, data, method) for method in METHODS}
    draws, results = run.size(CHAINS * DRAWS, 2), {}
    predictions = {label: one.predict(data.x_test, draws, seed=run.seed) for label, one in trained.items()}
    reference = quantiles(predictions["NUTS"])
    for label, prediction in predictions.items():
        results[label] = trained[label].metadata | {
            "distance": scale * (quantiles(prediction) - reference).abs().mean().item(),
            "log_likelihood": scores.log_likelihood(prediction, data.y_test)
            - torch.tensor(scale).log().item(),
            "coverage": scores.coverage(prediction, data.y_test),
        }
    chains = [
        trained[label].predict(data.x_test, return_samples=True).samples for label in ("NUTS", "NUTS again")
    ]
    r_hat = split_gelman_rubin(torch.cat(chains).unflatten(0, (2 * CHAINS, -1))).nan_to_num(1, 1e9)
    return {"methods": results, "largest_r_hat": r_hat.max().item()}, trained


def picture(run: Experiment, data: datasets.Split, trained: dict) -> Figure:
    figure = Figure(figsize=(12, 5.4), layout="constrained")
    shown = [label for label in trained if label != "NUTS again"]
    reference = trained["NUTS"].predict(GRID).interval()
    for ax, label in zip(figure.subplots(2, 4, sharex=True, sharey=True).flat, shown, strict=True):
        plots.bands(
            ax, GRID, trained[label].predict(GRID, run.size(400, 2), seed=0, joint=True), data=data.train
        )
        for end, name in zip(reference, ("NUTS's observation band", None), strict=True):
            ax.plot(GRID, end, "C3--", linewidth=0.9, label=name)
        ax.set(title=label, xlim=(-3, 3), ylim=(-3.2, 3.2))
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("against_nuts", __doc__, argv)
    raw = datasets.uci(run.data, run.size("yacht", "bostonHousing"), 0)
    on_gap, trained = compare(run, "gap", gap(), 1.0)
    yacht = datasets.Split(*(values.float() for values in raw.standardised()))
    on_yacht, _ = compare(run, "yacht", yacht, raw.y.std().item())
    run.save({"sets": {"gap": on_gap, "yacht": on_yacht}}, picture(run, gap(), trained))


if __name__ == "__main__":
    main()
