"""An ensemble's belief as one mixture of Gaussians, where it is that, since its quantiles are then quick."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal

from pyrobcnn.likelihoods.averaged import Averaged
from pyrobcnn.likelihoods.belief import Belief, Blend, Gaussian, Pooled, Rescaled
from pyrobcnn.likelihoods.gaussian_mixture import GaussianMixture
from pyrobcnn.likelihoods.inversion import search
from pyrobcnn.likelihoods.marginals import elementwise
from pyrobcnn.likelihoods.warp import Warp, Warped


@dataclass(frozen=True, eq=False)
class FlattenedBlend(Blend):
    """A `Blend` that finds its quantiles from one table of all its parts' Gaussians, if they have those."""

    def quantile(self, level: float) -> Tensor:
        flat = _flattened(self)
        return super().quantile(level) if flat is None else flat.belief().quantile(level)

    def interval_in_fixed_steps(self, level: float) -> tuple[Tensor, Tensor]:
        flat = _flattened(self)
        cdf = self.cdf if flat is None else flat.belief().cdf
        mean, variance, _ = self.moments
        return search(cdf, level, mean, variance.sqrt(), discrete=self.is_discrete, floor=self.floor)


@dataclass(frozen=True, eq=False)
class FlattenedPool(Pooled):
    """Likewise, a `Pooled`."""

    def quantile(self, level: float) -> Tensor:
        flat = _flattened(self)
        return super().quantile(level) if flat is None else flat.belief().quantile(level)


class _Flat(NamedTuple):
    """C Gaussians for each target's latent, each [C, N, ...], and the warp from that to the target."""

    weights: Tensor
    means: Tensor
    spreads: Tensor
    warp: Warp | None = None

    def belief(self) -> Belief:
        """Right for each target alone. It knows nothing of what is epistemic."""
        weights, means, spreads = (part[:, None] for part in self[:3])
        latent = GaussianMixture(weights, means, spreads, torch.zeros_like(self.means[0]))
        return latent if self.warp is None else Warped(latent, self.warp)


def _flattened(belief: Belief) -> _Flat | None:
    match belief:
        case Gaussian():
            return _equal(belief.mean[None], belief.std[None])
        case Averaged() if type(normal := elementwise(belief.distribution)) is Normal:
            return _equal(belief.by_draw(normal.loc), belief.by_draw(normal.scale))
        case GaussianMixture():
            return _over_parts(belief.weights, belief.means, belief.spreads, None)
        case Pooled() if flat := _flattened(belief.base):
            weights, means, spreads = (part[:, belief.entries] for part in flat[:3])
            return _over_parts(weights, means, spreads, flat.warp)
        case Rescaled() if (flat := _flattened(belief.base)) and flat.warp is None:
            return _Flat(flat.weights, belief.shift + belief.scale * flat.means, belief.scale * flat.spreads)
        case Warped() if (flat := _flattened(belief.base)) and flat.warp is None:
            return flat._replace(warp=belief.warp)
        case Blend():
            return _blended(belief)
    return None


def _equal(means: Tensor, spreads: Tensor) -> _Flat:
    return _Flat(torch.full_like(means, 1 / len(means)), means, spreads)


def _over_parts(weights: Tensor, means: Tensor, spreads: Tensor, warp: Warp | None) -> _Flat:
    """The equal mixture of P mixtures, from [C, P, N, ...]."""
    return _Flat(weights.flatten(0, 1) / means.shape[1], means.flatten(0, 1), spreads.flatten(0, 1), warp)


def _blended(blend: Blend) -> _Flat | None:
    parts: list[_Flat] = []
    for belief, weight in zip(blend.parts, blend.weights, strict=True):
        flat = _flattened(belief)
        if flat is None or (parts and not _is_same(flat.warp, parts[0].warp)):
            return None
        parts.append(flat._replace(weights=weight * flat.weights))
    weights, means, spreads, warps = zip(*parts, strict=True)
    return _Flat(torch.cat(weights), torch.cat(means), torch.cat(spreads), warps[0])


def _is_same(first: Warp | None, second: Warp | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.whole == second.whole and all(map(torch.equal, first[:3], second[:3]))
