"""A Bayesian U-Net on CamVid's street scenes, scored by pixel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from benchmarks.timing import peak_tensor_bytes
from experiments import datasets, images, recipes
from experiments.harness import Experiment
from pyrobcnn import ClassPrediction, Posterior, fit
from pyrobcnn.data.images.augment import Augmentation
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, CategoricalLikelihood, UNet

CLASSES = (
    "sky",
    "building",
    "pole",
    "road",
    "pavement",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "cyclist",
)
COLOURS = torch.tensor(
    [colormaps["tab20"](i)[:3] for i in (1, 10, 16, 14, 15, 4, 12, 11, 0, 6, 2)] + [(0, 0, 0)]
)
UNLABELLED = len(CLASSES)
SHARES_KEPT = (1.0, 0.9, 0.75, 0.5)


@dataclass(frozen=True)
class Settings:
    size: tuple[int, int]
    widths: tuple[int, ...]
    epochs: int
    draws: int
    cut: str = ""


PRESETS = {
    "paper": Settings((480, 360), (32, 64, 128, 256, 512, 512), epochs=300, draws=50),
    "cpu": Settings(
        (128, 96),
        (16, 32, 64, 96, 128),
        epochs=80,
        draws=20,
        cut="128 × 96 pixels for 480 × 360; a narrower network; 80 epochs for 300; T = 20 for 50",
    ),
}


def train(run: Experiment, data: datasets.Split) -> Posterior:
    """Rare classes weigh a little more, which trades some calibration for their IoU."""
    counts = data.y.flatten().bincount(minlength=UNLABELLED + 1)[:UNLABELLED].clamp_min(1)
    likelihood = CategoricalLikelihood(
        ignore_index=UNLABELLED, class_weights=(counts.median() / counts) ** 0.25
    )
    net = UNet(3, len(CLASSES), widths=run.size(run.settings.widths, (2, 2)))
    model = BayesianNetwork(net, likelihood).to(run.device)
    guide = BernoulliGuide(model, 0.3, layers=net.middle, on="input")
    changed = images.augmented(data, Augmentation(mirror=True, shift=data.x.shape[2] // 8, jitter=0.3))
    options = recipes.muon(run, guide, 0.02) | run.fit_options("unet")
    return fit(model, guide, changed, epochs=run.size(run.settings.epochs, 1), batch_size=8, **options)


def judged(prediction: ClassPrediction, y: Tensor) -> dict:
    errors = scores.error_by_share_kept(prediction, y, uncertainty=prediction.entropy).error
    kept = {f"{share:.0%}": 1 - errors[round(share * len(errors)) - 1].item() for share in SHARES_KEPT}
    return scores.summary(prediction, y) | {
        "mean_iou": scores.mean_iou(prediction, y),
        "accuracy_of_kept": kept,
    }


def megabytes(posterior: Posterior, device: str, sizes: Sequence[tuple[int, int, int]]) -> dict[str, float]:
    """The peak of the tensors that predicting one image makes, for each width, height and T."""
    peaks = {}
    for width, height, draws in sizes:
        x = torch.randn(1, 3, height, width)
        posterior.predict(x, 1)  # the trial passes for a new shape run only once
        peak = peak_tensor_bytes(lambda x=x, draws=draws: posterior.predict(x, draws), device)
        peaks[f"{width} × {height}, T = {draws}"] = peak / 1e6
    return peaks


def picture(x: Tensor, y: Tensor, prediction: ClassPrediction) -> Figure:
    figure = Figure(figsize=(10, 6.9), layout="constrained")
    axes = figure.subplots(4, 5)
    for row, line in zip(torch.linspace(0, len(x) - 1, 6)[1:-1].long(), axes, strict=True):
        line[0].imshow(x[row].permute(1, 2, 0).numpy())
        line[1].imshow(COLOURS[y[row]].numpy())
        line[2].imshow(COLOURS[prediction.labels[row]].numpy())
        total = line[3].imshow(prediction.entropy[row].numpy(), cmap="magma", vmin=0, vmax=2)
        epistemic = line[4].imshow(prediction.mutual_information[row].numpy(), cmap="magma", vmin=0, vmax=0.4)
    for ax, title in zip(
        axes[0], ("image", "truth", "prediction", "entropy", "mutual information"), strict=True
    ):
        ax.set_title(title)
    for ax in axes.flat:
        ax.set_axis_off()
    for column, shown in ((3, total), (4, epistemic)):
        figure.colorbar(shown, ax=axes[-1, column], location="bottom", label="nats", shrink=0.9)
    patches = [
        Patch(color=c, label=n) for c, n in zip(COLOURS.tolist(), (*CLASSES, "unlabelled"), strict=True)
    ]
    figure.legend(handles=patches, loc="lower left", ncols=6, frameon=False, fontsize=8.5, columnspacing=1)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("camvid", __doc__, argv, PRESETS)
    size = run.size(run.settings.size, (16, 12))
    trained, held, (photos, y) = (datasets.camvid(run.data, part, size) for part in ("train", "val", "test"))
    data, x = (
        images.by_channel(datasets.Split(*trained, *held)),
        images.by_channel(datasets.Split(*trained, photos, y)).x_test,
    )
    posterior, results = train(run, data), {}
    for name, own, draws in (
        ("standard", recipes.standard_dropout(posterior), 1),
        ("mc", posterior, run.size(run.settings.draws, 2)),
    ):
        results[name] = judged(prediction := own.predict(x, draws, seed=run.seed), y)
        own.calibrate(data.x_test, data.y_test, num_samples=draws)
        results[name]["with_temperature"] = scores.summary(own.predict(x, draws, seed=run.seed), y)
    sizes = run.size([(128, 96, 10), (128, 96, 100), (1024, 768, 2), (1024, 768, 10)], [(16, 12, 2)])
    results |= {
        "megabytes": megabytes(posterior, run.device, sizes),
        "train_minutes": posterior.history.seconds[-1] / 60,
    }
    run.save(results, picture(photos, y, prediction))


if __name__ == "__main__":
    main()
