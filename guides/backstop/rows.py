"""The rows that a backstop learns from, as Gaussian observations of f."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.guides.backstop.sparse import Observed
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.prediction import shaped
from pyrobcnn.models.gp.spectral import SpectralGP
from pyrobcnn.rows import Inputs

_SITE_DRAWS = 8
_LEAST_INFORMATION = 1e-6
_LABEL_NOISE = 0.1  # of the indicators' variance


class Sample(NamedTuple):
    """Training rows in a random order, none of them of weight 0."""

    x: Tensor  # the kernel's inputs, [N, Q]
    y: Tensor
    weights: Tensor


def sample_of(model: SpectralGP, batches: Iterable[tuple[Inputs, ...]], most: int) -> Sample | None:
    """Up to `most` of all the processes' rows, chosen at random, or None if there are none."""
    parts: list[list[Tensor]] = []
    for batch in batches:
        x, y, *given = (model.inputs(rows.as_inputs(part)) for part in batch)
        x = model.tensor(model.embed(x)).reshape(rows.count(x), -1)
        weights = model.tensor(cast(Tensor, given[0])) if given else torch.ones_like(x[:, 0])
        keys = torch.rand_like(weights)
        parts.append([part[weights > 0] for part in (keys, x, model.tensor(cast(Tensor, y)), weights)])
        if sum(len(part[0]) for part in parts) > 2 * most:
            parts = [_lowest_keys(parts, most)]
    if dist.is_available() and dist.is_initialized():
        gathered: list[list[list[Tensor]]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(gathered, [[tensor.cpu() for tensor in part] for part in parts])
        parts = [list(map(model.tensor, part)) for own in gathered for part in own]
    return Sample(*_lowest_keys(parts, most)[1:]) if parts else None


def sites(likelihood: Likelihood, mean: Tensor, variance: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Gaussian observations of f that stand for the targets: their values and precisions, each [N, D].

    Under any but Gaussian noise, they match the log-likelihood's expected slope and curvature, for an f of
    that mean and variance.
    """
    noise = likelihood.gaussian_noise()
    if noise is not None:
        return shaped(y, mean.shape[1:]), noise.expand_as(mean) ** -2
    half = torch.randn(_SITE_DRAWS // 2, *mean.shape, dtype=mean.dtype, device=mean.device)
    slopes: list[Tensor] = []
    curvatures = []
    for f in mean + variance.sqrt() * torch.cat([half, -half]):
        curvatures.append(likelihood.information(f, y).diagonal(dim1=1, dim2=2).clone())
        with torch.enable_grad():
            f = f.clone().requires_grad_()
            slopes += torch.autograd.grad(likelihood.log_likelihood(f, y).sum(), f)
    precisions = torch.stack(curvatures).mean(0).clamp_min(_LEAST_INFORMATION)
    return mean + torch.stack(slopes).mean(0) / precisions, precisions


def observed_sites(model: SpectralGP, sample: Sample, targets: Tensor, precisions: Tensor) -> Observed:
    """The result of `sites`, in the backstop's units."""
    x = model.standardise(sample.x)
    residuals = (targets - model.in_target_units(x, torch.zeros_like(targets))) / model.y_scale
    return Observed(x, residuals, 1 / (precisions * model.y_scale**2), sample.weights)


def observed_labels(model: SpectralGP, sample: Sample) -> Observed:
    """Each class's indicator as a target, for least-squares classification. All then share one solve."""
    likelihood = cast(CategoricalLikelihood, model.likelihood)
    labels = sample.y.flatten().long()
    weights = sample.weights
    if likelihood.ignore_index is not None:
        weights = weights * (labels != likelihood.ignore_index)
        labels = labels.masked_fill(labels == likelihood.ignore_index, 0)
    if likelihood.class_weights is not None:
        weights = weights * likelihood.class_weights[labels]
    chance = 1 / model.num_outputs
    indicators = nn.functional.one_hot(labels, model.num_outputs).to(weights)
    targets = (indicators - chance) / (chance * (1 - chance)) ** 0.5
    noise = torch.full_like(targets[:, :1], _LABEL_NOISE)
    return Observed(model.standardise(sample.x), targets, noise, weights.clamp_min(_LEAST_INFORMATION))


def _lowest_keys(parts: list[list[Tensor]], most: int) -> list[Tensor]:
    joined = list(map(torch.cat, zip(*parts, strict=True)))
    chosen = joined[0].argsort(stable=True)[:most]
    return [tensor[chosen] for tensor in joined]
