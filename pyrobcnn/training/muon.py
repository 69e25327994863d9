"""The optimiser of Keller Jordan's CIFAR-10 speed runs.

`torch.optim.Muon` takes only matrices, and works in bfloat16, which is slow on most CPUs.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's coefficients, which lift small singular values fastest
_SHRINK = 0.002  # of dense weights and biases in a step, at the peak rate


class Muon(Optimizer):
    """For a convnet with BatchNorm, such as `FastNet`, under a Bernoulli or point guide.

    Each filter bank is held at norm √(output channels), and takes steps whose singular values are
    all about `lr`. Dense weights and biases take Nesterov steps. The default rates suit batches of 1,000.

    Args:
        params: The parameters to train.
        lr: The rate of the filter banks. For a batch of B, scale it by √(B/1000).
        dense_lr: The rate of the dense weights. Scale it by B/1000.
        bias_lr: The rate of the biases and other vectors. Scale it by B/1000.
    """

    def __init__(
        self,
        params: Iterable[nn.Parameter],
        lr: float = 0.19,
        *,
        dense_lr: float = 0.01,
        bias_lr: float = 53.0,
    ) -> None:
        params = list(params)
        groups = [
            {"params": [p for p in params if p.ndim > 2], "lr": lr, "momentum": 0.6},
            {"params": [p for p in params if p.ndim == 2], "lr": dense_lr, "decay": _SHRINK / dense_lr},
            {"params": [p for p in params if p.ndim < 2], "lr": bias_lr, "decay": _SHRINK / bias_lr},
        ]
        super().__init__([group for group in groups if group["params"]], {"momentum": 0.85, "decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update the parameters. If there is a `closure`, call it first, and return its loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            momentum = group["momentum"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                gradient = p.grad.add(p, alpha=group["decay"])
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                velocity.mul_(momentum).add_(gradient)
                update = gradient.add_(velocity, alpha=momentum)
                if p.ndim > 2:
                    p.mul_(len(p) ** 0.5 / p.norm())
                    update = orthogonalise(update.flatten(1)).reshape(p.shape)
                p.sub_(update, alpha=group["lr"])
        return loss


class MuonWithAdam(torch.optim.Adam):
    """For a network with no normalisation layers, whose weights must be free to change their length.

    The `hidden` weights take orthogonalised Nesterov steps, and the `others` take Adam's. Where `bfloat16`
    is fast, it is precise enough to orthogonalise in.
    """

    def __init__(
        self,
        hidden: Iterable[Tensor],
        others: Iterable[dict[str, object]],
        lr: float,
        *,
        bfloat16: bool = False,
    ) -> None:
        super().__init__([{"params": list(hidden), "lr": lr}, *others], betas=(0.9, 0.99))
        self.bfloat16 = bfloat16

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the hidden weights, and clear their gradients so that Adam's step passes them by."""
        hidden = self.param_groups[0]
        for p in hidden["params"]:
            if p.grad is None:
                continue
            velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
            self.state[p].setdefault("step", torch.zeros(()))  # which Adam looks for when it loads
            velocity.lerp_(p.grad, 0.1)
            ahead = p.grad.lerp(velocity, 0.9).flatten(1)
            update = orthogonalise(ahead.bfloat16() if self.bfloat16 else ahead)
            fan_out, fan_in = update.shape
            p.sub_(update.reshape(p.shape), alpha=hidden["lr"] * max(1, fan_out / fan_in) ** 0.5)
            p.grad = None
        super().step()


def orthogonalise(matrix: Tensor) -> Tensor:
    """Three Newton–Schulz iterations: the same singular vectors, with singular values pushed towards 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    a, b, c = _QUINTIC
    x = matrix / matrix.norm().clamp_min(torch.finfo(matrix.dtype).tiny)
    for _ in range(3):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
