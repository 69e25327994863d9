"""A mixture of Gaussians whose weights, means and spreads all depend on the input."""

from typing import cast

from pyro.distributions import Categorical, MixtureSameFamily, Normal
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn import checks
from pyrobcnn.likelihoods.base import Likelihood, independent
from pyrobcnn.likelihoods.gaussian_mixture import GaussianMixture
from pyrobcnn.likelihoods.heteroscedastic import noise_level, refuse_channels
from pyrobcnn.likelihoods.number_summary import NumberSummary
from pyrobcnn.likelihoods.summary import Summary


class MixtureLikelihood(Likelihood):
    """A mixture of K Gaussians for each target.

    For each target, f holds K logits, then K means, then K raw spreads. So its width decides K.

    Args:
        num_targets: D. For three components, the model needs 9D outputs.
    """

    def __init__(self, num_targets: int = 1) -> None:
        super().__init__()
        self.num_targets = checks.count("num_targets", num_targets)

    def components(self, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, means and standard deviations, each [..., targets, K]."""
        if f.shape[-1] % (3 * self.num_targets):
            raise ValueError(
                "A mixture needs three outputs for each component of each target: a weight, a mean and a "
                f"spread. The model has {f.shape[-1]}; for three components give it {9 * self.num_targets}."
            )
        logits, means, raw = f.unflatten(-1, (self.num_targets, 3, -1)).unbind(-2)
        return logits, means, noise_level(raw)

    def forward(self, f: Tensor) -> Distribution:
        logits, means, spreads = self.components(f)
        weights = Categorical(logits=logits, validate_args=False)
        components = Normal(means, spreads, validate_args=False)
        return independent(MixtureSameFamily(weights, components, validate_args=False))

    def summary(self, f: Tensor, calibration: float) -> Summary:
        summary = cast(NumberSummary, super().summary(f, calibration))
        if type(self).forward is MixtureLikelihood.forward and f.ndim == 2:
            summary.closed_form = self._averaged
        return summary

    def check_network(self, last: nn.Module | str | None, f: Tensor) -> None:
        refuse_channels(self, last, f)

    def _averaged(self, draws: Tensor, num_clusters: int | None) -> GaussianMixture:
        parts = self.components(draws.double())
        logits, means, spreads = (part.movedim(-1, 0).contiguous() for part in parts)
        return GaussianMixture.of(logits.softmax(0), means, spreads, num_clusters)
