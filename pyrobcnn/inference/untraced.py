"""The loss of a network under a built-in guide, without Pyro's tracing, which is most of a small step.

Tests hold its value and its gradient to those of the stock ELBO.
"""

import math
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.bernoulli import AdoptedDropoutGuide, BernoulliGuide
from pyrobcnn.guides.concrete import ConcreteGuide
from pyrobcnn.guides.meanfield import MeanFieldGuide
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.guides.point import PointGuide
from pyrobcnn.inference.elbo import has_other_effects, site_kl
from pyrobcnn.models.network import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import rewound

_FIXED = (PointGuide, BernoulliGuide, AdoptedDropoutGuide)  # whose KL is a weight decay
_LEARNED = (ConcreteGuide, MeanFieldGuide)


def untraced(guide: Guide, batch: tuple[Inputs, ...]) -> "Untraced | None":
    """None for a subclass, which may do anything, and where Pyro has work that only a trace would see."""
    if type(guide.model) is not BayesianNetwork or type(guide) not in (*_FIXED, *_LEARNED):
        return None
    found = (Decaying if type(guide) in _FIXED else Untraced)(cast(NetworkGuide, guide))
    with torch.no_grad(), rewound(guide.model.anchor.device):
        return None if has_other_effects(lambda: found.terms(*rows.take(batch, slice(2)))) else found


class Untraced:
    def __init__(self, guide: NetworkGuide) -> None:
        self.guide, self.model = guide, guide.model

    def terms(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As `elbo_terms`."""
        families = self.guide.distributions()
        drawn = {name: q.rsample() for name, q in families.items()}
        # First, since an Embedding with a max_norm changes its weight in place.
        nll, extra = self._nll(x, y, weights, drawn, self.guide.training_noise()), self.guide.extra_kl()
        kl = sum((site_kl(q, self.model.prior(name)) for name, q in families.items()), self.model.anchor)
        return nll, kl if extra is None else kl + extra

    def backward(self, terms: Tensor, share: float) -> None:
        """Add the gradient of `terms`, which are `share` times the two."""
        terms.sum().backward()

    def _nll(self, x: Inputs, y: Tensor, weights: Tensor | None, drawn: Weights, noise: Noise) -> Tensor:
        model, count = self.model, len(y)
        heads = model.run(x, drawn, noise, train=model.training and torch.is_grad_enabled())
        each = [model.likelihood.log_likelihood(f, y) for f in heads.unbind()]
        total = sum(each[1:], each[0])
        return (total if weights is None else total * weights).sum() * (-model.stands_for(count) / count)


class Decaying(Untraced):
    """The KL is a constant plus a factor on each weight's squared norm, and needs no autograd."""

    def __init__(self, guide: NetworkGuide) -> None:
        super().__init__(guide)
        self.means, self.noise, scale = guide.mean_weights(), guide.training_noise(), self.model.prior_scale
        masks = guide.mask_terms(guide.start_probs) if isinstance(guide, BernoulliGuide) else ({}, 0.0)
        of_masks, constant = cast(tuple[Mapping[str, float], float], masks)
        self.factors = {name: of_masks.get(name, 0.0) + 0.5 / scale**2 for name in self.means}
        self.vector = self.model.anchor.new_tensor([*self.factors.values()])
        self.constant = constant + sum(map(torch.numel, self.means.values())) * math.log(
            scale * math.sqrt(2 * math.pi)
        )

    def terms(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            squares = torch.stack(torch._foreach_norm([*self.means.values()])).square()
        return self._nll(x, y, weights, self.means, self.noise), (squares * self.vector).sum() + self.constant

    def backward(self, terms: Tensor, share: float) -> None:
        if terms.requires_grad:
            super().backward(terms, share)
        with torch.no_grad():
            for name, weight in self.means.items():
                if weight.requires_grad:
                    weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                    weight.grad.add_(weight, alpha=2 * share * self.factors[name])
