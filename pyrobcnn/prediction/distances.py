"""Distances between rows of numbers, from a few cluster centres that stand for the training rows."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.models.clusters import clusters
from pyrobcnn.models.scaling import mean_and_scale
from pyrobcnn.prediction.discrete import Discrete

_MOST_FEATURES = 1024
_MOST_CENTRES = 128
_USUAL_ROWS = 8  # in a cluster
LEAST_ROWS = 5  # distinct ones in any mean that is saved, so that none can be read back
_RIDGE = 0.1  # of the mean variance within a cluster
_LEAST_VARIANCE = 1e-4  # in standardised units


class Mahalanobis(NamedTuple):
    """Distances between rows of F numbers, under one covariance for all the clusters.

    Attributes:
        origin: The mean of each column, [F].
        scale: Its spread, [F]. An infinite one leaves the column out.
        whitening: An inverse root of the covariance, [R, R]. R is F, up to 1,024.
        centres: The clusters' centres, whitened, [K, R].
    """

    origin: Tensor
    scale: Tensor
    whitening: Tensor
    centres: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Mahalanobis":
        """Cluster the training rows, [N, F]."""
        clipped = _winsorised(features)
        origin, scale = mean_and_scale(clipped)
        # A column that is nearly constant takes its scale from the few values that differ.
        origin = torch.where(_varies(clipped), origin, clipped[0])
        scale = torch.where(_varies(clipped), scale, features.std(0, correction=0))
        scale = torch.where(_varies(features), scale, math.inf)
        points = narrowed((clipped - origin) / scale)
        centres, labels = clustered_rows(points)

        residuals = points - centres[labels]
        variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(points))
        ridge = _RIDGE * variances.mean() + (_LEAST_VARIANCE if points.any() else 1.0)
        whitening = (directions / (variances.clamp_min(0) + ridge).sqrt()).float()
        return cls(origin, scale, whitening, (centres @ whitening.double()).float())

    def without(self, columns: Tensor) -> "Mahalanobis":
        """The same distance, as if every row and centre had the mean value in those columns."""
        scale = self.scale.index_fill(0, columns, math.inf)
        whitening = self.whitening.double()
        centres = torch.linalg.solve(whitening, self.centres.double(), left=False)
        kept_shares = narrowed(scale.isfinite().double()[None])
        return self._replace(scale=scale, centres=(centres * kept_shares @ whitening).float())

    def typical(self) -> Tensor:
        """A row that it can measure, [F]."""
        return self.origin

    def distances(self, features: Tensor) -> Tensor:
        """From each row of [N, F] to its nearest centre, [N]."""
        origin, scale, whitening, centres = (part.to(features) for part in self)
        points = ((features - origin) / scale).clamp(-1e100, 1e100)
        return torch.cdist(narrowed(points) @ whitening, centres).amin(1)


class Mixed(NamedTuple):
    """Distances between rows of which some columns are discrete.

    A rare value has too few rows for centres of its own. So a row that has one is compared with the centres
    in its continuous columns alone.

    Attributes:
        whole: The distance in all the columns.
        discrete: The values that the discrete columns take.
        continuous_scale: What takes the place of `whole.scale` for a row with a rare value, [F].
        continuous_centres: And of `whole.centres`, [K, R].
        penalty: The distance that one unseen value adds. Several add in quadrature.
    """

    whole: Mahalanobis
    discrete: Discrete
    continuous_scale: Tensor
    continuous_centres: Tensor
    penalty: float = 0.0

    @classmethod
    def of(cls, whole: Mahalanobis, discrete: Discrete, penalty: float = 0.0) -> "Mixed":
        """Add the discrete columns' values to a distance."""
        continuous = whole.without(discrete.columns)
        return cls(whole, discrete, continuous.scale, continuous.centres, penalty)

    def typical(self) -> Tensor:
        """A row that it can measure, [F]."""
        return self.whole.origin

    def distances(self, features: Tensor) -> Tensor:
        """From each row of [N, F] to its nearest centre, with the penalty for its unseen values, [N]."""
        num_unseen, has_rare = self.discrete.look_up(features)
        distances = self.whole.distances(features)
        if self.discrete.is_rare.any():
            continuous = self.whole._replace(scale=self.continuous_scale, centres=self.continuous_centres)
            distances = torch.where(has_rare, continuous.distances(features), distances)
        return distances + self.penalty * num_unseen.sqrt()


def narrowed(features: Tensor) -> Tensor:
    """Average neighbouring features of [N, F], if there are more than 1,024."""
    if features.shape[1] <= _MOST_FEATURES:
        return features
    return F.adaptive_avg_pool1d(features, _MOST_FEATURES)


def _winsorised(features: Tensor) -> Tensor:
    """Clip the outer 0.5% of each column, or a few wild cells would make its other values look alike."""
    ordered = features.sort(0).values
    num_clipped = len(features) // 200
    return features.clamp(ordered[num_clipped], ordered[-1 - num_clipped])


def _varies(features: Tensor) -> Tensor:
    """Whether each column does so by more than rounding error."""
    return features.std(0, correction=0) > 1e-12 * features.mean(0).abs()


def clustered_rows(points: Tensor) -> tuple[Tensor, Tensor]:
    """The centres of the clusters of [N, F], and the cluster of each row."""
    return clusters(points, usual_size=_USUAL_ROWS, least_size=LEAST_ROWS, most=_MOST_CENTRES)
