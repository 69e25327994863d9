"""How far a row's features lie from those of the training rows.

The training rows are summed up as clusters. A row's novelty is its distance to the nearest centre, over the
95th percentile of a familiar row's. Columns of numbers are whitened first. A network's features already
weigh what matters, and their distance counts for more where the network responds weakly. A pretrained
body's also hold much that the classes don't need, and are partly whitened. Where the rows are known to
be images, a few statistics of their pixels can also make them novel.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import scipy
import torch
from torch import Tensor

from pyrobcnn.messages import warn_caller
from pyrobcnn.prediction.discrete import Discrete
from pyrobcnn.prediction.distances import LEAST_ROWS, Mahalanobis, Mixed, clustered_rows
from pyrobcnn.prediction.features import pixel_statistics
from pyrobcnn.rows import Inputs, single
from pyrobcnn.storage.tree import SavedFamiliar

MOST_ROWS = 10_000
_FEW_KINDS = 20  # of row, which new rows will then repeat
_FOLDS = 10
_ENOUGH_SCORED = 1000
_UNSEEN = 2.0  # times the usual limit, that a value which no training row has adds to the distance
_PIXELS_SLACK = 1.5  # times the 99th percentile, so that the pixels add few false alarms to the features'
_LONGEST_TAIL = 2.5  # that percentile over the 95th, so that one broken training image excuses no others


class NoveltyWarning(UserWarning):
    """Many of the rows in a prediction are unlike the training data."""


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
        centres, _ = clustered_rows(features[:, :-1])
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


class Stages(NamedTuple):
    """Distances between the directions of F features, at each of S stages of a pretrained body.

    Attributes:
        whitenings: For each stage, an inverse root of I + Σ/v, [F, F]. Σ is the covariance within the
            clusters, and v its mean variance.
        centres: For each stage, the clusters' centres, whitened, [K, F].
    """

    whitenings: list[Tensor]
    centres: list[Tensor]

    @classmethod
    def of(cls, features: Tensor) -> "Stages":
        """Cluster the training rows' features, [N, S, F], stage by stage."""
        stages = cls([], [])
        for points in features.unbind(1):
            centres, labels = clustered_rows(points)
            residuals = points - centres[labels]
            variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(points))
            width = points.any(0).sum().clamp_min(1)  # without the zeros that fill out a narrower stage
            mean_variance = (variances.sum() / width).clamp_min(1e-12)
            whitening = directions / (1 + variances / mean_variance).sqrt()
            stages.whitenings.append(whitening.float())
            stages.centres.append((centres @ whitening).float())
        return stages

    def typical(self) -> Tensor:
        """A row that it can measure, [S, F]."""
        return torch.stack([torch.zeros_like(centres[0]) for centres in self.centres])

    def distances(self, features: Tensor) -> Tensor:
        """From each row of [N, S, F] to the nearest centre, [N], as the geometric mean over the stages."""
        nearest = [
            torch.cdist(points @ whitening.to(points), centres.to(points)).amin(1)
            for points, whitening, centres in zip(features.unbind(1), *self, strict=True)
        ]
        return torch.stack(nearest).log().mean(0).exp()


Measure = Mahalanobis | Mixed | Responses | Stages
_SAVED_NAMES: dict[type[Measure], str] = {
    Mahalanobis: "Columns",
    Mixed: "Mixed",
    Responses: "Responses",
    Stages: "Stages",
}


