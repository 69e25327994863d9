"""What the guides of a `SpectralGP` share. They differ only in q over the amplitudes."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import pyro
import torch
from pyro.distributions import Delta, Normal, TorchDistribution
from torch import Tensor
from torch.distributions import kl_divergence

from pyrobcnn import rows
from pyrobcnn.devices import sized_for
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.backstop.blend import Backstop
from pyrobcnn.guides.backstop.fitting import fit_backstop
from pyrobcnn.guides.chunks import in_chunks
from pyrobcnn.guides.gp import GPGuide
from pyrobcnn.guides.spectral_features import FeaturePosterior
from pyrobcnn.latent import Group, Marginals
from pyrobcnn.models.gp.covariance import DRAWN_FEATURES
from pyrobcnn.models.gp.spectral import RowwiseF, SpectralGP
from pyrobcnn.rows import Arrays, Inputs
from pyrobcnn.seeding import fresh_seed
from pyrobcnn.sites import add_term, expose, sample_with_hint

_CHUNK = 2**19  # elements of an [N, K] tensor that exist at a time


class SpectralGuide(GPGuide):
    """q over the frequencies and phases, and a backstop. A subclass adds q over the amplitudes."""

    suits = SpectralGP
    model: SpectralGP

    def __init__(
        self, model: SpectralGP, frequencies: str, phases: str, restarts: int | None, backstop: bool | None
    ) -> None:
        super().__init__(model, restarts)
        self.q_features = FeaturePosterior(model, frequencies, phases)
        if backstop is None:
            backstop = frequencies == "gaussian" and (model.body is None or model.likelihood.is_additive)
        self.wants_backstop = backstop
        self.backstop = Backstop()

    def build(self) -> None:
        """Follow the model, which chooses its number of features once the rows are counted."""
        self.model.size_features()
        if len(self.q_features.w_loc) == self.model.width:
            return
        resized = type(self)(self.model, **self.settings())  # type: ignore[arg-type]
        held = [*self.parameters(), *self.buffers()]
        for own, new in zip(held, [*resized.parameters(), *resized.buffers()], strict=False):
            own.data = new.data  # in place, since an optimiser may already hold it

    def backstop_share(self, x: Arrays) -> Tensor:
        """How much of each prediction comes from the backstop.

        Args:
            x: N rows.

        Returns:
            Shares, [N, D]. At 0 the prediction is the sparse-spectrum GP's alone.
        """
        with self.model.lock, torch.no_grad():
            self.take_model(trains=False)
            features = self.model.embed(rows.as_inputs(x))
            if not self.backstop.is_fitted:
                return self.model.anchor.new_zeros(len(features), self.model.num_outputs)
            return self.backstop.share(self.model, features)

    def reset(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        self.q_features.reset(self.model, self.model.standardise(x))
        self.backstop.hold(None)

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
        self.build()
        expose("guide", self.named_parameters())
        w, b, extra = self.q_features.sample_sites(self.model)
        a = sample_with_hint("a", self.q_amplitudes(), RowwiseF(self.estimate))
        if y is not None:
            add_term("extra_kl", extra)
        if y is not None and torch.is_grad_enabled() and self.backstop.is_fitted:
            self.backstop.hold(None)  # these may be other rows than it has seen
        if y is None and x is not None and self.backstop.is_fitted:
            self._publish_blend(self.model.embed(x), {"w": w, "b": b, "a": a})

    def finish(self, batches: Iterable[tuple[Inputs, ...]]) -> None:
        """Fit the backstop. `fit` does this last. After a loop of your own, call `finish([(x, y)])`.

        Args:
            batches: Tuples (x, y) or (x, y, weights), which together hold each training row once.
        """
        self.take_model(trains=False)
        super().finish(batches)
        if self.wants_backstop:
            self.backstop.hold(fit_backstop(self.model, self.moments, batches))

    def estimate(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The f that the model scores under SVI: its mean and variance, or a draw and None, each [N, D]."""
        return self.moments(x)

    def marginals(self, x: Tensor) -> Marginals:
        mean, variance = self.moments(x)
        own = Marginals(mean[None], variance[None])
        return self.backstop.marginals(self.model, x, own) if self.backstop.is_fitted else own

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of f under q alone, each [N, D], in the units of y."""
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
        x = rows.single(x, "A GP")
        w = self.q_features.draw_w(len(group.indices))
        a = self.q_amplitudes().rsample(torch.Size([len(w)]))
        b = self.q_features.draw_b(self.model, w)
        own = self.model.f(x, {"w": w, "b": b, "a": a})
        return self._with_backstop(x, own, group.first_component + group.indices.start)

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        own = self.model.footprint(x)
        if not self.backstop.is_fitted:
            return own
        drawn = self.model.num_components * DRAWN_FEATURES
        num_points = len(self.backstop.get_buffer("points"))
        return Footprint(
            max(own.per_row, num_points),
            max(own.per_row_and_draw, drawn),
            max(own.per_draw, drawn * num_points),
        )

    def settings(self) -> dict[str, object]:
        return super().settings() | {
            "frequencies": self.q_features.frequencies,
            "phases": self.q_features.phases,
            "backstop": self.wants_backstop,
        }

    def _with_backstop(self, x: Tensor, draws: Tensor, first: int) -> Tensor:
        if not self.backstop.is_fitted:
            return draws
        mean, _ = self.moments(x)
        return self.backstop.functions(self.model, x, mean, draws, first)

    def _publish_blend(self, x: Tensor, drawn: Mapping[str, Tensor]) -> None:
        """Under `Predictive`, the model takes "f" and "y" from here, since it knows nothing of a backstop."""
        own = self.model.f_of_sites(x, drawn)
        draws = own.reshape(-1, *own.shape[-2:])
        first = fresh_seed()
        f = self._with_backstop(x, draws, first).view_as(own)
        noise = self.marginals(x).noise
        with self.model.rows(x, None):
            pyro.sample("f", Delta(f, event_dim=1), infer={"is_auxiliary": True})
            if noise is not None:
                noise = noise[(first + torch.arange(len(draws))) % len(noise)].view_as(f)
                pyro.sample("y", Normal(f, noise).to_event(1), infer={"is_auxiliary": True})

    def _log_evidence(self, x: Tensor, y: Tensor) -> Tensor:
        """The ELBO of q. The backstop has no part in it."""
        if self.q_features.frequencies == "point":
            raise ValueError(
                "SSGP fits its frequencies as point estimates, so its objective is no bound on the evidence. "
                "Use frequencies='gaussian', or compare scores on held-out rows."
            )
        guide = self._with_arcs(x, y) if self.q_features.has_point_phases else self
        expected = guide._expected_log_likelihood(partial(guide._rowwise_draw, x), *guide.moments(x), y)
        kl = kl_divergence(guide.q_amplitudes(), self.model.prior("a"))
        return expected - kl - guide.q_features.kl(self.model)

    def _rowwise_draw(self, x: Tensor) -> Tensor:
        return torch.cat([self.estimate(some)[0] for some in x.split(self.chunk_rows)])

    def _with_arcs(self, x: Tensor, y: Tensor) -> "SpectralGuide":
        """A phase with one value has an infinite KL. This copy spreads each over an arc, which gives a bound.

        An arc of half-width h costs log(π/h) in KL, and about c·h²/6 in likelihood, where c is the curvature.
        """
        model = self.model
        mean, _ = self.moments(x)
        information = model.likelihood.information(mean, y).diagonal(dim1=1, dim2=2).sum(0) * model.y_scale**2
        q = self.q_amplitudes()
        squared_weights = (q.mean**2 + q.variance) * model.amplitude() ** 2
        curvature = information @ squared_weights[:, : model.width] / 2  # sin² is ½ on average
        guide = copy.deepcopy(self, {id(model): model})
        guide.q_features.spread_phases((3 / curvature).sqrt())
        return guide
