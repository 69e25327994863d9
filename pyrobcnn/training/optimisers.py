"""The optimiser and the schedule of `fit`."""

import math
from collections.abc import Callable

import torch
from pyro.optim import PyroOptim
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from pyrobcnn import checks
from pyrobcnn.guides.base import Guide
from pyrobcnn.models.gp.base import GaussianProcess

OptimizerLike = Optimizer | Callable[..., Optimizer] | None
ScheduleLike = str | Callable[[Optimizer, int], LRScheduler] | None

_BODY_SHARE = 0.15  # of a GP's learning rate, at which its network learns


def trainable(guide: Guide) -> list[nn.Parameter]:
    """What SVI learns: the guide's parameters and the model's point estimates."""
    parameters = [*guide.parameters(), *(p for _, p in guide.model.point_parameters())]
    return [p for p in parameters if p.requires_grad]


def make_optimizer(optimizer: OptimizerLike, lr: float | None, guide: Guide) -> Optimizer:
    """The optimiser that `fit`'s arguments `optimizer` and `lr` describe, or by default the guide's own."""
    parameters = trainable(guide)
    recipe = guide.recipe()
    if lr is not None:
        checks.positive("lr", lr)
    if optimizer is None and recipe.lbfgs:
        return torch.optim.LBFGS(parameters, lr or recipe.lr, max_iter=20, line_search_fn="strong_wolfe")
    if optimizer is None:
        return _adam(parameters, lr or recipe.lr, guide)
    if not isinstance(optimizer, Optimizer):
        if isinstance(optimizer, PyroOptim) or not callable(optimizer):
            raise ValueError("optimizer must be a torch optimiser or its class, such as torch.optim.SGD.")
        return optimizer(parameters) if lr is None else optimizer(parameters, lr=lr)
    if lr is not None:
        raise ValueError("The optimiser already has a learning rate. Leave out `lr`.")
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if missing := sum(id(p) not in held for p in parameters):
        raise ValueError(
            f"The optimiser lacks {missing} of the {len(parameters)} tensors that SVI learns. Build it on "
            "[*guide.parameters(), *model.parameters()], or freeze them with requires_grad_(False)."
        )
    return optimizer


def make_schedule(schedule: ScheduleLike, optimizer: Optimizer, num_steps: int) -> LRScheduler:
    """The scheduler that `fit`'s argument `schedule` describes, for a run of that many steps."""
    if callable(schedule):
        return schedule(optimizer, num_steps)
    if schedule is None:
        schedule = "constant" if isinstance(optimizer, torch.optim.LBFGS) else "cosine"
    shapes: dict[str, Callable[[int, int], float]] = {
        "cosine": _warm_cosine,
        "linear": lambda step, total: 1 - step / total,
        "constant": lambda step, total: 1.0,
    }
    shape = shapes[checks.choice("schedule", schedule, shapes)]
    return LambdaLR(optimizer, lambda step: shape(step, num_steps))


def _adam(parameters: list[nn.Parameter], lr: float, guide: Guide) -> Optimizer:
    """The noise level has far further to go than a weight, so it learns faster. A GP's network is slower."""
    model = guide.model
    body = model.body if isinstance(model, GaussianProcess) else None
    noise = {id(p) for p in model.likelihood.parameters()}
    slow = set() if body is None else {id(p) for p in body.parameters()}
    groups: list[dict[str, object]] = [
        {"params": [p for p in parameters if id(p) not in noise | slow]},
        {"params": [p for p in parameters if id(p) in slow], "lr": _BODY_SHARE * lr},
        {"params": [p for p in parameters if id(p) in noise], "lr": max(lr, min(5 * lr, 0.05))},
    ]
    return torch.optim.Adam([group for group in groups if group["params"]], lr, (0.9, 0.99), fused=True)


def _warm_cosine(step: int, total: int) -> float:
    """Up in a line for a tenth of the steps, then down to zero along a half cosine."""
    warm = total // 10
    if step < warm:
        return (step + 1) / warm
    return (1 + math.cos(math.pi * (step - warm) / (total - warm))) / 2
