"""How far a row's features lie from those of the training rows.

The training rows are summed up as clusters. A row's novelty is its distance to the nearest centre, over the
95th percentile of a familiar row's. Columns of numbers are whitened first. A network's features already
weigh what matters, and their distance counts for more where the network responds weakly.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.messages import warn_caller
from pyrobcnn.models.clusters import clusters
from pyrobcnn.models.scaling import mean_and_scale
from pyrobcnn.prediction.levels import Levels

MOST_ROWS = 10_000
_MOST_FEATURES = 1024
_MOST_CENTRES = 128
_USUAL_ROWS = 8  # in a cluster
_LEAST_ROWS = 5  # distinct ones in any mean that is saved, so that none can be read back
_RIDGE = 0.1  # of the mean variance within a cluster
_LEAST_VARIANCE = 1e-4  # in standardised units
_FEW_KINDS = 20  # of row, which new rows will then repeat
_FOLDS = 10
_ENOUGH_SCORED = 1000
_UNSEEN = 2.0  # times the usual limit, that a value which no training row has adds to the distance


class NoveltyWarning(UserWarning):
    """Many of the rows in a prediction are unlike the training data."""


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
        centres, labels = _clusters(points)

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
        levels: The values that the discrete columns take.
        continuous_scale: What takes the place of `whole.scale` for a row with a rare value, [F].
        continuous_centres: And of `whole.centres`, [K, R].
        penalty: The distance that one unseen value adds. Several add in quadrature.
    """

    whole: Mahalanobis
    levels: Levels
    continuous_scale: Tensor
    continuous_centres: Tensor
    penalty: float = 0.0

    @classmethod
    def of(cls, whole: Mahalanobis, levels: Levels, penalty: float = 0.0) -> "Mixed":
        """Add the discrete columns' values to a distance."""
        continuous = whole.without(levels.columns)
        return cls(whole, levels, continuous.scale, continuous.centres, penalty)

    def typical(self) -> Tensor:
        """A row that it can measure, [F]."""
        return self.whole.origin

    def distances(self, features: Tensor) -> Tensor:
        """From each row of [N, F] to its nearest centre, with the penalty for its unseen values, [N]."""
        num_unseen, has_rare = self.levels.look_up(features)
        distances = self.whole.distances(features)
        if self.levels.is_rare.any():
            continuous = self.whole._replace(scale=self.continuous_scale, centres=self.continuous_centres)
            distances = torch.where(has_rare, continuous.distances(features), distances)
        return distances + self.penalty * num_unseen.sqrt()


class Responses(NamedTuple):
    """Distances between a network's F features, whose last one is the strength of its response.

    Attributes:
        centres: The clusters' centres, [K, F − 1].
        strength: The training rows' median strength, [1].
    """

    centres: Tensor
    strength: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Responses":
        """Cluster the training rows' features, [N, F]."""
        centres, _ = _clusters(features[:, :-1])
        strength = features[:, -1:].median(0).values.clamp_min(1e-12)
        return cls(centres.float(), strength)

    def typical(self) -> Tensor:
        """A row that it can measure, [F]."""
        return torch.cat([self.centres[0], self.strength])

    def distances(self, features: Tensor) -> Tensor:
        """From each row of [N, F] to its nearest centre, [N], and up to double that for a weak response."""
        centres, strength = (part.to(features) for part in self)
        nearest = torch.cdist(features[:, :-1], centres).amin(1)
        response = (features[:, -1] / strength).clamp_max(1)
        return 2 * nearest / (1 + response)


Measure = Mahalanobis | Mixed | Responses
_SAVED_NAMES: dict[type[Measure], str] = {Mahalanobis: "Columns", Mixed: "Mixed", Responses: "Responses"}


