"""NIN, DSN and Augmented-DSN on CIFAR-10: standard dropout against five repetitions of MC dropout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from experiments import datasets, draws, images, recipes
from experiments.harness import Experiment, mean_and_spread
from pyrobcnn import Posterior, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import DSN, NIN


@dataclass(frozen=True)
class Settings:
    widths: tuple[int, ...]
    nin_epochs: int
    dsn_epochs: int
    test_images: int
    adam_batch_size: int | None = None  # without it: the talk's batches, optimiser and first weights
    cut: str = ""


PRESETS = {
    "paper": Settings((192, 160, 96, 192, 192, 192, 192, 192), 307, 400, 10_000),
    "cpu": Settings(
        (64, 48, 32, 64, 64, 64, 64, 64),
        12,
        12,
        1000,
        adam_batch_size=32,
        cut="about a third of the widths; 12 epochs for NIN's 307 and DSN's 400; Adam with a cosine "
        "schedule, batches of 32 and He's first weights, for SGD from N(0, 0.05²); the first 1,000 test "
        "images",
    ),
}


def masked(run: Experiment, kind: type, likelihood: str, decay: float, num_rows: int) -> BernoulliGuide:
    torch.manual_seed(run.seed)
    net = kind(widths=run.size(run.settings.widths, [2] * 8))
    for conv in (m for m in net.modules() if isinstance(m, nn.Conv2d) and not run.settings.adam_batch_size):
        nn.init.normal_(conv.weight, std=0.05)
        nn.init.zeros_(conv.bias)
    model = recipes.with_decay(net, likelihood, decay, num_rows).to(run.device)
    return BernoulliGuide(model, 0.5, layers=["conv2", "conv3"], on="input")


def train_nin(run: Experiment, data: Any, num_rows: int) -> Posterior:
    guide = masked(run, NIN, "categorical", 1e-4, num_rows)
    if batch_size := run.settings.adam_batch_size:
        options = recipes.adam(guide, lambda name: 3e-3)
    else:
        options = recipes.sgd(
            guide,
            lambda name: 0.01 if name.startswith("mlp3.3.") else 0.1,
            lambda step, steps: 1 if step < steps * 5 / 6 else 0.1,
        )
    options |= run.fit_options("NIN") | {"batch_size": batch_size or 128}
    return fit(guide.model, guide, data, epochs=run.size(run.settings.nin_epochs, 2), **options)


def train_dsn(run: Experiment, key: str, data: Any, num_rows: int) -> Posterior:
    """A quarter of the epochs with the companion heads, and the rest without."""

    def falling(step: int, steps: int) -> float:
        return 1 if step < steps * 2 / 3 else 0.05 if step < steps * 0.8 else 0.004

    def rates(trunk: float) -> Callable[[str], float]:
        return lambda name: trunk / 1000 if name.startswith("heads.") else trunk

    guide, seconds = masked(run, DSN, "hinge", 5e-4, num_rows), 0.0
    quarter, batch_size = run.size(run.settings.dsn_epochs // 4, 1), run.settings.adam_batch_size
    for supervise, epochs, shape in ((True, quarter, lambda step, steps: 1), (False, 3 * quarter, falling)):
        guide.model.net.supervise = supervise
        options = recipes.adam(guide, rates(2e-3)) if batch_size else recipes.sgd(guide, rates(0.025), shape)
        options |= run.fit_options(f"{key}-heads-{supervise}") | {"seed": run.seed + supervise}
        posterior = fit(guide.model, guide, data, epochs=epochs, batch_size=batch_size or 100, **options)
        seconds = posterior.history.seconds[-1] = seconds + posterior.history.seconds[-1]
    return posterior


def one_network(run: Experiment, name: str, data: datasets.Split) -> dict:
    train = images.Augmented(*data.train, shift=4, padding="constant") if "Augmented" in name else data.train
    posterior = (
        train_nin(run, train, len(data.x)) if name == "NIN" else train_dsn(run, name, train, len(data.x))
    )
    x, y = data.x_test[: run.settings.test_images], data.y_test[: run.settings.test_images]
    repetitions = []
    for repetition in range(run.size(5, 2)):
        mc = posterior.predict(x, run.size(100, 2), seed=run.seed + repetition, return_samples=True)
        repetitions.append((scores.summary(mc, y), draws.error_by_draws(posterior, mc.samples, y)))
    summaries, by_draws = map(mean_and_spread, zip(*repetitions, strict=True))
    return {
        "standard": scores.summary(posterior.predict_at_mean(x), y),
        "mc": summaries,
        "error_by_draws": {count: error for count, (error, _) in by_draws.items()},
        "train_minutes": posterior.history.seconds[-1] / 60,
    }


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("nin_dsn", __doc__, argv, PRESETS)
    data, names = images.zca(datasets.cifar10(run.data)), ("NIN", "DSN", "Augmented-DSN")
    run.save({"networks": {name: run.part(name, partial(one_network, run, name, data)) for name in names}})


if __name__ == "__main__":
    main()
