"""For a model whose own latent variables set the noise of each row, and its link to the target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from pyrobcnn import rows
from pyrobcnn.latent import Draws, Latent, Marginals
from pyrobcnn.likelihoods.base import Likelihood, independent
from pyrobcnn.likelihoods.belief import Belief, Gaussian
from pyrobcnn.likelihoods.number_summary import NumberSummary
from pyrobcnn.likelihoods.summary import Summary
from pyrobcnn.likelihoods.warped_mixture import Link, WarpedMixture

_SAMPLED_AT_ONCE = 2**16  # values of f


@dataclass(frozen=True)
class LinkedGaussians(Latent):
    """A posterior over f that is a mixture of P Gaussians, each with its own noise and link.

    Attributes:
        closed_form: Works out the mean and the variance of f, each [P, N, 1].
        draws: The same posterior, for whole functions. They take the components in turn.
        noise: The noise's standard deviation, [P, N, 1].
        link: From f plus its noise to the target.
        errors: Gives T draws of the standardised noise, [T, N, 1], which may be correlated between rows.
    """

    closed_form: Callable[[], tuple[Tensor, Tensor]]
    draws: Draws
    noise: Tensor
    link: Link
    errors: Callable[[int], Tensor]

    def marginals(self) -> Iterator[Marginals]:
        yield Marginals(*self.closed_form(), self.noise)

    def rsample(self, num_samples: int) -> Tensor:
        return self.draws.rsample(num_samples)

    def noise_of_draws(self, num_samples: int) -> Tensor:
        return self.noise[self._components(num_samples)]

    def with_draws(self, num_samples: int) -> tuple[Latent, Tensor]:
        """Each component's f has units of its own, so the draws are those of the expected target."""
        return self, self.targets(self.rsample(num_samples), noise=False)

    def targets(self, f: Tensor, *, noise: bool, stretch: float = 1.0) -> Tensor:
        """New targets or their expected values, under draws of f, [T, N, 1], with the noise stretched."""
        components = self._components(len(f))
        parts = []
        for some in rows.slices(len(f), max(1, _SAMPLED_AT_ONCE // f[0].numel())):
            own = components[some]
            link = self.link._replace(choice=self.link.choice[own])
            std = stretch * self.noise[own]
            if noise:
                parts.append(link.targets(f[some] + std * self.errors(len(own))))
            else:
                parts.append(link.moments(f[some], std)[0])
        return torch.cat(parts)

    def _components(self, num_samples: int) -> Tensor:
        turns = self.draws.request.first_component() + torch.arange(num_samples, device=self.noise.device)
        return turns % len(self.noise)


@dataclass
class LinkedSummary(NumberSummary):
    """Takes `LinkedGaussians`. The calibration stretches their latents.

    Attributes:
        whole: Whether the link gives whole numbers.
    """

    whole: bool

    def describe(self, f: Tensor) -> str:
        return "counts of shape [1]" if self.whole else super().describe(f)

    def sample(self, latent: Latent, num_samples: int, *, noise: bool) -> Tensor:
        linked = cast(LinkedGaussians, latent)
        f = latent.rsample(num_samples)
        if self.calibration != 1:
            f = torch.lerp(next(latent.marginals()).mean.mean(0), f, self.calibration)
        draws = linked.targets(f, noise=noise, stretch=self.calibration)
        if self.units is None:
            return draws
        std = torch.zeros_like(draws) if noise else self.calibration * linked.noise_of_draws(num_samples)
        belief = self.units.restore(Gaussian(draws, std.clamp_min(1e-100), std))
        return belief.sample() if noise else belief.moments.mean

    def _belief(self, latent: Latent) -> Belief:
        if not isinstance(latent, LinkedGaussians):
            return super()._belief(latent)
        mean, variance = latent.closed_form()
        # A forecast of many series is mostly these, and a spread has no need of double precision.
        std = (variance + latent.noise**2).sqrt().float()
        return WarpedMixture(Gaussian(mean, std, variance.sqrt().float()), latent.link)

    def _calibrated(self, belief: Belief, factor: float) -> Belief:
        return belief if factor == 1 else cast(WarpedMixture, belief).stretched(factor)


class LinkedLikelihood(Likelihood):
    """f plus Gaussian noise gives the target through a link. Both come with the posterior over f.

    Args:
        whole: Whether the link gives whole numbers.
    """

    def __init__(self, whole: bool = False) -> None:
        super().__init__()
        self.whole = whole

    def forward(self, f: Tensor, noise: Tensor | float = 1.0) -> Distribution:
        return independent(Normal(f, noise, validate_args=False))

    def summary(self, f: Tensor, calibration: float) -> Summary:
        return LinkedSummary(self, calibration, True, None, f.dtype, self.whole)
