"""The predictive distribution that draws of f give: the likelihood's distribution, averaged over them."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.special import ndtr, ndtri

from pyrobcnn.likelihoods import marginals
from pyrobcnn.likelihoods.belief import Belief, Moments, Rescaled
from pyrobcnn.likelihoods.inversion import atoms, cell_edges, mean_and_variance
from pyrobcnn.locks import cached_property
from pyrobcnn.torch_internals import is_recording

_RESOLVED = 1e-12  # the smallest tail that a cdf in float64 can tell from none


@dataclass(frozen=True, eq=False)
class Averaged(Belief):
    """The equal mixture, over T draws of f, of the likelihood's distribution."""

    likelihood: nn.Module  # in float64
    draws: Tensor  # of f, [T, N, ...]

    @cached_property
    def is_discrete(self) -> bool:
        return marginals.support(self.likelihood(self.draws[0, :1].double())).is_discrete

    @cached_property
    def moments(self) -> Moments:
        means, variances = marginals.moments(self.distribution, self.draws.double())
        means = self.by_draw(means)
        variances = self.by_draw(variances)
        between = means.var(0, correction=0)
        return Moments(means.mean(0), between + variances.mean(0), between)

    def sample(self) -> Tensor:
        """One draw of each row's targets, given the first draw of f."""
        d = self.likelihood(self.draws[0].double())
        values = d.rsample() if d.has_rsample else d.sample()
        return values.reshape(len(values), *(values.shape[1:] or (1,)))

    def means(self) -> Tensor:
        """The expected targets under each draw of f, [T, N, ...]."""
        means, _ = marginals.moments(self.distribution, self.draws.double())
        return self.by_draw(means)

    def log_prob(self, y: Tensor) -> Tensor:
        d = self.distribution
        by_draw = self.by_draw(marginals.log_prob(d, self._for_each_draw(y, d)))
        return by_draw.flatten(2).sum(2).logsumexp(0) - math.log(len(self.draws))

    def log_prob_of_each(self, y: Tensor) -> Tensor:
        d = marginals.elementwise(self.distribution)
        if d.event_shape.numel() > 1:
            raise ValueError(
                f"A {type(d).__name__} ties a row's targets together on a bounded support, so one factor "
                "cannot widen it. Give the likelihood a parameter for its spread, in place of calibrating."
            )
        by_draw = self.by_draw(marginals.log_prob(d, self._for_each_draw(y, d)))
        return by_draw.logsumexp(0).reshape(y.shape) - math.log(len(self.draws))

    def cdf(self, y: Tensor) -> Tensor:
        d = self.distribution
        return self.by_draw(marginals.cdf(d, self._for_each_draw(y, d))).mean(0)

    @cached_property
    def distribution(self) -> Distribution:
        """The draws are folded into the rows, so that `forward` sees what it sees in training."""
        return self.likelihood(self.draws.flatten(0, 1).double())

    def by_draw(self, values: Tensor) -> Tensor:
        """Unfold values of `distribution` to [T, N, ...]."""
        return values.reshape(*self.draws.shape[:2], *(values.shape[1:] or (1,)))

    def __getstate__(self) -> dict[str, object]:
        return {"likelihood": self.likelihood, "draws": self.draws}

    def _for_each_draw(self, y: Tensor, d: Distribution) -> Tensor:
        return y.expand(len(self.draws), *y.shape).reshape(d.batch_shape + d.event_shape)


def centre_of(belief: Belief) -> Tensor:
    """The mean of its core, or the median where there is no mean."""
    mean = belief.core.mean
    return mean if is_recording() or mean.isfinite().all() else belief.quantile(0.5)


def stretched(belief: Belief, factor: float, centre: Tensor) -> Belief:
    """The belief made `factor` times as wide about `centre`."""
    return Rescaled(belief, (1 - factor) * centre, centre.new_tensor(factor))


