"""FastNet with light masks on the full CIFAR-10, against the talk's best error of 7.71%."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from experiments import datasets, images, recipes
from experiments.harness import Experiment
from experiments.unfamiliar import in_colour, told_apart
from pyrobcnn import ClassPrediction, Muon, NoveltyWarning, Posterior, fit
from pyrobcnn.data.images.augment import Augmentation
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, CategoricalLikelihood, FastNet


@dataclass(frozen=True)
class Settings:
    widths: tuple[int, ...]
    epochs: int
    draws: int
    micro_batch_size: int | None
    cut: str = ""


PRESETS = {
    "paper": Settings((128, 384, 512), epochs=40, draws=100, micro_batch_size=None),
    "cpu": Settings(
        (96, 320, 320),
        epochs=18,
        draws=20,
        micro_batch_size=50,
        cut="widths 96, 320, 320 for 128, 384, 512; 18 epochs for 40; T = 20 for 100",
    ),
}


def train(run: Experiment, own: datasets.Split) -> Posterior:
    """Or, after a first run, read the finished checkpoint."""
    torch.manual_seed(run.seed)
    net = FastNet(widths=run.size(run.settings.widths, (4, 4, 4))).whiten(own.x[:5000])
    model = BayesianNetwork(net, CategoricalLikelihood(label_smoothing=0.2))
    return fit(
        model,
        BernoulliGuide(model, 0.07, layers="blocks.2", on="input"),
        images.augmented(own, Augmentation(mirror=True, shift=2, jitter=0.15)),
        epochs=run.size(run.settings.epochs, 2),
        batch_size=1000,
        micro_batch_size=run.settings.micro_batch_size,
        optimizer=Muon,
        schedule="linear",
        **run.fit_options("fastnet"),
    )


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("cifar10_fast", __doc__, argv, PRESETS)
    data = images.by_channel(raw := datasets.cifar10(run.data))
    own = data.validation(run.size(0.02, 0.25))  # 1,000 training images are kept for the temperatures
    posterior, num_draws = train(run, own), run.size(run.settings.draws, 2)

    def scored(posterior: Posterior, num_draws: int) -> dict:
        posterior.calibrate(own.x_test, own.y_test, num_samples=num_draws)
        prediction = posterior.predict(data.x_test, num_draws, seed=run.seed, return_samples=True)
        mirrored = posterior.predict(data.x_test.flip(-1), num_draws, seed=run.seed + 1)
        return scores.summary(prediction, data.y_test) | {
            "temperature": posterior.calibration,
            "without_temperature": scores.summary(
                posterior.model.likelihood.predict(prediction.samples), data.y_test
            ),
            "with_mirror": scores.summary(
                ClassPrediction.from_probs((prediction.probs + mirrored.probs) / 2), data.y_test
            ),
        }

    def unfamiliar() -> dict:
        posterior.calibrate(own.x_test, own.y_test, num_samples=num_draws).fit_novelty(own.x, own.x_test)
        others = {
            "CIFAR-100": datasets.cifar100(run.data)[:1000],
            "MNIST": datasets.mnist(run.data).x_test[:1000],
        }
        inputs = {
            k: images.by_channel(raw._replace(x_test=in_colour(x, 32))).x_test for k, x in others.items()
        }
        predict = partial(posterior.predict, num_samples=num_draws, seed=run.seed)
        with warnings.catch_warnings(action="ignore", category=NoveltyWarning):
            return told_apart(predict(data.x_test[:2000]), {k: predict(x) for k, x in inputs.items()})

    run.save(
        {
            "standard": run.part("standard", lambda: scored(recipes.standard_dropout(posterior), 1)),
            "mc": run.part("mc", lambda: scored(posterior, num_draws)),
            "unfamiliar": run.part("unfamiliar", unfamiliar),
            "train_minutes": posterior.history.seconds[-1] / 60,
            "train_images": len(own.x),
        }
    )


if __name__ == "__main__":
    main()
