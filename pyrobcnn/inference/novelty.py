"""How far a row's features lie from those of the training rows.

The training rows are summed up as clusters that share one covariance. A row's distance is the
Mahalanobis distance to the nearest centre, and its novelty is that over a familiar row's 95th percentile.
"""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.special import bdtrc
from torch import Tensor

from pyrobcnn.models.scaling import mean_and_scale

MOST_ROWS = 10_000
_MOST_FEATURES = 1024
_MOST_CENTRES, _ROWS_A_CENTRE = 128, 8
_RIDGE = 0.1  # of the mean variance within a cluster
_FOLDS, _ENOUGH_SCORED = 10, 1000


class NoveltyWarning(UserWarning):
    """Many of the rows in a prediction are unlike the training data."""


class Familiar(NamedTuple):
    origin: Tensor  # [F]
    scale: Tensor  # [F]
    whitening: Tensor  # [R, R], in whose units a novelty of 1 is a distance of 1
    centres: Tensor  # [K, R], whitened

    @classmethod
    def of(cls, features: Tensor, held_out: Tensor | None, *, standardise: bool) -> "Familiar":
        """Each row that sets the percentile is scored by a fit without it.

        The last of those fits is kept. One on all the rows would give shorter distances than were measured.
        """
        if len(features) < 2:
            raise ValueError("fit_novelty needs at least two rows. Give it the training inputs.")
        features = features[torch.randperm(len(features), generator=torch.Generator().manual_seed(0))]
        distances, folds = [], torch.arange(len(features)) % _FOLDS
        for fold in folds.unique():
            fitted = cls._fit(features[folds != fold], standardise)
            distances.append(fitted.novelty(features[folds == fold]))
            if sum(map(len, distances)) >= _ENOUGH_SCORED:
                break
        limit = _percentile(torch.cat(distances))
        if held_out is not None:
            limit = max(limit, _percentile(fitted.novelty(held_out)))
        return fitted._replace(whitening=fitted.whitening / limit, centres=fitted.centres / limit)

    def novelty(self, features: Tensor) -> Tensor:
        origin, scale, whitening, centres = (part.to(features.device) for part in self)
        if features.shape[1:] != origin.shape:
            raise ValueError(f"novelty was fitted on rows of {len(origin)} values. Call fit_novelty again.")
        whitened = narrowed((features - origin) / scale).clamp(-1e100, 1e100) @ whitening.double()
        return torch.cdist(whitened, centres.double()).amin(1).clamp_max(1e30).to(features.dtype)

    def checked(self) -> "Familiar":
        """Of parts that were read from a file."""
        if not self.novelty(self.origin[None]).isfinite().all():
            raise ValueError("its summary of the training data is not finite")
        return self

    @classmethod
    def _fit(cls, features: Tensor, standardise: bool) -> "Familiar":
        features = features.double()
        if standardise:  # a few wild cells must not make a column's other values look alike
            ordered, wild = features.sort(0).values, len(features) // 200
            features = features.clamp(ordered[wild], ordered[-1 - wild])
        origin, scale = mean_and_scale(features)
        scale = scale if standardise else torch.ones_like(scale)
        points = narrowed((features - origin) / scale)
        centres, nearest = _clusters(points)
        residuals = points - centres[nearest]
        variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(points))
        ridge = _RIDGE * variances.mean() + 1e-4 * points.square().mean() + 1e-12
        whitening = directions * (variances.clamp_min(0) + ridge).rsqrt()
        return cls(origin, scale, whitening.float(), (centres @ whitening.float().double()).float())


def narrowed(features: Tensor) -> Tensor:
    """Neighbouring features are averaged, if there are too many."""
    return (
        features if features.shape[1] <= _MOST_FEATURES else F.adaptive_avg_pool1d(features, _MOST_FEATURES)
    )


def warn_if_novel(novelty: Tensor) -> None:
    """If a quarter of the rows are, and chance cannot explain it even at twice the usual rate."""
    count, total = int((novelty > 1).sum()), len(novelty)
    if count > total / 4 and bdtrc(count - 1, total, 0.1) < 1e-3:
        warnings.warn(
            f"{count:,} of these {total:,} rows are unlike the training data, where about one in 20 would be "
            "usual. Their `novelty` is above 1. The model's uncertainty may be too small for them.",
            NoveltyWarning,
            stacklevel=4,
        )


def _clusters(points: Tensor) -> tuple[Tensor, Tensor]:
    """A few rounds of k-means from the first distinct rows. Returns the centres, and each row's."""
    count = min(max(len(points) // _ROWS_A_CENTRE, 1), _MOST_CENTRES)
    _, kinds = points.unique(dim=0, return_inverse=True)
    first = torch.full([int(kinds.max()) + 1], len(points)).scatter_reduce(
        0, kinds, torch.arange(len(points)), "amin"
    )
    centres = points[first.sort().values[:count]]
    for _ in range(6):
        nearest = torch.cdist(points, centres).argmin(1)
        centres = centres.scatter_reduce(
            0, nearest[:, None].expand_as(points), points, "mean", include_self=False
        )
    return centres, nearest


def _percentile(distances: Tensor) -> float:
    """What a further row exceeds one time in 20. The margin keeps rounding from putting a tie above it."""
    rank = min(round(0.95 * (len(distances) + 1)), len(distances))
    return 1.001 * max(float(distances.kthvalue(rank).values), 0.1)
