"""A training script that runs unchanged alone and under torchrun. The tests compare what it saves."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import Dataset

from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide, FactorisedGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, SpectralGP
from tests.cases import classifier, images, quiet_fit, table

RANK = int(os.environ.get("RANK", 0))


class Logged(Dataset):
    def __init__(self):
        self.x, self.y = table(25)
        self.read = []

    def __len__(self):
        return 25

    def __getitem__(self, row):
        self.read.append(row)
        return self.x[row], self.y[row]


def one_step(kind, batch_size=25):
    """With SGD at a constant rate, equal results mean equal gradients."""
    torch.manual_seed(0)
    data = Logged()
    model = (
        SpectralGP(2, 2, num_features=5) if kind == "gp" else BayesianNetwork(MLP(2, 2), "gaussian").double()
    )
    guide = FactorisedGuide(model, single_precision=False) if kind == "gp" else PointGuide(model)
    if kind == "gp":
        guide.start(data.x, data.y)
    options = {"optimizer": torch.optim.SGD, "lr": 1e-3, "schedule": "constant", "seed": 0}
    history = quiet_fit(model, guide, data, epochs=1, batch_size=batch_size, **options).history
    learned = {name: p.detach() for part in (model, guide) for name, p in part.named_parameters()}
    return {"learned": learned, "terms": [history.nll, history.kl]}, data.read


def masked_output():
    """Every row is the same, so only the masks can tell the ranks apart."""
    torch.manual_seed(0)
    model, seen = BayesianNetwork(MLP(1, 1), "gaussian"), []
    model.net.out.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    quiet_fit(model, BernoulliGuide(model, 0.5), (torch.ones(4, 1), torch.ones(4)), epochs=1, seed=0)
    return seen[-1]


def validated():
    """The score of a point estimate that does not move, and how many rows this rank predicted for it."""
    (model, guide), counts = classifier("point"), []
    predict = Posterior.predict
    with mock.patch.object(
        Posterior, "predict", lambda p, x, *a, **k: counts.append(len(x)) or predict(p, x, *a, **k)
    ):
        history = quiet_fit(
            model.eval().requires_grad_(False), guide, images(), epochs=1, lr=1e-12, validation=images(9)
        ).history
    return history.validation_nll, sum(counts)


def long_run(checkpoint, die_after=None):
    def maybe_die(posterior):
        if len(posterior.history.nll) == die_after and RANK == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    model, guide = classifier("concrete")
    torch.manual_seed(RANK)  # so the ranks would pick different seeds, if they did not agree on one
    options = {"validation": images(9), "checkpoint": checkpoint, "callback": maybe_die}
    posterior = quiet_fit(model, guide, images(), epochs=4, batch_size=8, **options)
    return [posterior.model.state_dict(), posterior.guide.state_dict(), posterior.history.validation_nll]


if __name__ == "__main__":
    folder, stage = Path(sys.argv[1]), sys.argv[2]
    if stage == "first":
        results = {kind: one_step(kind) for kind in ("network", "gp")}
        results |= {"single rows": one_step("gp", 1), "masks": masked_output(), "whole": long_run(None)}
        results["validated"] = validated()
        torch.save(results, folder / f"first-{RANK}.pt")
        torch.distributed.barrier()
        long_run(folder / f"checkpoint-{RANK}", die_after=2)
    else:
        torch.save(long_run(folder / f"checkpoint-{RANK}"), folder / f"resumed-{RANK}.pt")
