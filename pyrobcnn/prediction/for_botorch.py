"""A predictor as a BoTorch model. B stands for any batch dimensions, and q counts the rows of a candidate."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from botorch.acquisition.objective import PosteriorTransform, ScalarizedPosteriorTransform
from botorch.models.model import Model
from botorch.posteriors.posterior import Posterior
from botorch.sampling.get_sampler import GetSampler
from botorch.sampling.normal import IIDNormalSampler
from torch import Tensor

from pyrobcnn.seeding import derive, fresh_seed

_DRAWS_FOR_A_VARIANCE = 256  # of a weighted sum of targets


@dataclass(frozen=True)
class Source:
    """What BoTorch needs of a predictor, for rows [N, Q] and with or without the noise.

    Attributes:
        moments: From (x, noise) to the mean and the variance, each [N, D].
        draws: From (x, noise, T, seed, q) to draws, [T, N, D], which are joint within each q rows.
    """

    moments: Callable[[Tensor, bool], tuple[Tensor, Tensor]]
    draws: Callable[[Tensor, bool, int, int, int], Tensor]


class BotorchModel(Model):
    """What `to_botorch` returns. It takes and gives the user's own units."""

    def __init__(self, source: Source, num_outputs: int) -> None:
        super().__init__()
        self._source = source
        self._num_outputs = num_outputs

    @property
    def num_outputs(self) -> int:
        """D, the number of targets."""
        return self._num_outputs

    @property
    def batch_shape(self) -> torch.Size:
        """It is one model, and not a batch of them."""
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> "Candidates":
        """The posterior at each candidate.

        Args:
            X: The candidates, [*B, q, Q].
            output_indices: Which targets, by default all.
            observation_noise: Whether it is of new targets, and not of their expected values.
            posterior_transform: A `ScalarizedPosteriorTransform`, which weighs the targets into one.
        """
        if isinstance(observation_noise, Tensor):
            raise ValueError("The model has its own noise level. Pass observation_noise=True or False.")
        if not isinstance(posterior_transform, ScalarizedPosteriorTransform | None):
            raise ValueError(
                "The only posterior_transform is a scalarisation. Use an `objective` for any other."
            )
        outputs = list(range(self.num_outputs)) if output_indices is None else output_indices
        return Candidates(self._source, X, observation_noise, self.num_outputs, outputs, posterior_transform)


@dataclass
class Candidates(Posterior):
    """The posterior at x, [*B, q, Q]. All the candidates meet the same draws, so they compare fairly."""

    source: Source
    x: Tensor
    noise: bool
    num_targets: int
    outputs: list[int]
    scalarisation: ScalarizedPosteriorTransform | None

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def mean(self) -> Tensor:
        """Of each target, [*B, q, D]."""
        mean, _ = self.source.moments(self._rows, self.noise)
        return self._scalarised(self._shaped(mean))

    @property
    def variance(self) -> Tensor:
        """Of each target, [*B, q, D]."""
        if self.scalarisation is not None:
            return self._draws(torch.Size([_DRAWS_FOR_A_VARIANCE]), 0).var(0)
        _, variance = self.source.moments(self._rows, self.noise)
        return self._shaped(variance)

    @property
    def base_sample_shape(self) -> torch.Size:
        """A sampler's numbers only choose the seed, so one for each draw is enough."""
        return torch.Size([*self.x.shape[:-2], 1])

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        """Fresh draws, [*sample_shape, *B, q, D], which have a gradient in x."""
        return self._draws(torch.Size([1] if sample_shape is None else sample_shape), fresh_seed())

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        """The draws that belong to a sampler, which are the same in every call."""
        return self._draws(sample_shape, derive(repr(float(base_samples.flatten()[0]))))

    def _extended_shape(self, sample_shape: torch.Size = torch.Size()) -> torch.Size:  # noqa: B008
        width = len(self.outputs) if self.scalarisation is None else 1
        return torch.Size([*sample_shape, *self.x.shape[:-1], width])

    @property
    def _rows(self) -> Tensor:
        return self.x.flatten(0, -2)

    def _draws(self, sample_shape: torch.Size, seed: int) -> Tensor:
        draws = self.source.draws(self._rows, self.noise, sample_shape.numel(), seed, self.x.shape[-2])
        return self._scalarised(self._shaped(draws)).reshape(self._extended_shape(sample_shape))

    def _shaped(self, values: Tensor) -> Tensor:
        """From [..., N, D] to [..., *B, q, the chosen outputs]."""
        if values.shape[-1] != self.num_targets:
            raise ValueError(
                f"The model has {values.shape[-1]} targets. Call to_botorch(num_outputs={values.shape[-1]})."
            )
        return values[..., self.outputs].unflatten(-2, self.x.shape[:-1]).to(self.x)

    def _scalarised(self, values: Tensor) -> Tensor:
        return values if self.scalarisation is None else self.scalarisation.evaluate(values)[..., None]


@GetSampler.register(Candidates)
def _sampler(posterior: Candidates, sample_shape: torch.Size, *, seed: int | None = None) -> IIDNormalSampler:
    return IIDNormalSampler(sample_shape, seed)
