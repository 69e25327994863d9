"""From draws of f to a prediction. The draws arrive in chunks of shape [draws, rows, ...]."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from pyrobcnn.likelihoods.averaged import Averaged, Widened, stretched
from pyrobcnn.likelihoods.belief import Belief, Gaussian
from pyrobcnn.likelihoods.calibration import STRETCH, WIDENING, HeldOut
from pyrobcnn.likelihoods.prediction import Prediction, shaped
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction

# For the given rows, and that range of draws: each chunk of rows' chunks of draws.
Redraw = Callable[[Tensor, range], Iterable[Iterable[Tensor]]]


class UserUnits(Protocol):
    def restore(self, belief: Belief) -> Belief: ...

    def restore_values(self, values: Tensor) -> Tensor: ...


class Summary:
    """What a likelihood makes of draws, under one calibration."""

    is_unbounded = False  # whether the targets may be any real number
    takes_moments = False  # whether the mean and variance of f are all that it needs
    units: UserUnits | None = None  # of numeric targets, if the model's are standardised

    def describe(self, f: Tensor) -> str:
        """What it predicts from rows like `f`. Only predictions that are described alike can be mixed."""
        raise NotImplementedError

    def predict(self, draws: Iterable[Tensor]) -> Prediction:
        raise NotImplementedError

    def samples(self, draws: Tensor) -> Tensor:
        """The draws as the user gets them."""
        return draws

    def class_probs(self, draws: Tensor) -> Tensor:
        """Each draw's probabilities, [T, N, C]."""
        raise ValueError("This needs a classifier. For regression, rank the rows by `epistemic_std`.")

    def held_out(self, draws: Iterable[Tensor], y: Tensor) -> HeldOut:
        """How probable `y` is, as a function of a further factor on the calibration."""
        raise NotImplementedError

    def predict_from_moments(self, mean: Tensor, variance: Tensor) -> Prediction:
        raise NotImplementedError

    def held_out_from_moments(self, mean: Tensor, variance: Tensor, y: Tensor) -> HeldOut:
        raise NotImplementedError

    def predict_adaptively(self, redraw: Redraw, rows: Tensor, most_draws: int) -> Prediction:
        raise ValueError("adaptive=True is for classification. Leave it out.")


@dataclass
class NumberSummary(Summary):
    """Keeps the draws, since quantiles of a mixture need them all."""

    likelihood: nn.Module
    calibration: float
    is_unbounded: bool = field()
    gaussian_noise: Tensor | None

    def __post_init__(self) -> None:
        self.takes_moments = self.gaussian_noise is not None
        self.likelihood = copy.deepcopy(self.likelihood).double().eval().requires_grad_(False)

    def describe(self, f: Tensor) -> str:
        belief = self._calibrated(Averaged(self.likelihood, f[None]), 1 / self.calibration)
        kind = "counts" if belief.is_discrete else "real numbers"
        return f"{kind} of shape {list(belief.moments.mean.shape[1:])}"

    def predict(self, draws: Iterable[Tensor]) -> Prediction:
        belief = Averaged(self.likelihood, torch.cat(list(draws)))
        return self._prediction(belief, belief.draws.dtype)

    def samples(self, draws: Tensor) -> Tensor:
        """In other units than the model's, only a draw's mean has a meaning."""
        return (
            draws
            if self.units is None
            else self.units.restore_values(Averaged(self.likelihood, draws).means())
        )

    def held_out(self, draws: Iterable[Tensor], y: Tensor) -> HeldOut:
        return self._held_out(Averaged(self.likelihood, torch.cat(list(draws))), y)

    def predict_from_moments(self, mean: Tensor, variance: Tensor) -> Prediction:
        return self._prediction(self._gaussian(mean, variance), mean.dtype)

    def held_out_from_moments(self, mean: Tensor, variance: Tensor, y: Tensor) -> HeldOut:
        return self._held_out(self._gaussian(mean, variance), y)

    def _gaussian(self, mean: Tensor, variance: Tensor) -> Belief:
        assert self.gaussian_noise is not None
        variance = variance.double().clamp_min(1e-300)
        return Gaussian(mean.double(), (variance + self.gaussian_noise.double() ** 2).sqrt(), variance.sqrt())

    def _prediction(self, belief: Belief, dtype: torch.dtype) -> Prediction:
        return RegressionPrediction.of(
            self._calibrated(belief, 1.0), dtype if self.units is None else torch.float64
        )

    def _calibrated(self, belief: Belief, factor: float) -> Belief:
        """And in the user's units."""
        if (factor := factor * self.calibration) != 1:
            belief = (
                stretched(belief, factor) if self.is_unbounded else Widened(cast(Averaged, belief), factor)
            )
        return belief if self.units is None else self.units.restore(belief)

    def _held_out(self, belief: Belief, y: Tensor) -> HeldOut:
        y = shaped(y, belief.moments.mean.shape[1:]).to(belief.moments.mean)
        search = STRETCH if self.is_unbounded else WIDENING
        return HeldOut(lambda factor: self._calibrated(belief, factor).log_prob(y), search)
