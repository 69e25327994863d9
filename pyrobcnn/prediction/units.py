"""The user's units, for a model that was trained on standardised data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobcnn.likelihoods.belief import Belief, Rescaled
from pyrobcnn.likelihoods.prediction import shaped
from pyrobcnn.likelihoods.warp import Warp, Warped
from pyrobcnn.models.scaling import mean_and_scale
from pyrobcnn.rows import Inputs, single


@dataclass(frozen=True)
class Units:
    """Held in float64, because a timestamp, say, does not survive float32 before it is centred."""

    x_mean: Tensor
    x_scale: Tensor
    y_mean: Tensor | None = None  # None for labels, and for counts under a likelihood of counts
    y_scale: Tensor | None = None
    warp: Warp | None = None  # what y goes through before it is standardised

    @classmethod
    def of(cls, x: Tensor, y: Tensor | None = None, weights: Tensor | None = None) -> "Units":
        """The weighted mean and spread of each column of `x`, [N, Q], and of `y` if it is given."""
        targets = () if y is None else mean_and_scale(y.double().reshape(len(y), -1), weights)
        return cls(*mean_and_scale(x.double(), weights), *targets)

    def inputs(self, x: Inputs) -> Tensor:
        """Standardise the user's inputs, [N, Q]."""
        x = single(x, "This model")
        if x.shape[1:] != self.x_mean.shape:
            raise ValueError(f"x must have shape [rows, {len(self.x_mean)}], but has {list(x.shape)}.")
        return (x - self.x_mean.to(x.device)) / self.x_scale.to(x.device)

    def targets(self, y: Tensor) -> Tensor:
        """Warp and standardise the user's targets, as [N, D]. Labels stay as they are."""
        if self.y_mean is None:
            return y
        y = shaped(y, self.y_mean.shape).double()
        return self._standardised(y if self.warp is None else self.warp.to(y.device).latent(y))

    def log_slope(self, y: Tensor) -> Tensor:
        """Of `targets`: what turns a log density of its values into one of y."""
        assert self.y_scale is not None
        return ((torch.ones_like(y) if self.warp is None else self.warp.slope(y)) / self.y_scale).log()

    def ranges(self, y: Tensor) -> Tensor:
        """The two ends of what each target says of its standardised latent, [N, D, 2]."""
        assert self.warp is not None
        return torch.stack([self._standardised(end) for end in self.warp.cell(y)], -1)

    def restore(self, belief: Belief) -> Belief:
        """From a belief about standardised targets to one about the user's."""
        if self.y_mean is None or self.y_scale is None:
            return belief
        device = belief.moments.mean.device
        belief = Rescaled(belief, self.y_mean.to(device), self.y_scale.to(device))
        return belief if self.warp is None else Warped(belief, self.warp.to(device))

    def restore_values(self, values: Tensor) -> Tensor:
        """From standardised values to the user's units, with no rounding to whole numbers."""
        if self.y_mean is None or self.y_scale is None:
            return values
        values = self.y_mean.to(values.device) + self.y_scale.to(values.device) * values
        if self.warp is None:
            return values
        return self.warp._replace(whole=False).to(values.device).targets(values)

    def _standardised(self, latent: Tensor) -> Tensor:
        assert self.y_mean is not None
        assert self.y_scale is not None
        return (latent - self.y_mean.to(latent.device)) / self.y_scale.to(latent.device)
