"""What the guides of a `SpectralGP` share. They differ only in q over the amplitudes."""

from collections.abc import Callable

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyrobcnn.devices import sized_for
from pyrobcnn.guides.chunks import in_chunks
from pyrobcnn.guides.gp import GPGuide
from pyrobcnn.guides.spectral_features import FeaturePosterior
from pyrobcnn.latent import Group
from pyrobcnn.models.gp.spectral import RowwiseF, SpectralGP
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term, expose, sample_with_hint

_CHUNK = 2**19  # elements of an [N, K] tensor that exist at a time


class SpectralGuide(GPGuide):
    """q over the frequencies and phases. A subclass adds q over the amplitudes."""

    suits = SpectralGP
    model: SpectralGP

    def __init__(self, model: SpectralGP, frequencies: str, phases: str, restarts: int | None) -> None:
        super().__init__(model, restarts)
        self.q_features = FeaturePosterior(model, frequencies, phases)

    def q_amplitudes(self) -> TorchDistribution:
        """The variational distribution of the site "a", with event shape [D, K]."""
        raise NotImplementedError

    def readout(self) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """A function from the features' mean and variance, [N, K], to those of their weighted sum, [N, D]."""
        raise NotImplementedError

    @property
    def working_dtype(self) -> torch.dtype:
        """The precision of the [N, K] tensors."""
        return self.model.anchor.dtype

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        self.take_model(trains=False)
        expose("guide", self.named_parameters())
        extra = self.q_features.sample_sites(self.model)
        sample_with_hint("a", self.q_amplitudes(), RowwiseF(self.estimate))
        if y is not None:
            add_term("extra_kl", extra)

    def estimate(self, x: Inputs) -> tuple[Tensor, Tensor | None]:
        """The f that the model scores under SVI: its mean and variance, or a draw and None, each [N, D]."""
        return self.moments(x)

    def moments(self, x: Inputs) -> tuple[Tensor, Tensor]:
        features = self.q_features.features(self.model, self.working_dtype)
        readout = self.readout()
        x = self.model.standardise(x)

        def moments_of(rows: Tensor) -> Tensor:
            return torch.stack(readout(*features.moments(rows)), dim=1)

        parameters = [*self.parameters(), *self.model.parameters()]
        stacked = in_chunks(moments_of, x, self.chunk_rows, parameters)
        mean, variance = stacked.to(x.dtype).unbind(1)
        return self.model.in_target_units(x, mean), variance.clamp_min(0) * self.model.y_scale**2

    @property
    def chunk_rows(self) -> int:
        """How many rows' features to hold in memory at a time."""
        return max(1, sized_for(self.model.anchor.device, _CHUNK) // self.model.num_amplitudes)

    def draw(self, x: Inputs, group: Group) -> Tensor:
        w = self.q_features.draw_w(len(group.indices))
        a = self.q_amplitudes().rsample(torch.Size([len(w)]))
        b = self.q_features.draw_b(self.model, w)
        return self.model.outputs(x, {"w": w, "b": b, "a": a})

    def settings(self) -> dict[str, object]:
        return super().settings() | {
            "frequencies": self.q_features.frequencies,
            "phases": self.q_features.phases,
        }
