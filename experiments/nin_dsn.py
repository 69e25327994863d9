"""NIN, DSN and Augmented-DSN on CIFAR-10: standard dropout against MC dropout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from experiments import datasets, draws, images, recipes
from experiments.harness import Experiment, mean_and_spread
from pyrobcnn import Posterior, fit
from pyrobcnn.data.images.augment import Augmentation
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import DSN, NIN


@dataclass(frozen=True)
class Settings:
    widths: tuple[int, ...]
    nin_epochs: int
    dsn_epochs: int
    draws: int = 100
    repetitions: int = 5
    drop_prob: float = 0.5
    shift: int = 4
    muon_lr: float | None = None  # without it: the talk's optimiser and first weights
    cut: str = ""


PRESETS = {
    "paper": Settings((192, 160, 96, 192, 192, 192, 192, 192), 307, 400),
    "cpu": Settings(
        (64, 48, 48, 96, 96, 96, 128, 128),
        12,
        20,
        draws=20,
        repetitions=1,
        drop_prob=0.3,
        shift=2,
        muon_lr=0.05,
        cut="about half of the widths, and so masks at 0.3 for 0.5; 12 epochs for NIN's 307, and 20 for "
        "DSN's 400; Muon with a linear schedule and He's first weights, for SGD from N(0, 0.05²); "
        "shifts of 2 pixels for 4; T = 20 once, for T = 100 five times",
    ),
}


def masked(run: Experiment, kind: type, likelihood: str, decay: float, num_rows: int) -> BernoulliGuide:
    torch.manual_seed(run.seed)
    net = kind(widths=run.size(run.settings.widths, [2] * 8))
    for conv in (m for m in net.modules() if isinstance(m, nn.Conv2d) and not run.settings.muon_lr):
        nn.init.normal_(conv.weight, std=0.05)
        nn.init.zeros_(conv.bias)
    model = recipes.with_decay(net, likelihood, decay, num_rows).to(run.device)
    return BernoulliGuide(model, run.settings.drop_prob, layers=["conv2", "conv3"], on="input")


def train_nin(run: Experiment, data: Any, num_rows: int) -> Posterior:
    guide = masked(run, NIN, "categorical", 1e-4, num_rows)
    if run.settings.muon_lr:
        options = recipes.muon(run, guide, run.settings.muon_lr)
    else:
        options = recipes.sgd(
            guide,
            lambda name: 0.01 if name.startswith("mlp3.3.") else 0.1,
            lambda step, steps: 1 if step < steps * 5 / 6 else 0.1,
        )
    options |= run.fit_options("NIN") | {"batch_size": 128}
    return fit(guide.model, guide, data, epochs=run.size(run.settings.nin_epochs, 2), **options)


def train_dsn(run: Experiment, key: str, data: Any, num_rows: int) -> Posterior:
    """A quarter of the epochs with the companion heads, and the rest without."""

    def falling(step: int, steps: int) -> float:
        return 1 if step < steps * 2 / 3 else 0.05 if step < steps * 0.8 else 0.004

    def rates(trunk: float) -> Callable[[str], float]:
        return lambda name: trunk / 1000 if name.startswith("heads.") else trunk

    guide, seconds = masked(run, DSN, "hinge", 5e-4, num_rows), 0.0
    quarter, muon_lr = run.size(run.settings.dsn_epochs // 4, 1), run.settings.muon_lr
    for supervise, epochs, shape in ((True, quarter, lambda step, steps: 1), (False, 3 * quarter, falling)):
        guide.model.net.supervise = supervise
        options = recipes.sgd(guide, rates(0.025), shape)
        if muon_lr:
            options = recipes.muon(run, guide, muon_lr) | ({"schedule": "constant"} if supervise else {})
        options |= run.fit_options(f"{key}-heads-{supervise}") | {"seed": run.seed + supervise}
        posterior = fit(guide.model, guide, data, epochs=epochs, batch_size=100, **options)
        seconds = posterior.history.seconds[-1] = seconds + posterior.history.seconds[-1]
    return posterior


def one_network(run: Experiment, name: str, data: datasets.Split) -> dict:
    augmentation = Augmentation(mirror=True, shift=run.settings.shift)
    train = images.augmented(data, augmentation) if "Augmented" in name else data.train
    posterior = (
        train_nin(run, train, len(data.x)) if name == "NIN" else train_dsn(run, name, train, len(data.x))
    )
    x, y, num_draws = data.x_test, data.y_test, run.size(run.settings.draws, 2)
    repetitions = []
    for repetition in range(run.size(run.settings.repetitions, 2)):
        mc = posterior.predict(x, num_draws, seed=run.seed + repetition, return_samples=True)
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
