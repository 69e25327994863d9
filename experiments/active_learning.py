"""Active learning on MNIST: accuracy against the number of labels, for each method of `acquire`.

On the plain images the batches grow to 100, which is too many for BatchBALD. In the other case they are
of ten, and each image is in the pool three times, with a little noise.
"""

from collections.abc import Sequence
from functools import partial

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import Posterior, acquire, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, LeNet

METHODS = {
    "random": "random choice",
    "diverse": "diverse (the default)",
    "bald": "BALD",
    "batchbald": "BatchBALD",
}
# The size of each batch, the copies of each image, and the methods.
CASES = {
    "MNIST": ([20, 20, 40, 100, 100], 1, ["random", "diverse", "bald"]),
    "Repeated MNIST": ([10] * 8, 3, list(METHODS)),
}
POOL = 1200  # rows, with the copies
NOISE = 0.03  # on each copy: a tenth of the pixels' standard deviation


def train(run: Experiment, x: Tensor, y: Tensor, seed: int) -> Posterior:
    torch.manual_seed(seed)
    model = BayesianNetwork(LeNet(widths=run.size((12, 24, 96), (2, 2, 4))))
    guide = BernoulliGuide(model, {"conv2": 0.3, "fc1": 0.5})
    options = {"seed": seed, "device": run.device, "progress": False}
    return fit(model, guide, (x, y), epochs=run.size(50, 2), lr=0.01, **options)


def one_run(run: Experiment, data: datasets.Split, case: str, method: str, seed: int) -> dict[int, float]:
    """From two labels of each digit. Each round picks from a fresh random part of the unlabelled images."""
    batches, copies, _ = CASES[case]
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(data.x), generator=generator)
    labelled = torch.cat([order[data.y[order] == digit][: run.size(2, digit < 2)] for digit in range(10)])
    x = data.x[labelled]
    accuracies = {}
    for count in [*run.size(batches, [2]), 0]:
        posterior = train(run, x, data.y[labelled], seed)
        prediction = posterior.predict(data.x_test[::5], 10, seed=seed)
        accuracies[len(labelled)] = 1 - scores.error(prediction, data.y_test[::5])

        order = torch.randperm(len(data.x), generator=generator)
        pool = order[~torch.isin(order, labelled)][: POOL // copies].repeat(copies)
        images = data.x[pool]
        if copies > 1:
            images = images + NOISE * torch.randn(images.shape, generator=generator)
        picks = torch.randperm(len(pool), generator=generator)[:count]
        if method != "random" and count:
            picks = acquire(posterior, images, count, method=method, num_samples=50, seed=seed + len(x))
        labelled = torch.cat([labelled, pool[picks]])
        x = torch.cat([x, images[picks]])
    return accuracies


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("active_learning", __doc__, argv)
    data = datasets.mnist(run.data)
    seeds = range(run.seed, run.seed + run.size(5, 2))
    figure = Figure(figsize=(10, 4), layout="constrained")
    results: dict[str, dict] = {name: {} for name in METHODS.values()}
    for case, ax in zip(CASES, figure.subplots(1, 2, sharey=True), strict=True):
        for method in CASES[case][2]:
            name = METHODS[method]
            work = partial(one_run, run, data, case, method)
            curves = [run.part(f"{case}-{method}-{seed}", partial(work, seed)) for seed in seeds]
            labels = [int(count) for count in curves[0]]
            std, mean = torch.std_mean(torch.tensor([[*curve.values()] for curve in curves]), 0)
            results[name][case] = {"labels": labels, "accuracy": mean.tolist(), "std": std.tolist()}
            ax.plot(labels, mean, "o-", markersize=3, label=name)
            ax.fill_between(labels, mean - std, mean + std, alpha=0.15, lw=0)
        ax.set(title=case, xlabel="labels", ylabel="test accuracy, over five seeds")
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        ax.label_outer()
    ax.legend(frameon=False, loc="lower right")
    run.save({"methods": results}, figure)


if __name__ == "__main__":
    main()
