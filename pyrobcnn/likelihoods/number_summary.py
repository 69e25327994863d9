"""From the posterior over f to the predictive distribution of numeric targets."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.special import ndtri

from pyrobcnn import rows
from pyrobcnn.latent import Latent, Marginals, Points
from pyrobcnn.likelihoods.averaged import Averaged, Widened, centre_of, stretched
from pyrobcnn.likelihoods.belief import Belief, Gaussian, Pooled, Rescaled
from pyrobcnn.likelihoods.calibration import STRETCH, WIDENING, HeldOut
from pyrobcnn.likelihoods.flattening import FlattenedPool
from pyrobcnn.likelihoods.prediction import Prediction, shaped
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.likelihoods.summary import Summary
from pyrobcnn.locks import cached_property

_SAMPLED_AT_ONCE = 2**16  # values of f


@dataclass
class NumberSummary(Summary):
    """Keeps the draws, since the quantiles of a mixture need them all.

    Attributes:
        likelihood: Whose `forward` gives the targets' distribution.
        calibration: The factor on the spread.
        is_unbounded: Whether the targets may be any real number.
        gaussian_noise: Its standard deviation, if y is f plus Gaussian noise.
        dtype: Of f. Predictions in the user's own units are float64.
        closed_form: The belief that draws of f in so many clusters give, if that needs no `forward`.
    """

    likelihood: nn.Module
    calibration: float
    is_unbounded: bool = field()
    gaussian_noise: Tensor | None
    dtype: torch.dtype
    closed_form: Callable[[Tensor, int | None], Belief] | None = field(default=None, kw_only=True)

    def describe(self, f: Tensor) -> str:
        belief = self._in_units(self._belief(Points(f[None])))
        kind = "counts" if belief.is_discrete else "real numbers"
        return f"{kind} of shape {list(belief.moments.mean.shape[1:])}"

    def predict(self, latent: Latent) -> Prediction:
        belief = self._in_units(self._calibrated(self._doubted(latent), self.calibration))
        return RegressionPrediction.of(belief, self._result_dtype)

    def predict_pooled(self, latent: Latent, entries: Tensor) -> Prediction:
        """Pooling before the change of units is quicker, and gives the same distribution."""
        pooled = FlattenedPool(self._calibrated(self._doubted(latent), self.calibration), entries)
        return RegressionPrediction.of(self._in_units(pooled), self._result_dtype)

    def held_out(self, latent: Latent, y: Tensor) -> HeldOut:
        belief = self._doubted(latent)
        y = shaped(y, belief.moments.mean.shape[1:]).to(belief.moments.mean)

        def log_probs(factor: float) -> Tensor:
            return self._in_units(self._calibrated(belief, factor * self.calibration)).log_prob(y)

        return HeldOut(log_probs, STRETCH if self.is_unbounded else WIDENING)

    def sample(self, latent: Latent, num_samples: int, *, noise: bool) -> Tensor:
        f = latent.rsample(num_samples).double()
        levels = latent.noise_of_draws(num_samples)
        # Calibration acts on the whole predictive distribution, so each draw moves with that.
        whole = None if self.calibration == 1 and self.doubt is None else self._belief(latent)
        moves = self._moves(whole, num_samples) if whole is not None and self.is_unbounded else None
        if whole is not None and self.doubt is not None and not self.is_unbounded:
            scores = cast(Tensor, self.doubt.effects).T / self.doubt.shares.sum(1).sqrt().clamp_min(1e-30)
            f = _times_lognormal(f, self.doubt.log_spread(whole.moments), scores[..., None])
            whole = None if self.calibration == 1 else self._doubted(latent)

        parts = []
        for some in rows.slices(num_samples, max(1, _SAMPLED_AT_ONCE // f[0].numel())):
            belief = self._given_each(f[some], None if levels is None else levels[some])
            if moves is not None:
                belief = Rescaled(belief, *(part[some].flatten(0, 1) for part in moves))
            belief = self._in_units(belief)
            values = belief.sample() if noise else belief.moments.mean
            parts.append(values.unflatten(0, f[some].shape[:2]))
        draws = torch.cat(parts)

        if whole is not None and not self.is_unbounded:
            widened = Widened(cast(Averaged, whole), self.calibration)
            draws = widened.carry_targets(draws) if noise else widened.carry_means(draws)
        return draws.to(self._result_dtype)

    def samples(self, draws: Tensor) -> Tensor:
        """In other units than the model's, only a draw's mean has a meaning."""
        if self.units is None:
            return draws
        return self.units.restore_values(Averaged(self._frozen_likelihood, draws).means())

    @property
    def _result_dtype(self) -> torch.dtype:
        return self.dtype if self.units is None else torch.float64

    @cached_property
    def _frozen_likelihood(self) -> nn.Module:
        """A copy in float64, so that later training leaves a prediction as it was."""
        return copy.deepcopy(self.likelihood).double().eval().requires_grad_(False)

    def _belief(self, latent: Latent) -> Belief:
        """The likelihood averaged over the marginals of f, in the model's units and before calibration."""
        groups = list(latent.marginals())
        if groups[0].variance is not None:
            return self._gaussians(*groups)
        draws = groups[0].mean if len(groups) == 1 else torch.cat([group.mean for group in groups])
        if self.closed_form is None:
            return Averaged(self._frozen_likelihood, draws)
        return self.closed_form(draws, latent.num_clusters)

    def _gaussians(self, marginals: Marginals) -> Belief:
        noise = cast(Tensor, self.gaussian_noise if marginals.noise is None else marginals.noise)
        epistemic = cast(Tensor, marginals.variance).double().clamp_min(1e-300)
        variance = epistemic + noise.double() ** 2
        mean = marginals.mean.double()
        each = Gaussian(mean.flatten(0, 1), variance.sqrt().flatten(0, 1), epistemic.sqrt().flatten(0, 1))
        if len(epistemic) == 1:
            return each
        entries = torch.arange(len(each.mean), device=epistemic.device).view(epistemic.shape[:2])
        return Pooled(each, entries)

    def _doubted(self, latent: Latent) -> Belief:
        """The same, with the doubt about the rows' levels and times."""
        belief = self._belief(latent)
        if self.doubt is None:
            return belief
        if self.is_unbounded:
            return self.doubt.widened(belief, centre_of(belief))
        counts = cast(Averaged, belief)
        levels = (torch.arange(len(counts.draws)).to(self.doubt.factor) + 0.5) / len(counts.draws)
        spread = self.doubt.log_spread(counts.moments)
        return replace(counts, draws=_times_lognormal(counts.draws, spread, ndtri(levels)[:, None, None]))

    def _moves(self, whole: Belief, num_samples: int) -> tuple[Tensor, Tensor]:
        """The shift and the scale, each [T, N, ...], that take each draw to its calibrated place."""
        centre = centre_of(whole)
        scale = torch.full_like(centre, self.calibration)
        shared = centre.new_zeros(num_samples, *centre.shape)
        if self.doubt is not None:
            scale = scale * self.doubt.factor[:, None]
            shared = scale * whole.core.variance.sqrt() * cast(Tensor, self.doubt.effects).T[..., None]
            scale = scale * (1 - self.doubt.shares.sum(1, keepdim=True)).sqrt()
        return (1 - scale) * centre + shared, scale.expand_as(shared)

    def _given_each(self, f: Tensor, noise: Tensor | None) -> Belief:
        """The targets' distribution under each draw in `f`, [T, N, ...], as a belief about T × N rows."""
        values = f.flatten(0, 1)
        if noise is None:
            return Averaged(self._frozen_likelihood, values[None])
        return Gaussian(values, noise.flatten(0, 1), torch.zeros_like(values))

    def _calibrated(self, belief: Belief, factor: float) -> Belief:
        if factor == 1:
            return belief
        if self.is_unbounded:
            return stretched(belief, factor, centre_of(belief))
        return Widened(cast(Averaged, belief), factor)

    def _in_units(self, belief: Belief) -> Belief:
        return belief if self.units is None else self.units.restore(belief)


def _times_lognormal(log_means: Tensor, spread: Tensor, scores: Tensor) -> Tensor:
    """The logarithms of the means of counts, after a factor of mean 1 that has those normal `scores`."""
    return log_means + spread * scores - spread**2 / 2
