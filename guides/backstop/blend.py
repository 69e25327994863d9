"""The backstop as a guide holds it, and how its answer is blended with the guide's own."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from pyrobcnn.guides.backstop.sparse import SparseGP
from pyrobcnn.latent import Marginals
from pyrobcnn.models.gp.covariance import Covariance
from pyrobcnn.models.gp.spectral import SpectralGP

_VALUES_AT_ONCE = 2**20
# With one set of hyperparameters, a GP's variance beyond the data of real tables is about that much too low.
_UNAVERAGED_WIDENING = 0.5
_TINY = 1e-12  # keeps the slope of a share's square root finite


class Fitted(NamedTuple):
    """All that a file holds of a backstop: a `Covariance`'s values, a `SparseGP`'s, and some more."""

    degrees: Tensor
    log_lengthscale: Tensor
    log_variance: Tensor
    log_slope_variance: Tensor
    frequency: Tensor
    log_trend_variance: Tensor
    points: Tensor
    basis: Tensor
    loc: Tensor
    variance: Tensor
    level: Tensor  # its prior mean, [D]
    noise: Tensor  # the variance of its Gaussian noise, [P, D], or [P, 0] if it takes the model's likelihood
    usual_doubt: Tensor  # about f at rows like the training ones, [D]
    least_share: Tensor  # its share at such rows

    @classmethod
    def of(cls, gp: SparseGP, *others: Tensor) -> "Fitted":
        """From the posterior, and the fields from `level` on."""
        degrees = torch.tensor(gp.covariance.degrees, device=gp.points.device)
        tensors = (degrees, *gp.covariance.hyperparameters, *gp[1:], *others)
        return cls(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors))


class Shares(NamedTuple):
    """The backstop's part in a prediction, each [N, D].

    Its part in the mean lags behind. So at the edge of the data the intervals widen before accuracy is lost.
    """

    of_spread: Tensor
    of_mean: Tensor
    widening: Tensor  # the factor on its own variance of f

    @classmethod
    def of(cls, mean: Tensor, variance: Tensor, usual_doubt: Tensor, least: Tensor) -> "Shares":
        """From its moments, [P, N, D]. The shares are `least` up to the usual doubt, and then rise to 1."""
        strangeness = (1 - usual_doubt / torch.maximum(doubt(mean, variance), usual_doubt)).square()
        widening = 1 + (_UNAVERAGED_WIDENING if len(mean) == 1 else 0) * strangeness
        return cls(least + (1 - least) * strangeness, least + (1 - least) * strangeness**3, widening)

    @property
    def of_disagreement(self) -> Tensor:
        """The mixture's variance about the blended mean, for each unit of the two means' squared gap."""
        return (1 - self.of_spread) * self.of_mean**2 + self.of_spread * (1 - self.of_mean) ** 2


class Backstop(nn.Module):
    """Holds a `Fitted`, or nothing, as buffers whose shapes the data decides."""

    def __init__(self) -> None:
        super().__init__()
        for name in Fitted._fields:
            self.register_buffer(name, None, persistent=False)

    @property
    def is_fitted(self) -> bool:
        """Whether it has a posterior, and so a part in predictions."""
        return self.points is not None

    def hold(self, fitted: Fitted | None) -> None:
        """Take a fitted backstop, or with None forget any."""
        self.set_extra_state({} if fitted is None else fitted._asdict())

    def share(self, model: SpectralGP, x: Tensor) -> Tensor:
        """Its share of the prediction at each row, [N, D]."""
        return self._answer(model, x)[1].of_spread

    def marginals(self, model: SpectralGP, x: Tensor, own: Marginals) -> Marginals:
        """Blend each of its P particles with the guide's `own` marginals, into [P, N, D]."""
        return blended(own._replace(noise=model.likelihood.gaussian_noise()), *self._answer(model, x))

    def functions(
        self, model: SpectralGP, x: Tensor, own_mean: Tensor, own_draws: Tensor, first: int
    ) -> Tensor:
        """Blend it with the guide's own draws into functions that have the blended marginals.

        Args:
            model: The guide's.
            x: N rows.
            own_mean: The guide's own mean of f, [N, D].
            own_draws: Its own functions, [T, N, D].
            first: Draw t takes particle (first + t) mod P.
        """
        second, shares = self._answer(model, x)
        share = shares.of_spread.clamp(_TINY, 1 - _TINY)
        num_draws = len(own_draws)
        num_particles = len(second.mean)
        particles = (first + torch.arange(num_draws)) % num_particles
        rounds = torch.arange(num_draws) // num_particles
        deviations = self._gp(model).deviations(model.standardise(x), math.ceil(num_draws / num_particles))
        standard = torch.randn_like(own_draws[:, :1])

        gap = second.mean[particles] - own_mean
        of_guide = (1 - share).sqrt() * (own_draws - own_mean)
        of_backstop = (share * shares.widening).sqrt() * model.y_scale * deviations[rounds, particles]
        of_disagreement = shares.of_disagreement.clamp_min(_TINY).sqrt() * gap * standard
        return own_mean + shares.of_mean * gap + of_guide + of_backstop + of_disagreement

    def get_extra_state(self) -> dict[str, Tensor]:
        return dict(self.named_buffers())

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        for name in Fitted._fields:
            setattr(self, name, state[name] if state else None)

    @property
    def _fitted(self) -> Fitted:
        return Fitted(*map(self.get_buffer, Fitted._fields))

    def _gp(self, model: SpectralGP) -> SparseGP:
        fitted = self._fitted
        return SparseGP(Covariance(model, int(fitted.degrees), *fitted[1:6]), *fitted[6:10])

    def _answer(self, model: SpectralGP, x: Tensor) -> tuple[Marginals, Shares]:
        """Its own marginals, and its shares."""
        fitted = self._fitted
        x = model.standardise(x)
        at_once = max(1, _VALUES_AT_ONCE // max(fitted.basis[..., 0].numel(), fitted.loc.numel()))
        means, variances = zip(*map(self._gp(model).moments, x.split(at_once)), strict=True)
        mean = torch.cat(means, 1)
        variance = torch.cat(variances, 1)
        shares = Shares.of(mean, variance, fitted.usual_doubt, fitted.least_share)
        return in_target_units(model, x, Marginals(fitted.level + mean, variance, fitted.noise)), shares


def in_target_units(model: SpectralGP, x: Tensor, standard: Marginals) -> Marginals:
    """From the backstop's own units, in which `noise` is a `Fitted`'s, at the standardised rows."""
    noise = cast(Tensor, standard.noise)
    return Marginals(
        model.in_target_units(x, standard.mean),
        model.y_scale**2 * cast(Tensor, standard.variance),
        model.y_scale * noise.sqrt()[:, None] if noise.numel() else None,
    )


def doubt(mean: Tensor, variance: Tensor) -> Tensor:
    """The variance of f, [N, D], over the particles and within each."""
    return variance.mean(0) + (mean - mean.mean(0)).square().mean(0)


def blended(first: Marginals, second: Marginals, shares: Shares) -> Marginals:
    """A Gaussian for the mixture of the two, in which `second` has those shares."""
    share = shares.of_spread
    gap = second.mean - first.mean
    widened = shares.widening * cast(Tensor, second.variance)
    within = (1 - share) * cast(Tensor, first.variance) + share * widened
    variance = within + shares.of_disagreement * gap**2
    noise = None
    if first.noise is not None and second.noise is not None:
        noise = ((1 - share) * first.noise**2 + share * second.noise**2).sqrt().expand_as(variance)
    return Marginals(first.mean + shares.of_mean * gap, variance, noise)
