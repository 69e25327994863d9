"""`fit` against a plain training loop with `nn.Dropout`, in its better memory layout."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.prediction import LAYOUTS
from benchmarks.timing import OURS, fastest, race, seconds
from experiments.harness import Experiment
from pyrobcnn import fit
from pyrobcnn.guides import BernoulliGuide, MeanFieldGuide
from pyrobcnn.guides.base import Guide
from pyrobcnn.models import MLP, NIN, BayesianNetwork, LeNet

BATCH = 128


def plain_epoch(net: nn.Module, x: Tensor, y: Tensor) -> None:
    optimiser = torch.optim.Adam(net.train().parameters(), weight_decay=1 / len(x), fused=True)
    for rows in torch.randperm(len(x), device=x.device).split(BATCH):
        optimiser.zero_grad()
        F.cross_entropy(net(x[rows]), y[rows]).backward()
        optimiser.step()


def against(
    run: Experiment, guide: Guide, net: nn.Module, shape: tuple[int, ...], steps: int, rounds: int = 3
) -> dict:
    rows = run.size(steps * BATCH, 2)
    x, y = torch.rand(rows, *shape, device=run.device), torch.randint(10, (rows,), device=run.device)
    nets = [copy.deepcopy(net).to(run.device, memory_format=layout) for layout in LAYOUTS]
    best = fastest(nets, lambda own: seconds(partial(plain_epoch, own, x[:BATCH], y[:BATCH])))
    ours = partial(
        fit, guide.model, guide, (x, y), epochs=1, batch_size=BATCH, device=run.device, progress=False
    )
    return race({OURS: ours, "plain loop": partial(plain_epoch, best, x, y)}, run.size(rounds, 1))


def lenet(run: Experiment, mean_field: bool = False) -> dict:
    net = LeNet()
    guide = (MeanFieldGuide if mean_field else BernoulliGuide)(BayesianNetwork(net))
    return against(run, guide, peers.with_dropout(net, ["conv1", "conv2", "fc1"]), (1, 28, 28), 30)


def nin(run: Experiment) -> dict:
    net, layers = run.size(NIN, partial(NIN, widths=[2] * 8))(), ["conv2", "conv3"]
    guide = BernoulliGuide(BayesianNetwork(net), layers=layers, on="input")
    return against(run, guide, peers.with_dropout(net, layers, on_input=True), (3, 32, 32), 2)


def mlp(run: Experiment) -> dict:
    """So small that Pyro's own work is most of a step."""
    net = MLP(8, 10)
    return against(
        run,
        BernoulliGuide(BayesianNetwork(net)),
        peers.with_dropout(net, ["hidden.0", "hidden.1"]),
        (8,),
        100,
        rounds=15,
    )
