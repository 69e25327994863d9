"""The sparse-spectrum GPs away from their data, with the backstop and without, beside the exact GP.

The curve is sin 3x + 0.3x with noise 0.1, from 100 rows in [−2, −0.8] and [0.8, 2]. On a table, training
lacks the 30th to 55th percentiles of the first input, which are the gap, and its top 15%, which lie beyond.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from experiments import datasets
from experiments.harness import Experiment
from pyrobcnn import Posterior, fit
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, VSSGPGuide
from pyrobcnn.models import ExactGP, SpectralGP

Regions = dict[str, tuple[Tensor, Tensor]]  # "train", and the rows to test on

MOST_ROWS = 10_000
EXACT_ROWS = 1000
GUIDES = {"VSSGP": VSSGPGuide, "fVSSGP": FactorisedGuide}


def curve(run: Experiment) -> Regions:
    def rows(count: int, near: float, far: float) -> tuple[Tensor, Tensor]:
        u = 2 * torch.rand(run.size(count, 10), 1, dtype=torch.float64) - 1
        x = u.sign() * near + u * (far - near)
        return x, (3 * x).sin() + 0.3 * x + 0.1 * torch.randn_like(x)

    return {
        "train": rows(100, 0.8, 2),
        "within": rows(500, 0.8, 2),
        "gap": rows(500, 0, 0.6),
        "beyond": rows(500, 2.3, 4),
    }


def sines(run: Experiment) -> Regions:
    """Σ sin 3x over six inputs, from 60 rows with no noise."""
    x = torch.rand(560, 6)
    y = (3 * x).sin().sum(1)
    return {"train": (x[:60], y[:60]), "within": (x[60:], y[60:])}


def table(run: Experiment, name: str) -> Regions:
    data = datasets.large(run.data, name) if name == "kin40k" else datasets.uci(run.data, name, 0)
    y = (data.y - data.y.mean()) / data.y.std()
    level = data.x[:, 0].argsort(stable=True).argsort() / len(y)
    is_gap = (level > 0.3) & (level < 0.55)
    is_beyond = level > 0.85
    known = (~is_gap & ~is_beyond).nonzero()[:, 0]
    train, within = known[torch.randperm(len(known))].tensor_split([min(round(0.8 * len(known)), MOST_ROWS)])
    chosen = {"train": train, "within": within, "gap": is_gap, "beyond": is_beyond}
    return {region: (data.x[rows], y[rows]) for region, rows in chosen.items()}


PROBLEMS: dict[str, tuple[Callable[[Experiment], Regions], tuple[str, ...], int]] = {
    "curve": (curve, ("VSSGP", "fVSSGP"), 3),
    "six sines": (sines, ("VSSGP",), 5),
    "concrete": (partial(table, name="concrete"), ("VSSGP",), 3),
    "kin8nm": (partial(table, name="kin8nm"), ("fVSSGP",), 1),
    "kin40k": (partial(table, name="kin40k"), ("fVSSGP",), 1),
}


def scored(posterior: Posterior, regions: Regions, seconds: float) -> dict[str, float]:
    results = {"seconds": seconds}
    for region, (x, y) in list(regions.items())[1:]:
        results |= {
            f"{region}_{key}": value for key, value in scores.summary(posterior.predict(x), y).items()
        }
    return results


def one_seed(run: Experiment, problem: str, seed: int) -> dict[str, dict[str, float]]:
    torch.manual_seed(run.seed + seed)
    make_regions, methods, _ = PROBLEMS[problem]
    regions = make_regions(run)
    x, y = regions["train"]
    options = {"epochs": run.size(None, 1), "device": run.device}

    began = time.process_time()
    exact = ExactGP(x.shape[1])
    posterior = fit(
        exact, BaselineGuide(exact, restarts=run.size(None, 1)), (x[:EXACT_ROWS], y[:EXACT_ROWS]), **options
    )
    results = {"exact GP": scored(posterior, regions, time.process_time() - began)}
    for method in methods:
        began = time.process_time()
        model = SpectralGP(x.shape[1])
        posterior = fit(
            model, GUIDES[method](model, backstop=False, restarts=run.size(None, 1)), (x, y), **options
        )
        seconds = time.process_time() - began
        results[f"{method} alone"] = scored(posterior, regions, seconds)

        # The default trains in just the same way, and then takes this step.
        began = time.process_time()
        posterior.guide.wants_backstop = True
        posterior.guide.finish([(x, y)])
        results[method] = scored(posterior, regions, seconds + time.process_time() - began)
    return results


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("beyond", __doc__, argv)
    results = {}
    for problem in run.size(PROBLEMS, ["curve"]):
        seeds = range(run.size(PROBLEMS[problem][2], 1))
        runs = [run.part(f"{problem}-{seed}", partial(one_seed, run, problem, seed)) for seed in seeds]
        results[problem] = {
            method: {key: fmean(one[method][key] for one in runs) for key in first}
            for method, first in runs[0].items()
        }
    run.save({"problems": results})


if __name__ == "__main__":
    main()
