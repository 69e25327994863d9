"""The predictive distribution that draws of f give under a mixture of Gaussians."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from pyrobcnn.likelihoods.belief import Belief, Moments
from pyrobcnn.locks import cached_property

_ROOT_HALF = math.sqrt(0.5)
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_LEAST_WEIGHT = 1e-30  # for one that has rounded to 0, since it divides
_LAST_STEP = 1e-4  # of the narrowest spread. The error after such a step of Newton's is about its square
_TRUSTED_STEPS = 6  # after which every other step bisects
_MOST_STEPS = 200


@dataclass(frozen=True, eq=False)
class GaussianMixture(Belief):
    """The equal mixture of P parts, in each of which every target has K Gaussians of its own.

    The rows come after the components, so that a sum over those runs along whole rows of memory.

    Attributes:
        weights: Of each part's components, [K, P, N, D].
        means: Likewise.
        spreads: Their standard deviations.
        epistemic_variance: [N, D].
        censored_below: [D], if all that lies below stands for one value of the target, such as zero.
    """

    weights: Tensor
    means: Tensor
    spreads: Tensor
    epistemic_variance: Tensor
    censored_below: Tensor | None = None

    @classmethod
    def of(cls, weights: Tensor, means: Tensor, spreads: Tensor, num_clusters: int | None) -> Self:
        """From the components of T draws, each [K, T, N, D].

        Each draw is a part, unless the draws come in clusters. Then a component's Gaussians in one cluster
        become one, with the same weight, mean and variance.
        """
        draw_means = (weights * means).sum(0)
        epistemic_variance = (draw_means - draw_means.mean(0)).square().mean(0)
        if num_clusters is None:
            return cls(weights, means, spreads, epistemic_variance)
        weights, means, spreads = (
            part.unflatten(1, (-1, num_clusters)) for part in (weights, means, spreads)
        )
        weights = weights + _LEAST_WEIGHT
        totals = weights.sum(1)
        centres = (weights * means).sum(1) / totals
        variances = (weights * _second_moments(means - centres[:, None], spreads)).sum(1) / totals
        return cls(totals / weights.shape[1], centres, variances.sqrt(), epistemic_variance)

    @cached_property
    def moments(self) -> Moments:
        mean = (self.weights * self.means).sum(0).mean(0)
        variance = (self.weights * _second_moments(self.means - mean, self.spreads)).sum(0).mean(0)
        return Moments(mean, variance, self.epistemic_variance)

    @cached_property
    def core(self) -> Moments:
        """The zeros' component lies anywhere far below. Widening about the mean would lift all the others."""
        if self.censored_below is None:
            return self.moments
        weights = self.weights * ndtr((self.means - self.censored_below) / self.spreads) + _LEAST_WEIGHT
        return replace(self, weights=weights / weights.sum(0).mean(0)).moments

    def log_prob(self, y: Tensor) -> Tensor:
        return _log_mean(self._log_densities(y).flatten(2).sum(2))

    def log_prob_of_each(self, y: Tensor) -> Tensor:
        return _log_mean(self._log_densities(y))

    def cdf(self, y: Tensor) -> Tensor:
        centred = (y - self.means) / self.spreads * _ROOT_HALF
        return 0.5 + (self.weights * centred.erf()).flatten(0, 1).sum(0) * (0.5 / self.means.shape[1])

    def quantile(self, level: float) -> Tensor:
        if self.means.requires_grad and torch.is_grad_enabled():
            return super().quantile(level)
        parts = (self.weights / self.means.shape[1], self.means, self.spreads)
        weights, means, spreads = (part.flatten(2).flatten(0, 1) for part in parts)
        return _newton(weights, means, spreads, NormalDist().inv_cdf(level)).view(self.means.shape[2:])

    def _log_densities(self, y: Tensor) -> Tensor:
        """Of each target in each part, [P, N, D]."""
        z = (y - self.means) / self.spreads
        terms = ((self.weights + _LEAST_WEIGHT) / self.spreads).log() - z.square() / 2
        return terms.logsumexp(0) - _LOG_ROOT_TWO_PI


def _second_moments(means: Tensor, spreads: Tensor) -> Tensor:
    return torch.addcmul(means * means, spreads, spreads)


def _log_mean(logs: Tensor) -> Tensor:
    return logs.logsumexp(0) - math.log(len(logs))


def _newton(weights: Tensor, means: Tensor, spreads: Tensor, goal: float) -> Tensor:
    """Where each of V mixtures, [C, V], has the normal score `goal`. In those scores it is nearly straight.

    The root lies between the least and the greatest of the components' own quantiles. A step that leaves
    the rest of that range gives way to bisection. Each value stops when it is done, whatever the others do.
    """
    own = torch.add(means, spreads, alpha=goal)
    low = own.amin(0)
    high = own.amax(0)
    y = (weights * own).sum(0).clamp(low, high)
    tolerance = _LAST_STEP * spreads.amin(0)
    roots = y.clone()
    places = torch.arange(len(y), device=y.device)
    for index in range(_MOST_STEPS):
        z = (y - means).div_(spreads)
        score = ndtri((0.5 + (_ROOT_HALF * z).erf_().mul_(weights).sum(0) / 2).clamp(0, 1))
        density = z.square_().mul_(-0.5).clamp_min_(-700).exp_().mul_(weights).div_(spreads).sum(0)
        step = (goal - score) * (-score.square() / 2).exp() / density
        low = torch.where(score < goal, y, low)
        high = torch.where(score < goal, high, y)
        middle = (low + high) / 2
        is_done = step.abs() <= tolerance
        y = y + step
        is_trusted = (low < y) & (y < high) & (index < _TRUSTED_STEPS or index % 2 == 0)
        y = torch.where(is_done | is_trusted, y, middle)
        roots[places] = y

        (left,) = (~is_done & (low < middle) & (middle < high)).nonzero(as_tuple=True)
        if not len(left):
            break
        if len(left) < len(y):
            state = (places, y, low, high, tolerance, weights, means, spreads)
            places, y, low, high, tolerance, weights, means, spreads = (part[..., left] for part in state)
    return roots
