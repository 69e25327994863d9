"""Active learning on MNIST: accuracy against the number of labels, for BALD, BatchBALD and random choice."""

from collections.abc import Sequence
from functools import partial

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor
from torch.utils.data import TensorDataset

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import Posterior, acquire, fit
from pyrobcnn.data.images.augment import Augmentation, Augmented
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, LeNet

METHODS = {"random": "random choice", "bald": "BALD", "batchbald": "BatchBALD"}
STEP, POOL = 10, 1000


def train(run: Experiment, x: Tensor, y: Tensor, seed: int) -> Posterior:
    torch.manual_seed(seed)
    model = BayesianNetwork(LeNet(widths=run.size((12, 24, 96), (2, 2, 4))))
    guide = BernoulliGuide(model, {"conv2": 0.3, "fc1": 0.5})
    data = Augmented(TensorDataset(x, y), Augmentation(shift=2))
    options = {"seed": seed, "device": run.device, "progress": False}
    return fit(model, guide, data, epochs=run.size(100, 2), lr=0.01, **options)


def one_run(run: Experiment, data: datasets.Split, method: str, seed: int) -> dict[int, float]:
    """From two labels of each digit. Each round picks from a fresh random part of the unlabelled images."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(data.x), generator=generator)
    labelled = torch.cat([order[data.y[order] == digit][: run.size(2, digit < 2)] for digit in range(10)])
    accuracies, rounds = {}, run.size(8, 1)
    for done in range(rounds + 1):
        posterior = train(run, data.x[labelled], data.y[labelled], seed)
        x, y = (part[: None if done == rounds else 2000] for part in (data.x_test, data.y_test))
        accuracies[len(labelled)] = 1 - scores.error(posterior.predict(x, 10, seed=seed), y)
        order = torch.randperm(len(data.x), generator=generator)
        pool, count = order[~torch.isin(order, labelled)][:POOL], run.size(STEP, 2)
        if method != "random" and done < rounds:
            pool = pool[acquire(posterior, data.x[pool], count, method=method, num_samples=50, seed=seed)]
        labelled = torch.cat([labelled, pool[:count]])
    return accuracies


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("active_learning", __doc__, argv)
    data, seeds = datasets.mnist(run.data), range(run.seed, run.seed + run.size(5, 2))
    figure, results = Figure(figsize=(7, 4), layout="constrained"), {}
    ax = figure.subplots()
    for method, name in METHODS.items():
        curves = [run.part(f"{method}-{seed}", partial(one_run, run, data, method, seed)) for seed in seeds]
        labels = [int(count) for count in curves[0]]
        std, mean = torch.std_mean(torch.tensor([[*curve.values()] for curve in curves]), 0)
        results[name] = {"labels": labels, "accuracy": mean.tolist(), "std": std.tolist()}
        (line,) = ax.plot(labels[:-1], mean[:-1], "o-", markersize=3, label=name)
        ax.fill_between(labels[:-1], (mean - std)[:-1], (mean + std)[:-1], alpha=0.15, lw=0)
        ax.errorbar(labels[-1] + len(results) - 2, mean[-1], std[-1], fmt="D", color=line.get_color())
    title = "Five seeds. Lines: the first 2,000 test images. Diamonds: all 10,000"
    ax.set_title(title, fontsize="medium")
    ax.set(xlabel="labels", ylabel="accuracy on MNIST")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.legend(frameon=False, loc="lower right")
    run.save({"methods": results}, figure)


if __name__ == "__main__":
    main()
