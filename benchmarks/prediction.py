"""MC prediction against the peers, each at its best batch size and memory layout."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from benchmarks import peers
from benchmarks.timing import OURS, fastest, peak_tensor_bytes, race, seconds
from experiments.harness import Experiment
from pyrobcnn import Posterior
from pyrobcnn.guides import BaselineGuide, BernoulliGuide, MeanFieldGuide
from pyrobcnn.guides.base import Guide
from pyrobcnn.models import NIN, BayesianNetwork, ExactGP, LeNet

LAYOUTS = (torch.contiguous_format, torch.channels_last)
INHERITED = "Predictive on pyrobcnn's model"


class Peer(NamedTuple):
    make: Callable[..., peers.Predict]
    can_fold: bool = False  # whether it can also put the draws into the batch


@torch.no_grad()
def in_batches(predict: peers.Predict, x: Tensor, batch: int, draws: int) -> Tensor:
    return torch.cat([predict(rows, draws) for rows in x.split(batch)])


def tuned(peer: Peer, net: nn.Module, x: Tensor, draws: int) -> tuple[Callable[[], Tensor], str]:
    def build(layout: Any, folded: bool) -> peers.Predict:
        own = copy.deepcopy(net).to(memory_format=layout)
        return peer.make(own, folded) if peer.can_fold else peer.make(own)

    def cost(setting: tuple) -> float:
        layout, folded, batch = setting
        trial_draws = draws if folded or len(x) == 1 else min(draws, 5)
        return (
            seconds(partial(in_batches, build(layout, folded), x[:batch], batch, trial_draws))
            / batch
            / trial_draws
        )

    batches = {False: (4, 32, 128, 512), True: (1, 4, 64, 512) if x.is_cuda else (1, 4)}
    settings = [
        (layout, folded, batch)
        for layout, folded in product(LAYOUTS, (False, True) if peer.can_fold else (False,))
        for batch in sorted({min(batch, len(x)) for batch in batches[folded]})
    ]
    layout, folded, batch = fastest(settings, cost)
    description = f"batch {batch}, {str(layout).removeprefix('torch.')}" + ", draws in the batch" * folded
    return partial(in_batches, build(layout, folded), x, batch, draws), description


def against(
    run: Experiment, guide: Guide, net: nn.Module, rivals: dict[str, Peer], shape: Sequence[int], rounds: int
) -> dict:
    x, draws = torch.rand(run.size(shape[0], 2), *shape[1:], device=run.device), run.size(100, 2)
    posterior = Posterior(guide.model, guide).to(run.device)
    chosen = {name: tuned(peer, net.to(run.device), x, draws) for name, peer in rivals.items()}
    contenders = {OURS: partial(posterior.predict, x, draws, progress=False)}
    if "one pass" not in rivals:
        contenders[INHERITED] = partial(in_batches, peers.predictive_on(guide), x, 256, draws)
    results = race(contenders | {name: work for name, (work, _) in chosen.items()}, run.size(rounds, 1))
    return {
        name: result | ({"setting": chosen[name][1]} if name in chosen else {})
        for name, result in results.items()
    }


def lenet(run: Experiment, rows: int, rounds: int) -> dict:
    net, rivals = LeNet(), {"plain loop": Peer(peers.plain_loop), "Predictive": Peer(peers.pyro_predictive)}
    if find_spec("baal") and find_spec("torch_uncertainty") and not run.smoke:
        rivals |= {"Baal": Peer(peers.baal, True), "TorchUncertainty": Peer(peers.torch_uncertainty, True)}
    theirs = peers.with_dropout(net, ["conv1", "conv2", "fc1"])
    return against(run, BernoulliGuide(BayesianNetwork(net)), theirs, rivals, (rows, 1, 28, 28), rounds)


def by_moments(run: Experiment) -> dict:
    net, draws = LeNet().to(run.device), run.size(100, 2)
    model, x = BayesianNetwork(net), torch.rand(run.size(256, 2), 1, 28, 28, device=run.device)
    posterior = Posterior(model, BernoulliGuide(model))
    plain, _ = tuned(Peer(peers.plain_loop), peers.with_dropout(net, ["conv1", "conv2", "fc1"]), x, draws)
    contenders = {OURS: partial(posterior.predict_by_moments, x, progress=False), "plain loop": plain}
    return race(contenders, run.size(3, 1))


def exact_row(run: Experiment) -> dict:
    x = torch.randn(run.size(4000, 20), 8, dtype=torch.float64, device=run.device)
    y, model, row = x.sum(1).sin(), ExactGP(8).to(run.device), x[:1] + 1
    guide = BaselineGuide(model)
    guide.start(x, y)
    contenders = {
        OURS: partial(Posterior(model, guide).predict, row, progress=False),
        "GPyTorch, with its exact cache": partial(peers.gpytorch_cached(x, y, exact=True), row),
        "GPyTorch, with a cache of rank 100": partial(peers.gpytorch_cached(x, y, exact=False), row),
    }
    for work in contenders.values():
        work()
    return race(contenders, run.size(9, 1))


def mean_field(run: Experiment) -> dict:
    net, rivals = LeNet(), {"plain loop": Peer(partial(peers.gaussian_loop, scale=0.01))}
    return against(run, MeanFieldGuide(BayesianNetwork(net)), net, rivals, (128, 1, 28, 28), 3)


def nin(run: Experiment) -> dict:
    net, layers = run.size(NIN, partial(NIN, widths=[2] * 8))(), ["conv2", "conv3"]
    guide = BernoulliGuide(BayesianNetwork(net), layers=layers, on="input")
    theirs = peers.with_dropout(net, layers, on_input=True)
    return against(run, guide, theirs, {"plain loop": Peer(peers.plain_loop)}, (4, 3, 32, 32), 3)


def resnet_head(run: Experiment) -> dict:
    net, side = resnet18().eval(), run.size(224, 8)
    one_pass = Peer(lambda own: lambda x, _: own(x).softmax(-1))
    guide = BernoulliGuide(BayesianNetwork(net, layers=["fc"]))
    return against(run, guide, net, {"one pass": one_pass}, (32, 3, side, side), 9)


def memory(run: Experiment) -> dict:
    model, x = BayesianNetwork(LeNet()), torch.rand(run.size(120, 2), 1, 28, 28, device=run.device)
    posterior = Posterior(model, BernoulliGuide(model)).to(run.device)
    posterior.predict(x[:1], 1)
    few, many = (
        peak_tensor_bytes(partial(posterior.predict, x, t), run.device) for t in run.size((10, 1000), (2, 3))
    )
    return {"megabytes_at_10": few / 1e6, "megabytes_at_1000": many / 1e6, "ratio": many / few}
