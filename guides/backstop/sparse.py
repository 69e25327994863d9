"""The backstop's own posterior: the model's kind of kernel, in full, on inducing points."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.models.gp.covariance import Covariance

_JITTER = 1e-9  # of f's variance


class Observed(NamedTuple):
    """Gaussian observations of f, in the model's standardised units and less its mean function."""

    x: Tensor  # [N, Q]
    targets: Tensor  # [N, D]
    noise: Tensor  # their variances, [N, D], or [N, 1] if the outputs share them
    weights: Tensor  # [N]


class SparseGP(NamedTuple):
    """A GP whose R coordinates c = Gᵀf(z) have learned from the rows, for each of P particles and D outputs.

    They are independent under the prior, which is N(0, 1), and under the posterior. The rest of f keeps its
    prior, so f(x) = k(x, z) G c + r(x). Outputs that share their noise share G and the variance too.
    """

    covariance: Covariance
    points: Tensor  # z, [M, Q]
    basis: Tensor  # G, [P, D, M, R]
    loc: Tensor  # the posterior mean of c, [P, D, R]
    variance: Tensor  # and its variance

    @classmethod
    def given(
        cls, covariance: Covariance, points: Tensor, data: Observed, noise: Tensor
    ) -> tuple["SparseGP", Tensor, Tensor]:
        """Condition on the rows. What the points leave unexplained of each counts as noise (FITC).

        Args:
            covariance: The prior's.
            points: z.
            data: The rows.
            noise: In place of theirs. It broadcasts to [P, D, N].

        Returns:
            The posterior, and the mean and the variance of f at each row given the others, each [P, N, D].
        """
        identity = torch.eye(len(points)).to(points)
        jitter = _JITTER * covariance.diagonal(points).amax(1)[:, None, None] * identity
        root = torch.linalg.cholesky(covariance(points, points) + jitter)
        whitening = torch.linalg.solve_triangular(root, identity, upper=False).mT[:, None]
        features = covariance(data.x, points)[:, None] @ whitening
        unexplained = (covariance.diagonal(data.x)[:, None] - features.square().sum(3)).clamp_min(0)
        precisions = 1 / (noise / data.weights + unexplained)

        # N rows tell of at most N directions.
        gains, directions = torch.linalg.eigh(features.mT @ (precisions[..., None] * features))
        directions = directions[..., -len(data.x) :]
        variance = 1 / (1 + gains[..., -len(data.x) :].clamp_min(0))
        features = features @ directions
        loc = variance * torch.einsum("pdnr,pdn->pdr", features, precisions * data.targets.T)

        mean = _weighted_sum(features, loc)
        explained = _weighted_sum(features**2, variance)
        mean, explained = left_out(mean, explained, data.targets, precisions.mT)
        gp = cls(covariance, points, whitening @ directions, loc, variance)
        return gp, mean, (explained + gp._remainder(data.x, features)).expand_as(mean)

    def scaled(self, factor: float) -> "SparseGP":
        """The posterior of `factor` times f."""
        shift = 2 * math.log(factor)
        covariance = replace(
            self.covariance,
            log_variance=self.covariance.log_variance + shift,
            log_slope_variance=self.covariance.log_slope_variance + shift,
            log_trend_variance=self.covariance.log_trend_variance + shift,
        )
        return self._replace(covariance=covariance, basis=self.basis / factor)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of f, each [P, N, D]."""
        features = self._features(x)
        variance = _weighted_sum(features**2, self.variance) + self._remainder(x, features)
        mean = _weighted_sum(features, self.loc)
        return mean, variance.expand_as(mean)

    def deviations(self, x: Tensor, num_draws: int) -> Tensor:
        """Draw f less its mean, [S, P, N, D], by Matheron's rule. A seed gives one function at any rows."""
        standard = torch.randn(num_draws, *self.loc.shape, dtype=x.dtype, device=x.device)
        prior = self.covariance.functions(num_draws)
        prior_coordinates = torch.einsum("pdmr,spmd->spdr", self.basis, prior(self.points))
        changes = self.variance.sqrt() * standard - prior_coordinates
        return prior(x) + torch.einsum("pdnr,spdr->spnd", self._features(x), changes)

    def _features(self, x: Tensor) -> Tensor:
        """k(x, z) G, [P, D, N, R]."""
        return self.covariance(x, self.points)[:, None] @ self.basis

    def _remainder(self, x: Tensor, features: Tensor) -> Tensor:
        """The variance of r, [P, N, D]."""
        return (self.covariance.diagonal(x)[..., None] - features.square().sum(3).mT).clamp_min(0)


def left_out(
    mean: Tensor, variance: Tensor, targets: Tensor, precisions: Tensor, most_leverage: float = 1 - 1e-9
) -> tuple[Tensor, Tensor]:
    """Divide each row's own observation out of the Gaussian posterior of its f. All are [..., N, D]."""
    leverage = (precisions * variance).clamp_max(most_leverage)
    return mean - (targets - mean) * leverage / (1 - leverage), variance / (1 - leverage)


def _weighted_sum(features: Tensor, weights: Tensor) -> Tensor:
    """From [P, D, N, R] and [P, D, R] to [P, N, D]."""
    return torch.einsum("pdnr,pdr->pnd", features, weights)