@dataclass(frozen=True, eq=False)
class Widened(Belief):
    """Wider, but on the same support: each target's normal score is divided by `factor`.

    For a Gaussian that is the same as stretching it. A row's targets count as independent.
    """

    base: Averaged
    factor: float

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    @cached_property
    def moments(self) -> Moments:
        points, masses = atoms(self.cdf, self.quantile, discrete=self.is_discrete)
        mean, variance = mean_and_variance(points, masses)
        _, before, epistemic = self.base.moments
        return Moments(mean, variance, variance * (epistemic / before).nan_to_num(0))

    def log_prob(self, y: Tensor) -> Tensor:
        log_prob = self.base.log_prob_of_each(y)
        upper = self.base.cdf(y)
        lower = self.base.cdf(y - 1) if self.is_discrete else upper
        resolved = (upper > _RESOLVED) & (lower < 1 - _RESOLVED)
        # Beyond what the cdf resolves, the tail holds about the density times a standard deviation.
        log_std = self.base.moments.variance.log().nan_to_num(0, 0, 0) / 2
        depth = -(log_prob + log_std).clamp(-1e300, -1)
        far = (2 * depth - (4 * math.pi * depth).log()).clamp_min(NormalDist().inv_cdf(_RESOLVED) ** 2)
        normal_scores = ndtri(upper.clamp(_RESOLVED, 1 - _RESOLVED))
        squares = torch.where(resolved, normal_scores**2, far)
        widened = log_prob + squares * (1 - self.factor**-2) / 2 - math.log(self.factor)
        if self.is_discrete:
            mass = (self._spread(upper) - self._spread(lower)).clamp_min(1e-300)
            widened = torch.where(resolved & log_prob.isfinite(), mass.log(), widened)
        return widened.flatten(1).sum(1)

    def cdf(self, y: Tensor) -> Tensor:
        return self._spread(self.base.cdf(y))

    def quantile(self, level: float) -> Tensor:
        level = NormalDist().cdf(self.factor * NormalDist().inv_cdf(level))
        return self.base.quantile(min(max(level, _RESOLVED), 1 - _RESOLVED))

    def carry_targets(self, y: Tensor) -> Tensor:
        """Turn draws of `base`, [T, N, ...], into draws of this belief, each at the same rank."""
        wider = self if self.factor > 1 else self.base
        edges = cell_edges(wider.quantile, discrete=self.is_discrete)
        before = torch.stack([self.base.cdf(edge) for edge in edges], -1)
        edges = edges.movedim(0, -1).contiguous()
        y = y.movedim(0, -1).contiguous()
        rank, _ = _within_cells(edges, before, y, at_random=True)
        values, lower_edge = _within_cells(self._spread(before), edges, rank, at_random=False)
        if self.is_discrete:
            values = values.ceil().maximum(lower_edge + 1).minimum(edges[..., -1:])
        return values.movedim(-1, 0)

    def carry_means(self, means: Tensor) -> Tensor:
        """Shift and stretch the draws' means, [T, N, ...], to this belief's mean and epistemic variance."""
        before = self.base.moments
        stretch = (self.moments.variance / before.variance).sqrt()
        moved = self.moments.mean + stretch * (means - before.mean)
        given_first = self.base.likelihood(self.base.draws[0].double())
        return moved.clamp(*marginals.bounds(given_first, moved))

    def _spread(self, levels: Tensor) -> Tensor:
        inner = ndtr(ndtri(levels.clamp(1e-300, 1 - 1e-16)) / self.factor)
        return torch.where((levels > 0) & (levels < 1), inner, levels.clamp(0, 1))


def _within_cells(keys: Tensor, values: Tensor, points: Tensor, *, at_random: bool) -> tuple[Tensor, Tensor]:
    """Interpolate `values` at `points` along the last dimension, and give the value at each cell's start."""
    upper = torch.searchsorted(keys, points).clamp(1, keys.shape[-1] - 1)
    first_key = keys.gather(-1, upper - 1)
    last_key = keys.gather(-1, upper)
    share = torch.rand_like(points) if at_random else (points - first_key) / (last_key - first_key)
    start = values.gather(-1, upper - 1)
    return torch.lerp(start, values.gather(-1, upper), share.nan_to_num(1).clamp(0, 1)), start
