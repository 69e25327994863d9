"""GP classification at the defaults, on scikit-learn's 8 × 8 digits, beside a support-vector machine.

The set is in the order of its writers. So its last 30% asks for new writers, and a random 30% for known ones.
"""

import time
from collections.abc import Sequence
from functools import partial

import torch
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from experiments.datasets import Split
from experiments.harness import Experiment
from pyrobcnn import fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, FactorisedGuide
from pyrobcnn.models import SVGP, ExactGP, SpectralGP

METHODS = {
    "ExactGP": (ExactGP, BaselineGuide),
    "SVGP": (SVGP, BaselineGuide),
    "SpectralGP": (SpectralGP, FactorisedGuide),
}


def one_fit(run: Experiment, data: Split, method: str) -> dict[str, dict[str, float]]:
    make_model, make_guide = METHODS[method]
    model = make_model(data.x.shape[1], 10, likelihood="categorical")
    began = time.process_time()
    options = {"epochs": run.size(None, 1), "seed": run.seed, "device": run.device}
    posterior = fit(model, make_guide(model), data.train, **options)
    seconds = {"seconds": time.process_time() - began}
    results = {method: scores.summary(posterior.predict(data.x_test, seed=0), data.y_test) | seconds}
    if isinstance(model, SpectralGP):
        posterior.guide.backstop.hold(None)
        results[f"{method}, backstop=False"] = scores.summary(
            posterior.predict(data.x_test, seed=0), data.y_test
        )
    return results


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("digits", __doc__, argv)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x[: run.size(None, 20), run.size(slice(None), slice(26, 29))]
    splits = {"known writers": torch.randperm(len(x)), "new writers": torch.arange(len(x))}
    results = {}
    for name, order in list(splits.items())[: run.size(None, 1)]:
        train, test = order.tensor_split([round(0.7 * len(x))])
        data = Split(x[train], y[train], x[test], y[test])
        results[name] = {}
        for method in METHODS:
            results[name] |= run.part(f"{name}-{method}", partial(one_fit, run, data, method))
        results[name]["scikit-learn's SVC"] = {
            "error": 1 - SVC().fit(*data.train).score(data.x_test, data.y_test)
        }
    run.save({"splits": results})


if __name__ == "__main__":
    main()
