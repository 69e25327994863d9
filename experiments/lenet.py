"""lenet-none, lenet-ip and lenet-all on MNIST and CIFAR-10, under standard and MC dropout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from experiments import datasets, draws, images, recipes
from experiments.harness import Experiment
from pyrobcnn import Posterior, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide, PointGuide
from pyrobcnn.models import LeNet

MASKED = {"lenet-none": [], "lenet-ip": ["fc1"], "lenet-all": ["conv1", "conv2", "fc1"]}


@dataclass(frozen=True)
class Training:
    widths: tuple[int, ...]
    batch_size: int
    iterations: int
    draws: int = 100
    curve_points: int = 50
    curve_draws: int = 50
    curve_images: int = 10_000
    muon_lr: float | None = None  # without it, the talk's SGD
    variants: tuple[str, ...] = tuple(MASKED)


@dataclass(frozen=True)
class Settings:
    mnist: Training
    cifar10: Training
    cut: str = ""


SHORT_CURVES = {"curve_points": 10, "curve_draws": 10, "curve_images": 2000}
PRESETS = {
    "paper": Settings(Training((20, 50, 500), 64, 100_000), Training((192, 192, 1000), 128, 100_000)),
    "cpu": Settings(
        Training((20, 50, 500), 64, 6600, **SHORT_CURVES),
        Training(
            (48, 96, 384),
            250,
            3600,
            draws=50,
            muon_lr=0.03,
            variants=("lenet-all", "lenet-ip"),
            **SHORT_CURVES,
        ),
        cut="6,566 iterations on MNIST, for 100,000. On CIFAR-10: 18 epochs for 256; widths 48, 96, 384 for "
        "192, 192, 1000; Muon with a linear schedule and batches of 250, for SGD; T = 50; no lenet-none. The "
        "curves use T = 10 and the first 2,000 test images",
    ),
}


def train(run: Experiment, key: str, variant: str, data: datasets.Split, settings: Training) -> dict:
    """The talk's recipe for one LeNet. Returns its scores, and its test error as it trained."""
    shape, widths = data.x.shape[1:], run.size(settings.widths, (2, 2, 4))
    torch.manual_seed(run.seed)  # so that its first weights do not depend on what ran before
    net = LeNet(shape, widths=widths, padding=2 if shape[0] == 3 else 0)
    model = recipes.with_decay(net, "categorical", 5e-4, len(data.x)).to(run.device)
    guide = BernoulliGuide(model, 0.5, layers=MASKED[variant]) if MASKED[variant] else PointGuide(model)
    epochs = recipes.epochs_of(run.size(settings.iterations, 2), settings.batch_size, len(data.x))
    watched = sorted(
        {math.ceil(epochs * (i + 1) / settings.curve_points) for i in range(settings.curve_points)}
    )
    x, y = data.x_test[: settings.curve_images], data.y_test[: settings.curve_images]

    def errors(posterior: Posterior) -> dict[str, float]:
        mc = posterior.predict(x, run.size(settings.curve_draws, 2), seed=run.seed)
        return {
            "iterations": len(posterior.history.nll) * math.ceil(len(data.x) / settings.batch_size),
            "standard": scores.error(posterior.predict_at_mean(x), y),
            "mc": scores.error(mc, y),
        }

    def watch(posterior: Posterior) -> None:
        if (epoch := len(posterior.history.nll)) in watched:
            run.part(f"{key}-epoch-{epoch}", partial(errors, posterior))

    options = recipes.sgd(
        guide, lambda name: 0.02 if name.endswith("bias") else 0.01, lambda t, _: (1 + t / 1e4) ** -0.75
    )
    options = run.fit_options(key) | (
        recipes.muon(run, guide, settings.muon_lr) if settings.muon_lr else options
    )
    posterior = fit(
        model, guide, data.train, epochs=epochs, batch_size=settings.batch_size, callback=watch, **options
    )
    points = sorted(run.parts(f"{key}-epoch-*"), key=lambda point: point["iterations"])
    num_draws = run.size(settings.draws, 2)
    mc = posterior.predict(data.x_test, num_draws, seed=run.seed, return_samples=True)
    seen = posterior.predict(data.x[:1000], run.size(20, 2), seed=run.seed)
    return {
        "standard": scores.summary(posterior.predict_at_mean(data.x_test), data.y_test),
        "mc": scores.summary(mc, data.y_test),
        "mc_on_training_images": scores.summary(seen, data.y[:1000]),
        "error_by_draws": draws.error_by_draws(posterior, mc.samples, data.y_test),
        "curve": {name: [point[name] for point in points] for name in points[0]},
        "train_minutes": posterior.history.seconds[-1] / 60,
    }


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("lenet", __doc__, argv, PRESETS)
    results: dict[str, dict] = {}
    for name in ("mnist", "cifar10"):
        data = datasets.mnist(run.data) if name == "mnist" else images.zca(datasets.cifar10(run.data))
        for variant in getattr(run.settings, name).variants:
            key = f"{name}-{variant}"
            work = partial(train, run, key, variant, data, getattr(run.settings, name))
            results.setdefault(name, {})[variant] = run.part(key, work)
    run.save({"sets": results})


if __name__ == "__main__":
    main()
