"""The loss of a network under a built-in guide, without Pyro's tracing, which is most of a small step.

Tests hold its value and its gradient to those of the stock ELBO.
"""

import math
from typing import cast

import torch
from pyro.distributions import Delta
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.bernoulli import AdoptedDropoutGuide, BernoulliGuide
from pyrobcnn.guides.concrete import ConcreteGuide
from pyrobcnn.guides.masked import gaussian_factor
from pyrobcnn.guides.meanfield import MeanFieldGuide
from pyrobcnn.guides.network import NetworkGuide, weight_kl
from pyrobcnn.guides.point import PointGuide
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.models.priors import IsotropicNormal
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream
from pyrobcnn.torch_internals import add_each, norms
from pyrobcnn.training.elbo import has_other_effects, site_kl

_FIXED = (PointGuide, BernoulliGuide, AdoptedDropoutGuide)  # whose KL to N(0, s²) is a weight decay
_LEARNED = (ConcreteGuide, MeanFieldGuide)


class Untraced:
    """The two terms of the loss, from a network guide's `distributions` and `training_noise`."""

    def __init__(self, guide: NetworkGuide) -> None:
        self.guide = guide
        self.model = guide.model

    def terms(
        self, stream: Stream, x: Inputs, y: Tensor, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """What `elbo_terms` gives, with its noise from `stream`."""
        families = self.guide.distributions()
        noise = self.guide.training_noise()
        with stream:
            drawn = {name: q.rsample() for name, q in families.items()}
        # The pass comes first, since an Embedding with a max_norm changes its weight in place.
        nll = self._nll(stream, x, y, weights, drawn, noise)
        with stream:
            extra = self.guide.extra_kl()
        kl = self.model.anchor
        for name, q in families.items():
            prior = self.model.prior(name)
            kl = kl + (site_kl(q, prior) if isinstance(q, Delta) else weight_kl(q, prior, drawn[name]))
        return nll, kl if extra is None else kl + extra

    def backward(self, nll: Tensor, kl: Tensor, share: float) -> Tensor:
        """Add `share` times the gradient of the two terms, and return that share of them."""
        terms = share * torch.stack([nll, kl])
        terms.sum().backward()
        return terms.detach()

    def _nll(
        self, stream: Stream, x: Inputs, y: Tensor, weights: Tensor | None, drawn: Weights, noise: Noise
    ) -> Tensor:
        model = self.model
        with stream:
            f, *companions = model.run(x, drawn, noise, train=model.training and torch.is_grad_enabled())
        log_likelihood = model.likelihood.log_likelihood(f, y)
        for head in companions:
            log_likelihood = log_likelihood + model.likelihood.log_likelihood(head, y)
        if weights is not None:
            log_likelihood = log_likelihood * weights
        return log_likelihood.sum() * (-model.stands_for(len(y)) / len(y))


class Decaying(Untraced):
    """For a guide whose KL is a weight decay: constant + Σ factor · ‖weight‖². That needs no autograd."""

    def __init__(self, guide: NetworkGuide) -> None:
        super().__init__(guide)
        self._means = guide.mean_weights()
        self._noise = guide.training_noise()
        scales = {name: cast(IsotropicNormal, self.model.prior(name)).scale for name in self._means}
        factors = {name: 0.5 / scale**2 for name, scale in scales.items()}
        self._constant = sum(
            self._means[name].numel() * math.log(scale * math.sqrt(2 * math.pi))
            for name, scale in scales.items()
        )
        if isinstance(guide, BernoulliGuide):
            self._constant -= float(guide.mask_entropy(guide.start_probs))
            for layer, drop_prob in guide.start_probs.items():
                for name in guide.masked_weights[layer]:
                    factors[name] += float(gaussian_factor(drop_prob, scales[name]))
        self._factors = self.model.anchor.new_tensor(list(factors.values()))
        self._trained: dict[float, list[Tensor]] = {}  # by their factor
        for name, weight in self._means.items():
            if weight.requires_grad:
                self._trained.setdefault(factors[name], []).append(weight)

    def terms(
        self, stream: Stream, x: Inputs, y: Tensor, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            squares = torch.stack(list(norms(list(self._means.values())))).square()
        kl = (squares * self._factors).sum() + self._constant
        return self._nll(stream, x, y, weights, self._means, self._noise), kl

    def backward(self, nll: Tensor, kl: Tensor, share: float) -> Tensor:
        if nll.requires_grad:
            nll.backward(torch.full_like(nll, share))
        with torch.no_grad():
            for factor, weights in self._trained.items():
                add_each([_dense_gradient(weight) for weight in weights], weights, 2 * share * factor)
            return share * torch.stack([nll, kl])


def untraced(guide: Guide, batch: tuple[Inputs, ...]) -> Untraced | None:
    """None for a subclass, which may do anything, and where Pyro has work that only a trace would see."""
    model = guide.model
    if type(model) is not BayesianNetwork or type(guide) not in (*_FIXED, *_LEARNED):
        return None
    is_decay = all(isinstance(model.prior(name), IsotropicNormal) for name in model.weight_names)
    kind = Decaying if is_decay and type(guide) in _FIXED else Untraced
    found = kind(cast(NetworkGuide, guide))
    x, y = cast(tuple[Inputs, Tensor], rows.take(batch[:2], slice(2)))
    with torch.no_grad(), Stream(0):
        return None if has_other_effects(lambda: found.terms(Stream(0), x, y)) else found


def _dense_gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    elif weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
    return weight.grad
