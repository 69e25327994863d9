"""`pyrobcnn demo`: the talk's lenet-all on scikit-learn's 8 × 8 digits."""

import csv
from argparse import Namespace
from pathlib import Path
from typing import cast

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize, rotate

from pyrobcnn.evaluation import plots, scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.models import BayesianNetwork, LeNet
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.seeding import Stream
from pyrobcnn.storage.atomic import atomic_path
from pyrobcnn.training.fit import fit

_SIDE = 16  # the digits are enlarged to the smallest size that LeNet takes


def run(args: Namespace) -> None:
    """Train the network, print its scores, and write a picture, the model and two tables to try."""
    args.out.mkdir(parents=True, exist_ok=True)
    digits = load_digits()
    images = resize(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, [_SIDE, _SIDE])
    labels = torch.tensor(digits.target)
    x, x_test, y, y_test = train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)

    with Stream(0):
        model = BayesianNetwork(LeNet((1, _SIDE, _SIDE), widths=(20, 50, 200)), "categorical", len(x))
    posterior = fit(model, BernoulliGuide(model), (x, y), epochs=60, lr=5e-3, seed=0)

    print(f"\nlenet-all, trained on {len(x):,} digits and tested on {len(x_test)} others\n")
    print(f"{'':<20}{'error':>8}{'NLL':>8}{'calibration error':>20}")
    predictions = {
        "standard dropout": posterior.predict_at_mean(x_test),
        "MC dropout, T = 100": posterior.predict(x_test, 100, seed=0),
    }
    for name, prediction in predictions.items():
        score = scores.summary(prediction, y_test)
        print(f"{name:<20}{score['error']:>8.2%}{score['nll']:>8.3f}{score['calibration_error']:>20.3f}")

    picture = args.out / "demo.png"
    model_file = args.out / "digits.safetensors"
    plots.save(_turning_digit(posterior, x_test[y_test == 3][0], 3), picture)
    posterior.save(model_file)
    print(f"\nSaved {picture} and {model_file}")
    known, new = _write_tables(args.out)
    print(f"Saved {known} and {new}, to try `pyrobcnn fit` and `pyrobcnn predict` on")


def _write_tables(folder: Path) -> tuple[Path, Path]:
    """The diabetes study of Efron and others, from scikit-learn: three patients are left as new."""
    study = load_diabetes(scaled=False)
    rows = [[f"{value:g}" for value in row] for row in study.data]
    labelled = [[*row, f"{target:g}"] for row, target in zip(rows, study.target, strict=True)]
    tables = {
        folder / "patients.csv": ([*study.feature_names, "progression"], labelled[:-3]),
        folder / "new_patients.csv": (study.feature_names, rows[-3:]),
    }
    for path, (header, lines) in tables.items():
        with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *lines])
    known, new = tables
    return known, new


def _turning_digit(posterior: Posterior, image: Tensor, label: int) -> Figure:
    angles = torch.arange(0, 91, 2.5)
    turned = torch.stack([rotate(image, angle, InterpolationMode.BILINEAR) for angle in angles.tolist()])
    mc = cast(ClassPrediction, posterior.predict(turned, 500, seed=0, return_samples=True, joint=True))
    standard = cast(ClassPrediction, posterior.predict_at_mean(turned))
    draws = cast(Tensor, mc.samples)

    figure = Figure(figsize=(9, 5.6), layout="constrained")
    strip, belief, doubt = figure.subplots(3, sharex=True, height_ratios=(1, 2.4, 1.9))
    strip.set_title("As a digit turns into something never seen, the network's draws stop agreeing")
    for angle, frame in zip(angles[::4].tolist(), turned[::4], strict=True):
        strip.imshow(frame[0], cmap="gray_r", extent=(angle - 4.5, angle + 4.5, 0, 1), aspect="auto")
    strip.set_axis_off()

    belief.plot(angles, draws[:40].softmax(-1)[..., label].T, color="C0", alpha=0.13, linewidth=0.8)
    belief.plot([], [], color="C0", alpha=0.3, linewidth=0.8, label="single draws")
    belief.plot(angles, mc.probs[:, label], color="C0", linewidth=2.5, label="MC dropout")
    belief.plot(angles, standard.probs[:, label], "C1--", label="standard dropout")
    belief.set_ylabel(f"probability of a {label}")

    doubt.plot(angles, mc.entropy, color="C0", linewidth=2.5, label="MC dropout")
    doubt.fill_between(angles, mc.mutual_information, alpha=0.2, label="the part where draws disagree")
    doubt.plot(angles, standard.entropy, "C1--", label="standard dropout")
    doubt.set(xlabel="rotation in degrees", ylabel="entropy in nats", xlim=(-5, 95), ylim=(0, None))
    for ax, place in ((belief, "lower left"), (doubt, "upper left")):
        ax.legend(frameon=False, loc=place, fontsize="small")
        ax.spines[["top", "right"]].set_visible(False)
    return figure
