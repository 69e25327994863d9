"""Guides that give values of the model's latent sites, and leave the rest to the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import pyro
import torch
from pyro.distributions import Delta
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.base import Guide, Recipe
from pyrobcnn.latent import Group, Latent, Request
from pyrobcnn.models.base import Model
from pyrobcnn.rows import Inputs, as_tensor


class SiteGuide(Guide):
    """A guide that only draws the latent sites, from which the model's `outputs` makes f."""

    suits = Model

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if not model.latents():
            raise ValueError(
                f"{type(model).__name__} has no sites to sample. Its guide is BaselineGuide(model)."
            )

    def values(self, group: Group) -> dict[str, Tensor]:
        """A group of T draws of each latent site, as [T, ...]."""
        raise NotImplementedError

    def draw(self, x: Inputs, group: Group) -> Tensor:
        return self.model.outputs(x, self.values(group))

    def at_mean(self, x: Inputs) -> Tensor:
        return self.model.outputs(x, {site: mean[None] for site, mean in self.means().items()})

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        per_draw = sum(shape.numel() for shape in self.model.latents().values())
        return self.model.footprint(x)._replace(per_draw=per_draw)


class SampledGuide(SiteGuide):
    """A fixed set of equally likely draws, such as those of NUTS."""

    def __init__(self, model: Model, *, size: int) -> None:
        super().__init__(model)
        self.size = checks.count("size", size)
        for site, shape in model.latents().items():
            self.register_buffer(_key(site), model.anchor.new_empty(size, *shape))

    @classmethod
    def of(cls, model: Model, samples: Mapping[str, Tensor]) -> Self:
        """A guide that holds a sampler's draws of each site, [T, ...] or [chains, T, ...]."""
        drawn = {site: _draws_of(site, shape, samples) for site, shape in model.latents().items()}
        sizes = {len(values) for values in drawn.values()}
        if len(sizes) > 1:
            raise ValueError(
                f"The sites have different numbers of draws: {sorted(sizes)}. Give each the same."
            )
        guide = cls(model, size=max(sizes, default=1))
        guide.load_state_dict({_key(site): values for site, values in drawn.items()})
        return guide

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        index = self._sample_component("draw", self.size)
        for site, shape in self.model.latents().items():
            pyro.sample(site, Delta(self.get_buffer(_key(site))[index], event_dim=len(shape)))

    def predict_f(self, x: Inputs, request: Request) -> Latent:
        return super().predict_f(x, _without_moments(request))

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        return super().rows_at_once(x, _without_moments(request))

    def log_evidence(self, x: Inputs, y: Tensor) -> Tensor:
        raise ValueError(
            "Draws from a posterior do not give its normalising constant, which is the evidence. Fit a "
            "MeanFieldGuide or an autoguide for a bound, or compare scores on held-out rows."
        )

    def num_draws(self, wanted: int | None) -> int:
        return min(wanted or self.size, self.size)

    def values(self, group: Group) -> dict[str, Tensor]:
        """Fewer draws than there are lie evenly along the chain."""
        chosen = [(group.first_component + t * self.size // group.total) % self.size for t in group.indices]
        return {site: self.get_buffer(_key(site))[chosen] for site in self.model.latents()}

    def means(self) -> dict[str, Tensor]:
        return {site: self.get_buffer(_key(site)).mean(0) for site in self.model.latents()}

    def recipe(self) -> Recipe:
        raise ValueError("A fixed set of draws has nothing to train. Run the sampler again on the new data.")

    def settings(self) -> dict[str, object]:
        return {"size": self.size}


def _without_moments(request: Request) -> Request:
    """Fixed draws already are what moments would give: points that stand for the posterior."""
    return replace(request, approximation="sampling") if request.approximation == "moments" else request


def _draws_of(site: str, shape: torch.Size, samples: Mapping[str, Tensor]) -> Tensor:
    """One site's draws, checked, as [T, *shape] with any chains end to end."""
    if site not in samples:
        raise ValueError(
            f"The samples lack the site {site!r}. Pass mcmc.get_samples() of a run on this model."
        )
    values = as_tensor(site, samples[site])
    if values.ndim <= len(shape) or values.shape[values.ndim - len(shape) :] != shape:
        raise ValueError(
            f"The draws of {site} must have shape [draws, *{list(shape)}], not {list(values.shape)}."
        )
    if not values.isfinite().all():
        raise ValueError(f"The draws of {site} hold NaN or infinite values. Check the sampler's diagnostics.")
    return values.reshape(-1, *shape)


def _key(site: str) -> str:
    return "/" + site.replace(".", "/")
