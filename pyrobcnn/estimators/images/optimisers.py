"""The optimiser that suits each kind of image network."""

from functools import partial

from torch.optim import Adam, Optimizer

from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.models import DSN
from pyrobcnn.passes.layers import last_layers
from pyrobcnn.training.muon import Muon, MuonWithAdam
from pyrobcnn.training.optimisers import OptimizerLike, trainable

_ADAM_LR = 2e-3


def from_scratch(guide: NetworkGuide, lr: float, *, bfloat16: bool = False) -> Optimizer:
    """Muon at `lr` for the conv and dense weights before the heads, and Adam for the rest.

    As in the talk, DSN's companion heads learn at a thousandth of the rate.
    """
    net = guide.model.net
    weights = guide.mean_weights()
    heads = {"mlp3.3"} if isinstance(net, DSN) else last_layers(net)
    companions = {name: w for name, w in weights.items() if name.startswith("heads.")}
    matrices = {name: w for name, w in weights.items() if w.ndim > 1 and name not in companions}
    hidden = [w for name, w in matrices.items() if name.removesuffix(".weight") not in heads]
    placed = {id(w) for w in (*hidden, *companions.values())}
    others: list[dict[str, object]] = [
        {"params": [p for p in trainable(guide) if id(p) not in placed], "lr": _ADAM_LR},
        {"params": [*companions.values()], "lr": _ADAM_LR / 1000},
    ]
    return MuonWithAdam(hidden, others, lr, bfloat16=bfloat16)


def fine_tuning(guide: NetworkGuide) -> Optimizer:
    """The pretrained body learns at a hundredth of the new head's rate."""
    body = [p for _, p in guide.model.point_parameters() if p.requires_grad]
    groups: list[dict[str, object]] = [
        {"params": body, "lr": 1e-4},
        {"params": list(guide.parameters()), "lr": 1e-2},
    ]
    return Adam(groups, fused=True)


def for_fastnet(batch_size: int) -> OptimizerLike:
    """`Muon`, with its default rates scaled from batches of 1,000 to this size."""
    share = batch_size / 1000
    return partial(Muon, lr=0.19 * share**0.5, dense_lr=0.01 * share, bias_lr=53 * share)
