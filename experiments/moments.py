"""How far `predict_by_moments` and adaptive T are from T = 100, on MNIST, for each network and guide.

lenet-all is trained as in `experiments.mnist`. The others are small, and see images of half the size.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, MeanFieldGuide
from pyrobcnn.guides.base import Guide
from pyrobcnn.models import MLP, NIN, BayesianNetwork, FastNet, LeNet

SHAPE = (1, 14, 14)
# Each network, with the rate of its Bernoulli guide, and where its masks go.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], float, dict]] = {
    "MLP": (partial(MLP, SHAPE, 10), 0.3, {}),
    "LeNet": (partial(LeNet, SHAPE, widths=(12, 24, 100), padding=2), 0.3, {}),
    "NIN": (
        partial(NIN, SHAPE, widths=[16, 16, 16, 32, 32, 32, 48, 48]),
        0.2,
        {"layers": ["conv2", "conv3"], "on": "input"},
    ),
    "FastNet": (
        partial(FastNet, SHAPE, widths=(16, 32, 48)),
        0.1,
        {"layers": ["blocks.2", "head"], "on": "input", "by": "channel"},
    ),
}


def compared(run: Experiment, key: str, guide: Guide, data: datasets.Split, epochs: int) -> dict:
    posterior = fit(guide.model, guide, data.train, epochs=run.size(epochs, 1), **run.fit_options(key))
    x, y, began = data.x_test, data.y_test, time.process_time()
    sampled, between = posterior.predict(x, run.size(100, 3), seed=run.seed), time.process_time()
    carried, ended = posterior.predict_by_moments(x), time.process_time()
    ours, theirs = carried.mutual_information, sampled.mutual_information
    # Under mean field the rows share their first few draws, so one call's ratio is itself noisy.
    seeds = range(run.seed + 1, run.seed + 1 + run.size(5, 1))
    adaptive = [posterior.predict(x, run.size(100, 7), seed=seed, adaptive=True) for seed in seeds]
    ratios = [float(prediction.mutual_information.mean() / theirs.mean()) for prediction in adaptive]
    return {
        "same_labels": (carried.labels == sampled.labels).double().mean().item(),
        "sampled": scores.summary(sampled, y),
        "by_moments": scores.summary(carried, y),
        "rank_correlation": float(spearmanr(ours, theirs).statistic),
        "information_ratio": float(ours.mean() / theirs.mean()),
        "adaptive_ratio": [mean(ratios), min(ratios), max(ratios)],
        "speed_up": (between - began) / (ended - between),
    }


def small(run: Experiment, name: str, family: str, data: datasets.Split) -> dict:
    torch.manual_seed(run.seed)
    make, rate, masks = NETWORKS[name]
    model = BayesianNetwork(make())
    guides = {
        "Bernoulli": partial(BernoulliGuide, drop_prob=rate, **masks),
        "concrete": partial(ConcreteGuide, **masks),
        "mean-field": MeanFieldGuide,
    }
    return compared(run, f"{name}-{family}", guides[family](model), data, 6)


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("moments", __doc__, argv)
    data = datasets.mnist(run.data)
    halved = datasets.Split(
        F.avg_pool2d(data.x[:10_000], 2),
        data.y[:10_000],
        F.avg_pool2d(data.x_test[:1000], 2),
        data.y_test[:1000],
    )
    guide = BernoulliGuide(BayesianNetwork(LeNet()))
    cases = {"lenet-all, Bernoulli": partial(compared, run, "lenet-all", guide, data, 6)} | {
        f"{name}, {family}": partial(small, run, name, family, halved)
        for name in NETWORKS
        for family in run.size(("Bernoulli", "concrete", "mean-field"), ["mean-field"])
    }
    run.save({"cases": {key: run.part(key, work) for key, work in cases.items()}})


if __name__ == "__main__":
    main()