class Familiar(NamedTuple):
    """What the training rows look like.

    Attributes:
        measure: A row's distance from them.
        limit: The distance at which novelty is 1.
        pixels: The same for the `pixel_statistics` of images. It counts only where it is above 1, since
            the features are better at ranking the others.
    """

    measure: Measure
    limit: float = 1.0
    pixels: "Familiar | None" = None

    @classmethod
    def of(cls, features: Tensor, held_out: Tensor | None, *, are_columns: bool) -> "Familiar":
        """Cluster the training rows, and find the distance that one familiar row in 20 exceeds.

        Each row that sets that percentile is scored by a fit without it. The last of those fits is kept,
        since one on all the rows would give shorter distances than were measured.

        Args:
            features: Of the training rows, [N, F], or from S stages of a pretrained body, [N, S, F].
            held_out: Those of familiar rows that a network has not trained on. They may raise the limit.
            are_columns: Whether the features are the inputs themselves, and not a network's.
        """
        if len(features) < 2:
            raise ValueError("fit_novelty needs at least two rows. Give it the training inputs.")
        features = features.double()
        discrete = Discrete.of(features) if are_columns else None
        distinct = features.unique(dim=0)
        rows = distinct if len(distinct) > _FEW_KINDS else features  # a row's copy would vouch for it
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

        fit = Mahalanobis.of if are_columns else Stages.of if features.ndim == 3 else Responses.of
        folds = torch.arange(len(rows)) % _FOLDS
        distances = []
        num_unseen = []
        for fold in folds.unique():
            kept = rows[folds != fold]
            scored = rows[folds == fold]
            clustered = fit(kept)
            distances.append(_with_discrete(clustered, discrete).distances(scored))
            num_unseen.append(_num_unseen(kept, scored, discrete))
            if sum(map(len, distances)) >= _ENOUGH_SCORED:
                break
        if (
            len(scored) < LEAST_ROWS
        ):  # the mean without those rows would give them away, beside that with them
            clustered = fit(rows)

        penalty = _UNSEEN * _percentile(torch.cat(distances))
        measure = _with_discrete(clustered, discrete, penalty)
        limit = _percentile(torch.cat(distances) + penalty * torch.cat(num_unseen).sqrt())
        if held_out is not None:
            limit = max(limit, _percentile(measure.distances(held_out.double())))
        return cls(measure, limit)

    def limited_by(self, distances: Tensor) -> "Familiar":
        """With the limit that one in 20 of these familiar rows' distances, [N], exceeds."""
        return self._replace(limit=_percentile(distances))

    def with_pixels(self, images: Iterable[Inputs]) -> "Familiar":
        """Also measuring the pixels, given the training images in blocks of [n, C, H, W]."""
        statistics = torch.cat([pixel_statistics(single(block, "novelty")).cpu() for block in images])
        pixels = self.of(statistics, None, are_columns=True)
        tail = float(pixels.novelty(statistics).quantile(0.99).clamp(1, _LONGEST_TAIL))
        return self._replace(pixels=pixels._replace(limit=_PIXELS_SLACK * tail * pixels.limit))

    def novelty(self, features: Tensor, x: Inputs | None = None) -> Tensor:
        """The distance of each row of [N, F] over the limit, [N]. `pixels` needs the rows themselves, `x`."""
        shape = self.measure.typical().shape
        if features.shape[1:] != shape:
            raise ValueError(f"novelty was fitted on rows of {shape.numel()} values. Call fit_novelty again.")
        novelty = self.measure.distances(features.double()) / self.limit
        if self.pixels is not None and x is not None:
            of_pixels = self.pixels.novelty(pixel_statistics(single(x, "novelty"))).to(novelty)
            novelty = torch.where(of_pixels > 1, novelty.maximum(of_pixels), novelty)
        return novelty.clamp_max(1e30).to(features.dtype)

    def saved(self) -> SavedFamiliar:
        """The arguments of `from_saved`, as plain values and tensors."""
        own = _SAVED_NAMES[type(self.measure)], self.measure, self.limit
        return own if self.pixels is None else (*own, self.pixels.saved())

    @classmethod
    def from_saved(
        cls, kind: str, parts: tuple[object, ...], limit: float, pixels: SavedFamiliar | None = None
    ) -> "Familiar":
        """Rebuild what `saved` gave, and check that it can measure a row."""
        kinds: dict[str, Callable[..., Measure]] = {name: own for own, name in _SAVED_NAMES.items()}
        measure = kinds[kind](*parts)
        if isinstance(measure, Mixed):
            measure = measure._replace(
                whole=Mahalanobis(*measure.whole), discrete=Discrete(*measure.discrete)
            )
        familiar = cls(measure, limit, pixels and cls.from_saved(*pixels))
        if not familiar.novelty(measure.typical()[None]).isfinite().all():
            raise ValueError("its summary of the training data is not finite")
        return familiar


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


def _with_discrete(measure: Measure, discrete: Discrete | None, penalty: float = 0.0) -> Measure:
    return measure if discrete is None else Mixed.of(cast(Mahalanobis, measure), discrete, penalty)


def _num_unseen(kept: Tensor, scored: Tensor, discrete: Discrete | None) -> Tensor:
    """How many of the discrete values of each `scored` row no `kept` row has."""
    if discrete is None:
        return scored.new_zeros(len(scored))
    return discrete.among(kept).look_up(scored)[0]


def _percentile(distances: Tensor) -> float:
    """What a further row exceeds one time in 20. The margin keeps rounding from putting a tie above it."""
    rank = min(round(0.95 * (len(distances) + 1)), len(distances))
    percentile = float(distances.kthvalue(rank).values)
    if percentile == 0:  # the rows are all alike, and so give no scale
        return 1.0
    return 1.001 * max(percentile, 0.01)
