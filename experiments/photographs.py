"""The command line's image defaults on small sets, and whether its models notice unfamiliar images."""

import time
import warnings
from collections.abc import Sequence
from functools import partial

import torch

from experiments import datasets
from experiments.harness import Experiment
from experiments.unfamiliar import as_pixels, told_apart
from pyrobcnn import BayesianImageClassifier, NoveltyWarning
from pyrobcnn.data.images import open_images
from pyrobcnn.evaluation import scores

BACKBONE = "timm/resnet18.a1_in1k"


def trained(run: Experiment, arch: str, *data: object) -> tuple[BayesianImageClassifier, float]:
    """With its CPU seconds. A smoke run downloads nothing."""
    arch = "mlp" if run.smoke and arch in ("auto", BACKBONE) else arch
    options = {"epochs": run.size(None, 1), "num_samples": run.size(20, 2), "device": run.device}
    began = time.process_time()
    classifier = BayesianImageClassifier(arch, random_state=run.seed, **options).fit(*data)
    return classifier, time.process_time() - began


def ants_and_bees(run: Experiment, arch: str) -> dict:
    train, test = (datasets.existing(run.data, "ants_bees", part) for part in ("train", "val"))
    classifier, seconds = trained(run, arch, train)
    others = {"CIFAR-100": datasets.cifar100(run.data)[:300], "CamVid": datasets.camvid(run.data, "test")[0]}
    own = classifier.predict_distribution(test)
    return {
        "test": scores.summary(own, open_images(test).labels),
        "seconds": seconds,
        "unfamiliar": told_apart(
            own, {k: classifier.predict_distribution(as_pixels(x)) for k, x in others.items()}
        ),
    }


def some_digits(run: Experiment) -> dict:
    data = datasets.mnist(run.data)
    x, y = (part[data.y < 7][:1000] for part in data.train)
    classifier, seconds = trained(run, "auto", as_pixels(x), y.numpy())
    x, y = data.x_test[:2000], data.y_test[:2000]
    others = {"the digits 7 to 9": x[y >= 7], "Fashion-MNIST": datasets.fashion_mnist(run.data)[:1000]}
    own = classifier.predict_distribution(as_pixels(x[y < 7]))
    return {
        "test": scores.summary(own, y[y < 7]),
        "seconds": seconds,
        "unfamiliar": told_apart(
            own, {k: classifier.predict_distribution(as_pixels(x)) for k, x in others.items()}
        ),
    }


def some_cifar10(run: Experiment, arch: str, data: datasets.Split) -> dict:
    classifier, seconds = trained(run, arch, as_pixels(data.x[:1000]), data.y[:1000].numpy())
    own = classifier.predict_distribution(as_pixels(data.x_test[:1000]))
    return {"test": scores.summary(own, data.y_test[:1000]), "seconds": seconds}


def five_of_each(run: Experiment, data: datasets.Split) -> dict:
    rows = torch.cat([(data.y == label).nonzero()[-5:, 0] for label in data.y.unique()])
    classifier, seconds = trained(run, "auto", as_pixels(data.x[rows]), data.y[rows].numpy())
    own = classifier.predict_distribution(as_pixels(data.x_test[:500]))
    return {"test": scores.summary(own, data.y_test[:500]), "seconds": seconds}


def three_classes(run: Experiment, data: datasets.Split) -> dict:
    x, y = (part[data.y < 3][-300:] for part in data.train)
    classifier, seconds = trained(run, "auto", as_pixels(x), y.numpy())
    x, y, others = data.x_test[data.y_test < 3], data.y_test[data.y_test < 3], data.x_test[data.y_test >= 3]
    own, other = (classifier.predict_distribution(as_pixels(images[:300])) for images in (x, others))
    return {
        "test": scores.summary(own, y[:300]),
        "seconds": seconds,
        "unfamiliar": told_apart(own, {"its other seven classes": other}),
    }


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("photographs", __doc__, argv)
    cifar10 = datasets.cifar10(run.data)
    cases = {
        **{("245 ants and bees", arch): partial(ants_and_bees, arch=arch) for arch in ("auto", BACKBONE)},
        ("300 planes, cars and birds of CIFAR-10", "auto"): partial(three_classes, data=cifar10),
        ("Five of each class of CIFAR-10", "auto"): partial(five_of_each, data=cifar10),
        **{
            ("1,000 of CIFAR-10", arch): partial(some_cifar10, arch=arch, data=cifar10)
            for arch in ("auto", "nin", "dsn")
        },
        ("1,000 MNIST digits from 0 to 6", "auto"): some_digits,
    }
    with warnings.catch_warnings(action="ignore", category=NoveltyWarning):
        results = [
            {"data": name, "arch": arch} | run.part(f"{name}-{arch.replace('/', '-')}", partial(case, run))
            for (name, arch), case in cases.items()
        ]
    run.save({"cases": results})


if __name__ == "__main__":
    main()