class Familiar(NamedTuple):
    """What the training rows look like.

    Attributes:
        measure: A row's distance from them.
        limit: The distance at which novelty is 1.
    """

    measure: Measure
    limit: float = 1.0

    @classmethod
    def of(cls, features: Tensor, held_out: Tensor | None, *, are_columns: bool) -> "Familiar":
        """Cluster the training rows, and find the distance that one familiar row in 20 exceeds.

        Each row that sets that percentile is scored by a fit without it. The last of those fits is kept,
        since one on all the rows would give shorter distances than were measured.

        Args:
            features: Of the training rows, [N, F].
            held_out: Of familiar rows that a network has not trained on, [M, F]. They may raise the limit.
            are_columns: Whether the features are the inputs themselves, and not a network's.
        """
        if len(features) < 2:
            raise ValueError("fit_novelty needs at least two rows. Give it the training inputs.")
        features = features.double()
        levels = Levels.of(features) if are_columns else None
        distinct = features.unique(dim=0)
        rows = distinct if len(distinct) > _FEW_KINDS else features  # a row's copy would vouch for it
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

        fit = Mahalanobis.of if are_columns else Responses.of
        folds = torch.arange(len(rows)) % _FOLDS
        distances = []
        num_unseen = []
        for fold in folds.unique():
            kept = rows[folds != fold]
            scored = rows[folds == fold]
            clustered = fit(kept)
            distances.append(_with_levels(clustered, levels).distances(scored))
            num_unseen.append(_num_unseen(kept, scored, levels))
            if sum(map(len, distances)) >= _ENOUGH_SCORED:
                break
        if (
            len(scored) < _LEAST_ROWS
        ):  # the mean without those rows would give them away, beside that with them
            clustered = fit(rows)

        penalty = _UNSEEN * _percentile(torch.cat(distances))
        measure = _with_levels(clustered, levels, penalty)
        limit = _percentile(torch.cat(distances) + penalty * torch.cat(num_unseen).sqrt())
        if held_out is not None:
            limit = max(limit, _percentile(measure.distances(held_out.double())))
        return cls(measure, limit)

    def novelty(self, features: Tensor) -> Tensor:
        """The distance of each row of [N, F] over the limit, [N]."""
        width = len(self.measure.typical())
        if features.shape[1:] != (width,):
            raise ValueError(f"novelty was fitted on rows of {width} values. Call fit_novelty again.")
        novelty = self.measure.distances(features.double()) / self.limit
        return novelty.clamp_max(1e30).to(features.dtype)

    def saved(self) -> tuple[str, tuple[object, ...], float]:
        """The arguments of `from_saved`, as plain values and tensors."""
        return _SAVED_NAMES[type(self.measure)], self.measure, self.limit

    @classmethod
    def from_saved(cls, kind: str, parts: tuple[object, ...], limit: float) -> "Familiar":
        """Rebuild what `saved` gave, and check that it can measure a row."""
        kinds: dict[str, Callable[..., Measure]] = {name: own for own, name in _SAVED_NAMES.items()}
        measure = kinds[kind](*parts)
        if isinstance(measure, Mixed):
            measure = measure._replace(whole=Mahalanobis(*measure.whole), levels=Levels(*measure.levels))
        familiar = cls(measure, limit)
        if not familiar.novelty(measure.typical()[None]).isfinite().all():
            raise ValueError("its summary of the training data is not finite")
        return familiar


def narrowed(features: Tensor) -> Tensor:
    """Average neighbouring features of [N, F], if there are more than 1,024."""
    if features.shape[1] <= _MOST_FEATURES:
        return features
    return F.adaptive_avg_pool1d(features, _MOST_FEATURES)


def warn_if_novel(novelty: Tensor) -> None:
    """Warn if over a quarter of `novelty`, [N], is above 1, and twice the usual rate cannot explain it."""
    count = int((novelty > 1).sum())
    total = len(novelty)
    if count > total / 4 and scipy.special.bdtrc(count - 1, total, 0.1) < 1e-3:
        warn_caller(
            f"{count:,} of these {total:,} rows are unlike the training data, where about one in 20 would be "
            "usual. Their `novelty` is above 1. The model's uncertainty may be too small for them.",
            NoveltyWarning,
        )


def _winsorised(features: Tensor) -> Tensor:
    """Clip the outer 0.5% of each column, or a few wild cells would make its other values look alike."""
    ordered = features.sort(0).values
    num_clipped = len(features) // 200
    return features.clamp(ordered[num_clipped], ordered[-1 - num_clipped])


def _varies(features: Tensor) -> Tensor:
    """Whether each column does so by more than rounding error."""
    return features.std(0, correction=0) > 1e-12 * features.mean(0).abs()


def _clusters(points: Tensor) -> tuple[Tensor, Tensor]:
    return clusters(points, usual_size=_USUAL_ROWS, least_size=_LEAST_ROWS, most=_MOST_CENTRES)


def _with_levels(measure: Mahalanobis | Responses, levels: Levels | None, penalty: float = 0.0) -> Measure:
    return measure if levels is None else Mixed.of(cast(Mahalanobis, measure), levels, penalty)


def _num_unseen(kept: Tensor, scored: Tensor, levels: Levels | None) -> Tensor:
    """How many of the discrete values of each `scored` row no `kept` row has."""
    if levels is None:
        return scored.new_zeros(len(scored))
    return levels.among(kept).look_up(scored)[0]


def _percentile(distances: Tensor) -> float:
    """What a further row exceeds one time in 20. The margin keeps rounding from putting a tie above it."""
    rank = min(round(0.95 * (len(distances) + 1)), len(distances))
    percentile = float(distances.kthvalue(rank).values)
    if percentile == 0:  # the rows are all alike, and so give no scale
        return 1.0
    return 1.001 * max(percentile, 0.01)
