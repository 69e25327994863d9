"""FastNet with channel masks on the full CIFAR-10, against the talk's best error of 7.71%."""

from collections.abc import Sequence
from dataclasses import dataclass

from experiments import datasets, images
from experiments.harness import Experiment
from pyrobcnn import Muon, fit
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
        (64, 256, 256),
        epochs=20,
        draws=20,
        micro_batch_size=100,
        cut="widths 64, 256, 256 for 128, 384, 512; 20 epochs for 40; T = 20 for 100",
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("cifar10_fast", __doc__, argv, PRESETS)
    settings, data = run.settings, images.by_channel(datasets.cifar10(run.data))
    own = data.validation(run.size(0.02, 0.25))  # 1,000 training images are kept for the temperature

    net = FastNet(widths=run.size(settings.widths, (4, 4, 4))).whiten(own.x[:5000])
    model = BayesianNetwork(net, CategoricalLikelihood(label_smoothing=0.2))
    guide = BernoulliGuide(model, {"blocks.2": 0.03, "head": 0.05}, by="channel", on="input")
    posterior = fit(
        model,
        guide,
        images.Augmented(own.x, own.y, shift=2, padding="reflect"),
        epochs=run.size(settings.epochs, 2),
        batch_size=1000,
        micro_batch_size=settings.micro_batch_size,
        optimizer=Muon,
        schedule="linear",
        **run.fit_options("fastnet"),
    )

    num_draws = run.size(settings.draws, 2)
    standard = posterior.predict_at_mean(data.x_test)
    posterior.calibrate(own.x_test, own.y_test, num_samples=num_draws)
    mc = posterior.predict(data.x_test, num_draws, seed=run.seed, return_samples=True)
    untempered = model.likelihood.predict(mc.samples)
    run.save(
        {
            "mc_error": 100 * scores.error(mc, data.y_test),
            "standard_error": 100 * scores.error(standard, data.y_test),
            "nll": scores.nll(mc, data.y_test),
            "ece": scores.calibration_error(mc, data.y_test),
            "temperature": posterior.calibration,
            "without_temperature": scores.summary(untempered, data.y_test),
            "train_minutes": posterior.history.seconds[-1] / 60,
            "train_images": len(own.x),
        }
    )


if __name__ == "__main__":
    main()
