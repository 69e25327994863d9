"""Writes a sample of each kind of file in today's format. Run it once, when a new version is released:

python -m tests.storage.released.write tests/storage/released/vN
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

from pyrobcnn import BayesianRegressor, load
from pyrobcnn.cli.main import main
from pyrobcnn.guides import (
    BaselineGuide,
    BernoulliGuide,
    ConcreteGuide,
    LaplaceGuide,
    MeanFieldGuide,
    PointGuide,
)
from pyrobcnn.models import DSN, MLP, NIN, SGPR, SVGP, BayesianNetwork, ExactGP, FastNet, LeNet, UNet
from tests.cases import gp_case, quiet_fit, table
from tests.storage.released.spread import record


def network(net, likelihood, make_guide, shape, y):
    return make_guide(BayesianNetwork(net, likelihood)), torch.randn(len(y), *shape), y


def cases():
    shape, labels, values = (1, 8, 8), torch.arange(4) % 2, torch.randn(4)
    lenet = LeNet(shape, 2, widths=[2] * 3, padding=2)
    yield "lenet", network(lenet, "categorical", BernoulliGuide, shape, labels)
    yield "nin", network(NIN(shape, 2, widths=[1] * 8), "categorical", PointGuide, shape, labels)
    yield "dsn", network(DSN(shape, 2, widths=[1] * 8), "hinge", BernoulliGuide, shape, labels)
    yield "fastnet", network(FastNet(shape, 2, widths=[2] * 3), "categorical", PointGuide, shape, labels)
    yield "meanfield", network(MLP(2, widths=[3]), "gaussian", MeanFieldGuide, [2], values)
    yield "concrete", network(MLP(2, 2, widths=[3]), "heteroscedastic", ConcreteGuide, [2], values)
    yield "laplace", network(MLP(2, 2, widths=[3]), "categorical", LaplaceGuide, [2], labels)
    yield (
        "unet",
        network(
            UNet(1, 2, widths=[1, 1]),
            "categorical",
            PointGuide,
            (1, 2, 2),
            labels.expand(4, 4).reshape(4, 2, 2),
        ),
    )
    for name in ("vssgp arcs", "fvssgp trend", "ssgp", "fvssgp", "classifier"):
        model, guide, x, y = gp_case(name)
        model.num_data = None
        yield name.replace(" ", "_"), (guide, x[:6], y[:6])  # a backstop's size grows with the rows
    for model in (ExactGP(2, 2), SGPR(2, 2, num_inducing=3), SVGP(2, 2, num_inducing=3)):
        yield type(model).__name__.lower(), (BaselineGuide(model, restarts=1), *table(8))


def checkpointed(path, epochs):
    """The run that `checkpoint.safetensors` is one epoch of. Its data needs no random stream."""
    x, model = torch.linspace(-1, 1, 8)[:, None], BayesianNetwork(MLP(1, widths=[3]), "gaussian")
    return quiet_fit(model, BernoulliGuide(model), (x, x), epochs=epochs, checkpoint=path, seed=0)


def jobs():
    """A model of levels, a category, dates and text. Its second row is new in all but the text."""
    rng = np.random.default_rng(0)
    who = np.arange(120) % 40
    day = np.sort(rng.integers(60, size=120))
    frame = pd.DataFrame({"who": [f"c{one}" for one in who], "kind": rng.choice(["a", "b"], 120)})
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    frame["note"] = [" ".join(words) for words in rng.choice(["it", "is", "so", "up", "on"], (120, 4))]
    y = np.sin(who) + np.cos(day / 9) + (frame["kind"] == "a") + 0.1 * rng.normal(size=120)
    regressor = BayesianRegressor(likelihood="gaussian", widths=[2], epochs=40, random_state=0).fit(frame, y)
    posterior = regressor.posterior_
    new = frame[:1].assign(who="c99", kind="c", day=pd.Timestamp("2024-04-01"))
    x = torch.from_numpy(posterior.encoder.encode(pd.concat([frame[:1], new])))
    posterior.metadata = {"x": x, "expected": posterior.predict_at_mean(x).tensors()}
    return posterior


def write(folder):
    torch.manual_seed(0)
    for name, (guide, x, y) in cases():
        posterior = quiet_fit(guide.model, guide, (x, y), epochs=1, seed=0).calibrate(x, y).fit_novelty(x)
        posterior.metadata = {"x": x[:2], "expected": posterior.predict_at_mean(x[:2]).tensors()}
        posterior.save(folder / f"model_{name}.safetensors")
    t = torch.arange(30.0).double()[:, None]
    series = BayesianRegressor(random_state=0).fit(t, (t * torch.pi / 3).sin()[:, 0] + t[:, 0] / 9).posterior_
    series.metadata = {"x": t[-2:] + 1, "expected": series.predict_at_mean(t[-2:] + 1).tensors()}
    series.save(folder / "model_series.safetensors")
    x, y = table(30)
    mixture = BayesianRegressor(widths=[2], epochs=5, random_state=0).fit(x, y[:, 0]).posterior_
    mixture.metadata = {"x": x[:2], "expected": mixture.predict_at_mean(x[:2]).tensors()}
    mixture.save(folder / "model_auto.safetensors")
    jobs().save(folder / "model_jobs.safetensors")
    record(folder)
    checkpointed(folder / "checkpoint.safetensors", epochs=1)
    assert load(folder / "checkpoint.safetensors").history.nll

    rows = [f"{i / 2},{'ab'[i % 2]},2024-01-{i + 1:02},{i * i / 7:.2f}" for i in range(12)]
    (folder / "table.csv").write_text("\n".join(["size,kind,day,price", *rows, ""]))
    pixels = np.random.default_rng(0).integers(0, 255, (4, 4, 4), dtype=np.uint8)
    for index, image in enumerate(pixels):
        (folder / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "images" / "ab"[index % 2] / f"{index}.png")
    for data, options in (("table.csv", []), ("images", ["--arch", "mlp"])):
        stem = folder / f"cli_{Path(data).stem}"
        main(
            [
                "fit",
                str(folder / data),
                "--method",
                "point",
                "--epochs",
                "1",
                "--out",
                f"{stem}.safetensors",
                *options,
            ]
        )
        main(["predict", f"{stem}.safetensors", str(folder / data), "--out", f"{stem}.csv"])


if __name__ == "__main__":
    write(Path(sys.argv[1]))
