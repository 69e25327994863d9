"""One LeNet on MNIST under each guide, against a temperature-scaled point estimate and an ensemble."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import BayesianNetwork, LeNet


@dataclass(frozen=True)
class Settings:
    epochs: int
    draws: int
    unfamiliar_images: int
    cut: str = ""


PRESETS = {
    "paper": Settings(epochs=100, draws=100, unfamiliar_images=10_000),
    "cpu": Settings(
        3, 50, 2000, cut="3 epochs for 100; T = 50 for 100; 2,000 Fashion-MNIST images for 10,000"
    ),
}
# Each method's guide, at its defaults, and its number of networks.
METHODS = {
    "point": (PointGuide, 1),
    "ensemble of five": (PointGuide, 5),
    "mean-field": (MeanFieldGuide, 1),
    "Bernoulli, element": (BernoulliGuide, 1),
    "Bernoulli, channel": (partial(BernoulliGuide, by="channel"), 1),
    "concrete": (ConcreteGuide, 1),
}


def one_method(run: Experiment, method: str, data: datasets.Split, unfamiliar: Tensor) -> dict:
    (make_guide, members), own = METHODS[method], data.validation(run.size(1 / 30, 0.25))
    num_draws = 1 if make_guide is PointGuide else run.size(run.settings.draws, 2)
    x, rows = torch.cat([data.x_test, unfamiliar]), len(data.x_test)
    logits: dict[str, list[Tensor]] = {"plain": [], "with_temperature": []}
    costs: dict[str, Any] = {"parameters": 0, "train_seconds": 0, "predict_seconds": 0}
    for member in range(members):
        torch.manual_seed(run.seed + member)
        model = BayesianNetwork(LeNet(widths=run.size((20, 50, 500), (2, 2, 4))))
        options = run.fit_options(f"{'point' if members > 1 else method}-{member}") | {
            "seed": run.seed + member
        }
        posterior = fit(
            model, make_guide(model), own.train, epochs=run.size(run.settings.epochs, 1), **options
        )
        began = time.perf_counter()
        prediction = posterior.predict(x, num_draws, seed=run.seed, return_samples=True)
        costs["predict_seconds"] += (time.perf_counter() - began) * rows / len(x)
        costs["train_seconds"] += posterior.history.seconds[-1]
        costs["parameters"] += sum(p.numel() for p in posterior.guide.parameters())
        temperature = posterior.calibrate(own.x_test, own.y_test, num_samples=num_draws).calibration
        logits["plain"].append(prediction.samples)
        logits["with_temperature"].append(prediction.samples / temperature)

    def judged(each: Tensor) -> dict[str, float]:
        test, others = (model.likelihood.predict(part) for part in each.tensor_split([rows], dim=1))
        return scores.summary(test, data.y_test) | {"auroc": scores.auroc(test.entropy, others.entropy)}

    rates = {"drop_probs": posterior.guide.drop_probs} if make_guide is ConcreteGuide else {}
    return {name: judged(torch.cat(parts)) for name, parts in logits.items()} | costs | rates


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("guide_swap", __doc__, argv, PRESETS)
    data, unfamiliar = (
        datasets.mnist(run.data),
        datasets.fashion_mnist(run.data)[: run.settings.unfamiliar_images],
    )
    run.save({"methods": {m: run.part(m, partial(one_method, run, m, data, unfamiliar)) for m in METHODS}})


if __name__ == "__main__":
    main()
