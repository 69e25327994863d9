"""Gaussian noise that depends on the input."""

import math

import torch.nn.functional as F
from pyro.distributions import Normal
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn.likelihoods.base import Likelihood, independent


class HeteroscedasticLikelihood(Likelihood):
    """For D targets, f holds D means and then D raw noise levels, in its last dimension."""

    def mean_and_noise(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """Split f, [..., 2D], into the means and the standard deviations, each [..., D]."""
        if f.shape[-1] % 2:
            raise ValueError(
                "Input-dependent noise needs two outputs for each target, a mean and a noise level, "
                f"but the model has {f.shape[-1]}."
            )
        mean, raw = f.chunk(2, dim=-1)
        return mean, noise_level(raw)

    def forward(self, f: Tensor) -> Distribution:
        return independent(Normal(*self.mean_and_noise(f), validate_args=False))

    def check_network(self, last: nn.Module | str | None, f: Tensor) -> None:
        refuse_channels(self, last, f)


def noise_level(raw: Tensor) -> Tensor:
    """A positive noise level from a raw output. It is about ½ for an untrained network."""
    return F.softplus(raw) / (2 * math.log(2)) + 1e-3


def raw_noise(level: Tensor) -> Tensor:
    """The inverse of `noise_level`."""
    inner = (level - 1e-3).clamp_min(1e-9) * 2 * math.log(2)
    return inner + (-(-inner).expm1()).log()


def refuse_channels(likelihood: Likelihood, last: nn.Module | str | None, f: Tensor) -> None:
    """Raise if the network ends in a convolution, whose channels come second and not last."""
    if f.ndim > 2 and getattr(last, "out_channels", None) == f.shape[1] != f.shape[-1]:
        raise ValueError(
            f"{type(likelihood).__name__} reads its parameters from the last dimension of f, but the network "
            "returns its channels second. End it with .movedim(1, -1), and lay y out alike."
        )
