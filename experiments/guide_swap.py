"""One LeNet on MNIST under each guide, and what decides whether a guide beats the point estimate's NLL."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import Ensemble, Posterior, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import (
    BaselineGuide,
    BernoulliGuide,
    ConcreteGuide,
    FactorisedGuide,
    LaplaceGuide,
    MeanFieldGuide,
    PointGuide,
)
from pyrobcnn.models import SVGP, BayesianNetwork, LeNet, SpectralGP
from pyrobcnn.seeding import derive


@dataclass(frozen=True)
class Settings:
    images: int
    epochs: int
    draws: int
    unfamiliar_images: int
    cut: str = ""


@dataclass(frozen=True)
class Recipe:
    guide: Callable
    prior_scale: float = 1.0
    share_of_epochs: float = 1.0


PRESETS = {
    "paper": Settings(55_000, epochs=100, draws=100, unfamiliar_images=10_000),
    "cpu": Settings(
        20_000,
        10,
        20,
        2000,
        cut="20,000 training images for 55,000; 10 epochs for 100; T = 20 for 100; 2,000 Fashion-MNIST "
        "images for 10,000",
    ),
}
GUIDES = {
    "point": PointGuide,
    "mean-field": MeanFieldGuide,
    "Bernoulli, element": BernoulliGuide,
    "Bernoulli, channel": partial(BernoulliGuide, by="channel"),
    "concrete": ConcreteGuide,
}
GPS = {"SpectralGP": (SpectralGP, FactorisedGuide), "SVGP": (SVGP, BaselineGuide)}
GP_INPUTS = 16
# One change at a time, scored on held-out training images.
CAUSES = {
    "point": Recipe(PointGuide),
    "point, short": Recipe(PointGuide, share_of_epochs=0.3),
    "Bernoulli, element": Recipe(BernoulliGuide),
    "Bernoulli, element, short": Recipe(BernoulliGuide, share_of_epochs=0.3),
    "Bernoulli, element, prior scale 0.1": Recipe(BernoulliGuide, prior_scale=0.1),
    "Bernoulli, channel, rate 0.5": Recipe(partial(BernoulliGuide, drop_prob=0.5, by="channel")),
    "Bernoulli, channel, rate 0.15": Recipe(partial(BernoulliGuide, drop_prob=0.15, by="channel")),
    "mean-field, KL weight 1": Recipe(partial(MeanFieldGuide, kl_weight=1.0)),
    "mean-field, KL weight 1, prior scale 0.1": Recipe(
        partial(MeanFieldGuide, kl_weight=1.0), prior_scale=0.1
    ),
    "mean-field, KL weight 0.1": Recipe(partial(MeanFieldGuide, kl_weight=0.1)),
}


def train(run: Experiment, own: datasets.Split, recipe: Recipe, member: int = 0) -> Posterior:
    """Equal recipes share a checkpoint, whatever they are called."""
    torch.manual_seed(run.seed + member)
    model = BayesianNetwork(LeNet(widths=run.size((20, 50, 500), (2, 2, 4))), prior_scale=recipe.prior_scale)
    guide, epochs = recipe.guide(model), run.size(round(recipe.share_of_epochs * run.settings.epochs), 1)
    key = f"{type(guide).__name__}-{derive(repr(guide.settings()), repr(recipe.prior_scale), epochs, member)}"
    return fit(model, guide, own.train, epochs=epochs, **run.fit_options(key) | {"seed": run.seed + member})


def train_gp(run: Experiment, own: datasets.Split, method: str) -> Posterior:
    """The same LeNet, whose last layer gives features in place of logits. A GP takes no bfloat16."""
    torch.manual_seed(run.seed)
    make_model, make_guide = GPS[method]
    net = LeNet(num_classes=GP_INPUTS, widths=run.size((20, 50, 500), (2, 2, 4)))
    model = make_model(GP_INPUTS, 10, net=net, likelihood="categorical")
    options = run.fit_options(method) | {"mixed_precision": False}
    return fit(model, make_guide(model), own.train, epochs=run.size(run.settings.epochs, 1), **options)


def one_cause(run: Experiment, own: datasets.Split, recipe: Recipe) -> dict:
    posterior, num_draws = train(run, own, recipe), run.size(run.settings.draws, 2)
    plain = posterior.predict(own.x_test, num_draws, seed=run.seed, return_samples=True)
    temperature = posterior.calibrate(own.x_test, own.y_test, num_samples=num_draws).calibration
    scaled = posterior.model.likelihood.predict(plain.samples / temperature)
    return scores.summary(plain, own.y_test) | {
        "scaled_nll": scores.nll(scaled, own.y_test),
        "temperature": temperature,
    }


def one_method(
    run: Experiment, method: str, own: datasets.Split, data: datasets.Split, unfamiliar: Tensor
) -> dict:
    recipe = Recipe(GUIDES.get(method, PointGuide))
    size = 5 if method == "ensemble of five" else 1
    members = (
        [train_gp(run, own, method)] if method in GPS else [train(run, own, recipe, m) for m in range(size)]
    )
    posterior, seconds = Ensemble(members), sum(member.history.seconds[-1] for member in members)
    if method == "Laplace":
        began, model = time.perf_counter(), members[0].model
        posterior = fit(model, LaplaceGuide(model), own.train, seed=run.seed, device=run.device)
        members, seconds = [posterior], seconds + time.perf_counter() - began
    num_draws = 1 if isinstance(members[0].guide, PointGuide) else run.size(run.settings.draws, 2)
    x, rows, began = torch.cat([data.x_test, unfamiliar]), len(data.x_test), time.perf_counter()
    logits = posterior.predict(x, num_draws, seed=run.seed, return_samples=True).samples
    results = {"train_seconds": seconds, "predict_seconds": (time.perf_counter() - began) * rows / len(x)}
    temperature = posterior.calibrate(own.x_test, own.y_test, num_samples=num_draws).calibration
    for name, scaled in (("plain", logits), ("with_temperature", logits / temperature)):
        test, others = map(members[0].model.likelihood.predict, scaled.tensor_split([rows], dim=1))
        results[name] = scores.summary(test, data.y_test) | {
            "auroc": scores.auroc(test.entropy, others.entropy)
        }
    held = [members[0].model, members[0].guide] if method in GPS else [member.guide for member in members]
    values = [value for module in held for value in module.state_dict().values()]
    return results | {"parameters": sum(value.numel() for value in values if isinstance(value, Tensor))}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("guide_swap", __doc__, argv, PRESETS)
    data, unfamiliar = (
        datasets.mnist(run.data),
        datasets.fashion_mnist(run.data)[: run.settings.unfamiliar_images],
    )
    own = data.validation(run.size(1 / 12, 0.25))
    own = own._replace(x=own.x[: run.settings.images], y=own.y[: run.settings.images])
    causes = {name: run.part(f"cause-{name}", partial(one_cause, run, own, r)) for name, r in CAUSES.items()}
    names = ["point", "ensemble of five", "Laplace", *list(GUIDES)[1:], *GPS]
    methods = {name: run.part(name, partial(one_method, run, name, own, data, unfamiliar)) for name in names}
    run.save({"causes": causes, "methods": methods})


if __name__ == "__main__":
    main()
