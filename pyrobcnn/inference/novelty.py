"""How far a row's features lie from those of the training rows.

The training rows are summed up as clusters. A row's novelty is its distance to the nearest centre, over the
95th percentile of a familiar row's. Columns of numbers are whitened first. A network's features already
weigh what matters, and their distance counts for more where the network responds weakly.
"""

import warnings
from typing import NamedTuple

import scipy
import torch
import torch.nn.functional as F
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


class Columns(NamedTuple):
    """Distances between rows of numbers, after whitening."""

    origin: Tensor  # [F]
    scale: Tensor  # [F]
    whitening: Tensor  # [R, R]
    centres: Tensor  # [K, R], whitened

    @classmethod
    def of(cls, features: Tensor) -> "Columns":
        # A few wild cells must not make a column's other values look alike.
        ordered, wild = features.sort(0).values, len(features) // 200
        features = features.clamp(ordered[wild], ordered[-1 - wild])
        origin, scale = mean_and_scale(features)
        points = narrowed((features - origin) / scale)
        centres, nearest = _clusters(points)
        residuals = points - centres[nearest]
        variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(points))
        ridge = _RIDGE * variances.mean() + 1e-4 * points.square().mean() + 1e-12
        whitening = (directions * (variances.clamp_min(0) + ridge).rsqrt()).float()
        return cls(origin, scale, whitening, (centres @ whitening.double()).float())

    def typical(self) -> Tensor:
        return self.origin

    def distances(self, features: Tensor) -> Tensor:
        origin, scale, whitening, centres = (part.to(features) for part in self)
        points = ((features - origin) / scale).clamp(-1e100, 1e100)
        return torch.cdist(narrowed(points) @ whitening, centres).amin(1)


class Responses(NamedTuple):
    """Distances between a network's features, whose last column is the strength of its response."""

    centres: Tensor  # [K, F − 1]
    strength: Tensor  # [1], the median

    @classmethod
    def of(cls, features: Tensor) -> "Responses":
        return cls(_clusters(features[:, :-1])[0].float(), features[:, -1:].median(0).values.clamp_min(1e-12))

    def typical(self) -> Tensor:
        return torch.cat([self.centres[0], self.strength])

    def distances(self, features: Tensor) -> Tensor:
        centres, strength = (part.to(features) for part in self)
        return (
            2
            * torch.cdist(features[:, :-1], centres).amin(1)
            / (1 + (features[:, -1] / strength).clamp_max(1))
        )


_MEASURES: dict[str, type[Columns] | type[Responses]] = {"Columns": Columns, "Responses": Responses}


class Familiar(NamedTuple):
    measure: Columns | Responses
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
            fitted = cls((Columns if are_columns else Responses).of(features[folds != fold].double()))
            distances.append(fitted.novelty(features[folds == fold]))
            if sum(map(len, distances)) >= _ENOUGH_SCORED:
                break
        limit = _percentile(torch.cat(distances))
        if held_out is not None:
            limit = max(limit, _percentile(fitted.novelty(held_out)))
        return fitted._replace(limit=limit)

    def novelty(self, features: Tensor) -> Tensor:
        if features.shape[1:] != ((width := len(self.measure.typical())),):
            raise ValueError(f"novelty was fitted on rows of {width} values. Call fit_novelty again.")
        return (self.measure.distances(features.double()) / self.limit).clamp_max(1e30).to(features.dtype)

    def saved(self) -> tuple[str, tuple[Tensor, ...], float]:
        return type(self.measure).__name__, self.measure, self.limit

    @classmethod
    def from_saved(cls, kind: str, parts: tuple[Tensor, ...], limit: float) -> "Familiar":
        familiar = cls(_MEASURES[kind](*parts), limit)
        if not familiar.novelty(familiar.measure.typical()[None]).isfinite().all():
            raise ValueError("its summary of the training data is not finite")
        return familiar


def narrowed(features: Tensor) -> Tensor:
    """Neighbouring features are averaged, if there are too many."""
    return (
        features if features.shape[1] <= _MOST_FEATURES else F.adaptive_avg_pool1d(features, _MOST_FEATURES)
    )


def warn_if_novel(novelty: Tensor) -> None:
    """If a quarter of the rows are, and chance cannot explain it even at twice the usual rate."""
    count, total = int((novelty > 1).sum()), len(novelty)
    if count > total / 4 and scipy.special.bdtrc(count - 1, total, 0.1) < 1e-3:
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
