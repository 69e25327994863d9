"""LaplaceGuide beside laplace-torch, on the same trained networks and data. It needs that package."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch
from laplace import Laplace
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import ClassPrediction, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import LaplaceGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, LeNet

Predict = Callable[[Tensor], Tensor]
NETWORKS = {
    "LeNet, Kronecker": (LeNet, "kron"),
    "MLP, full": (partial(MLP, (1, 28, 28), 10, widths=(200, 50)), "full"),
}
LINKS = ("probit", "mc", "bridge", "bridge_norm")


def ours(net: nn.Module, data: datasets.Split) -> Predict:
    model = BayesianNetwork(net)
    posterior = fit(model, LaplaceGuide(model), data.train, seed=0, device="cpu", progress=False)
    return lambda x: posterior.predict(x, seed=0, progress=False).probs


def theirs(net: nn.Module, data: datasets.Split, structure: str) -> Callable[[Tensor, str], Tensor]:
    laplace = Laplace(net, "classification", subset_of_weights="last_layer", hessian_structure=structure)
    laplace.fit(DataLoader(TensorDataset(*data.train), 128))
    laplace.optimize_prior_precision(pred_type="glm", method="marglik")
    return lambda x, link: torch.cat([laplace(part, link_approx=link) for part in x.split(256)])


def one_network(run: Experiment, name: str, data: datasets.Split) -> dict:
    """The peer predicts in whichever of its four ways does best on held-out training images."""
    make, structure = NETWORKS[name]
    own = data.validation(1 / 30)
    own = own._replace(x=own.x[:10_000], y=own.y[:10_000])
    torch.manual_seed(run.seed)
    model = BayesianNetwork(make())
    point = fit(model, PointGuide(model), own.train, epochs=10, **run.fit_options(name)).to("cpu")
    net, plain = point.mean_network(), point.predict_at_mean(data.x_test)
    trial = theirs(net, own, structure)
    link = min(LINKS, key=lambda k: scores.nll(ClassPrediction.from_probs(trial(own.x_test, k)), own.y_test))
    contenders = {
        "pyrobcnn": lambda: ours(net, own),
        f"laplace-torch, {link}": lambda: partial(theirs(net, own, structure), link=link),
    }
    results, times = (
        {"the network alone": scores.summary(plain, data.y_test)},
        {key: [] for key in contenders},
    )
    default = ClassPrediction.from_probs(trial(data.x_test, "probit"))
    results["laplace-torch, probit (its default)"] = scores.summary(default, data.y_test)
    for key, build in 2 * [*contenders.items()]:
        began = time.process_time()
        predict = build()
        fitted = time.process_time()
        prediction = ClassPrediction.from_probs(predict(data.x_test))
        times[key].append((fitted - began, time.process_time() - fitted))
        results[key] = scores.summary(prediction, data.y_test) | {
            "same_labels": (prediction.labels == plain.labels).double().mean().item(),
            "seconds": [median(column) for column in zip(*times[key], strict=True)],
        }
    return results


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("laplace", __doc__, argv, results=Path(__file__).parent / "results")
    data = datasets.mnist(run.data)
    run.save({"networks": {name: run.part(name, partial(one_network, run, name, data)) for name in NETWORKS}})


if __name__ == "__main__":
    main()
