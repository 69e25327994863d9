"""How far a row's features lie from those of the training rows.

The training rows are summed up as clusters. A row's novelty is its distance to the nearest centre, over the
95th percentile of a familiar row's. Columns of numbers are whitened first. A network's features already
weigh what matters, and their distance counts for more where the network responds weakly.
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
_FEW_KINDS = 20  # of row, which new rows will then repeat
_FOLDS, _ENOUGH_SCORED = 10, 1000


class NoveltyWarning(UserWarning):
    """Many of the rows in a prediction are unlike the training data."""


class Familiar(NamedTuple):
    origin: Tensor  # [F]
    scale: Tensor  # [F]
    whitening: Tensor  # [R, R] for columns, and empty for a network's features
    centres: Tensor  # [K, R], whitened
    strength: Tensor  # the median of the network's response, and empty for columns
    limit: float = 1.0  # the distance at which novelty is 1

    @classmethod
    def of(cls, features: Tensor, held_out: Tensor | None, *, are_columns: bool) -> "Familiar":
        """Each row that sets the percentile is scored by a fit without it.

        The last of those fits is kept. One on all the rows would give shorter distances than were measured.
        """
        if len(features) < 2:
            raise ValueError("fit_novelty needs at least two rows. Give it the training inputs.")
        if len(distinct := features.unique(dim=0)) > _FEW_KINDS:  # a row's copy would vouch for it
            features = distinct
        features = features[torch.randperm(len(features), generator=torch.Generator().manual_seed(0))]
        distances, folds = [], torch.arange(len(features)) % _FOLDS
        for fold in folds.unique():
            fitted = cls._fit(features[folds != fold], are_columns)
            distances.append(fitted.novelty(features[folds == fold]))
            if sum(map(len, distances)) >= _ENOUGH_SCORED:
                break
        limit = _percentile(torch.cat(distances))
        if held_out is not None:
            limit = max(limit, _percentile(fitted.novelty(held_out)))
        return fitted._replace(limit=limit)

    def novelty(self, features: Tensor) -> Tensor:
        origin, scale, whitening, centres, strength = (part.to(features.device).double() for part in self[:5])
        if features.shape[1:] != ((width := len(origin) + len(strength)),):
            raise ValueError(f"novelty was fitted on rows of {width} values. Call fit_novelty again.")
        points = ((features[:, : len(origin)] - origin) / scale).clamp(-1e100, 1e100)
        distances = torch.cdist(points if len(strength) else narrowed(points) @ whitening, centres).amin(1)
        if len(strength):
            distances = 2 * distances / (1 + (features[:, -1] / strength).clamp_max(1))
        return (distances / self.limit).clamp_max(1e30).to(features.dtype)

    def checked(self) -> "Familiar":
        """Of parts that were read from a file."""
        if not self.novelty(torch.cat([self.origin, self.strength])[None]).isfinite().all():
            raise ValueError("its summary of the training data is not finite")
        return self

    @classmethod
    def _fit(cls, features: Tensor, are_columns: bool) -> "Familiar":
        features = features.double()
        none = features.new_empty(0)
        if not are_columns:
            points, strength = features[:, :-1], features[:, -1:].median(0).values.clamp_min(1e-12)
            return cls(0 * points[0], 1 + 0 * points[0], none, _clusters(points)[0].float(), strength)
        # A few wild cells must not make a column's other values look alike.
        ordered, wild = features.sort(0).values, len(features) // 200
        features = features.clamp(ordered[wild], ordered[-1 - wild])
        origin, scale = mean_and_scale(features)
        points = narrowed((features - origin) / scale)
        centres, nearest = _clusters(points)
        residuals = points - centres[nearest]
        variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(points))
        ridge = _RIDGE * variances.mean() + 1e-4 * points.square().mean() + 1e-12
        whitening = directions * (variances.clamp_min(0) + ridge).rsqrt()
        return cls(origin, scale, whitening.float(), (centres @ whitening.float().double()).float(), none)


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
    return 1.001 * max(float(distances.kthvalue(rank).values), 0.01)
