"""NIN, DSN and Augmented-DSN on CIFAR-10: standard dropout against five repetitions of MC dropout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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
    nin_iterations: int
    dsn_iterations: int
    test_images: int
    sgd: bool  # the talk's optimiser and first weights
    cut: str = ""


PRESETS = {
    "paper": Settings((192, 160, 96, 192, 192, 192, 192, 192), 120_000, 200_000, 10_000, sgd=True),
    "cpu": Settings(
        (48, 40, 24, 48, 48, 48, 48, 48),
        2000,
        2500,
        1000,
        sgd=False,
        cut="a quarter of the widths; 5 epochs for NIN's 307 and DSN's 400; Adam with a cosine schedule from "
        "He's first weights, for SGD from N(0, 0.05²); the first 1,000 test images",
    ),
}


def masked(run: Experiment, kind: type, likelihood: str, decay: float, num_rows: int) -> BernoulliGuide:
    net = kind(widths=run.size(run.settings.widths, [2] * 8))
    for conv in (m for m in net.modules() if isinstance(m, nn.Conv2d) and run.settings.sgd):
        nn.init.normal_(conv.weight, std=0.05)
        nn.init.zeros_(conv.bias)
    model = recipes.with_decay(net, likelihood, decay, num_rows).to(run.device)
    return BernoulliGuide(model, 0.5, layers=["conv2", "conv3"], on="input")


def optimiser(run: Experiment, guide: BernoulliGuide, rate_of: Callable, shape: Callable) -> dict[str, Any]:
    return recipes.sgd(guide, rate_of, shape) if run.settings.sgd else recipes.adam(guide, rate_of)


def train_nin(run: Experiment, data: Any, num_rows: int) -> Posterior:
    guide = masked(run, NIN, "categorical", 1e-4, num_rows)
    epochs = recipes.epochs_of(run.size(run.settings.nin_iterations, 2), 128, num_rows)
    options = optimiser(
        run,
        guide,
        lambda name: 0.01 if name.startswith("mlp3.3.") else 0.1,
        lambda step, steps: 1 if step < steps * 5 / 6 else 0.1,
    )
    return fit(guide.model, guide, data, epochs=epochs, batch_size=128, **options, **run.fit_options("NIN"))


def train_dsn(run: Experiment, key: str, data: Any, num_rows: int) -> Posterior:
    """A quarter of the iterations with the companion heads, and the rest without."""

    def falling(step: int, steps: int) -> float:
        return 1 if step < steps * 2 / 3 else 0.05 if step < steps * 0.8 else 0.004

    guide, seconds = masked(run, DSN, "hinge", 5e-4, num_rows), 0.0
    for supervise, share, shape in ((True, 1 / 4, lambda step, steps: 1), (False, 3 / 4, falling)):
        guide.model.net.supervise = supervise
        epochs = recipes.epochs_of(share * run.size(run.settings.dsn_iterations, 2), 100, num_rows)
        options = optimiser(run, guide, lambda name: 2.5e-5 if name.startswith("heads.") else 0.025, shape)
        options |= run.fit_options(f"{key}-heads-{supervise}") | {"seed": run.seed + supervise}
        posterior = fit(guide.model, guide, data, epochs=epochs, batch_size=100, **options)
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
        repetitions.append(
            (scores.summary(mc, y), draws.error_by_draws(draws.probabilities(posterior, mc), y))
        )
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
