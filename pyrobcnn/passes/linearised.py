"""Running a network's first-order expansion in its weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.noise import Noise


@dataclass(frozen=True)
class Linearised(Noise):
    """A pass on the weights w gives f(centre) + J (w − centre), where J is the Jacobian at the centre."""

    centre: Weights

    def expansion(self, function: Callable[[Weights], Tensor], weights: Weights) -> Tensor:
        """Evaluate that for `function`, which maps weights to f.

        J v is the transpose of the linear map u ↦ Jᵀu. Forward-mode differentiation would give it at once,
        but its state belongs to the whole process, so two threads could not both use it.
        """
        offsets = {name: weights[name] - centre for name, centre in self.centre.items()}
        f, pull_back = torch.func.vjp(function, dict(self.centre))[:2]
        push_forward = torch.func.vjp(pull_back, torch.zeros_like(f))[1]
        (change,) = push_forward((offsets,))
        return f + change
