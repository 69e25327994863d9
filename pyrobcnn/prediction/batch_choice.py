"""Choosing a batch of rows that teach different things, from joint draws of the posterior at N rows."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.likelihoods.class_prediction import entropy

_MOST_LABELLINGS = 1000  # of the chosen rows, beyond which they are sampled
_VALUES_AT_ONCE = 2**22
_TRIALS = 3  # for each seed of k-means++
_LLOYD_STEPS = 5


def cluster_centres(points: Tensor, weights: Tensor, count: int) -> Iterator[int]:
    """The row nearest the centre of each of `count` clusters, by weighted k-means. The heaviest comes first.

    Args:
        points: Where the rows lie, [N, F].
        weights: Positive, [N].
        count: At most N.
    """
    seeds = _spread_out(points, weights, count)
    every_cluster = torch.arange(count, device=points.device)
    centres = points[seeds]
    for _ in range(_LLOYD_STEPS):
        clusters = torch.cdist(points, centres).argmin(1)
        clusters[seeds] = every_cluster  # so that none is empty
        masses = weights.new_zeros(count).index_add(0, clusters, weights)
        shares = (weights / masses[clusters]).to(points)
        centres = torch.zeros_like(centres).index_add(0, clusters, shares[:, None] * points)
    distances = torch.cdist(points, centres).masked_fill(clusters[:, None] != every_cluster, torch.inf)
    yield from distances.argmin(0)[masses.argsort(descending=True)].tolist()


def _spread_out(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Greedy k-means++: each seed is the best of a few rows, drawn by weight times squared distance."""
    distances = torch.cdist(points, points).square()
    nearest = distances.max().expand(len(points))
    left = weights.clone()
    seeds = []
    for _ in range(count):
        trials = (left * (nearest + 1e-9)).multinomial(_TRIALS, replacement=True)
        outcomes = torch.minimum(nearest, distances[trials])
        best = (outcomes.to(left) @ left).argmin()
        seeds.append(trials[best])
        nearest = outcomes[best]
        left[trials[best]] = 0
    return torch.stack(seeds)


def batch_bald(probs: Tensor, shares: Tensor, count: int) -> Iterator[int]:
    """Greedily maximise the information that the batch's labels hold about the draw.

    A row adds H(y | the chosen labels) − E H(y | the draw).

    Args:
        probs: Each draw's class probabilities, [T, N, C].
        shares: The draws' own probabilities, [T].
        count: At most N.
    """
    num_draws, num_rows, num_classes = probs.shape
    noise = shares @ entropy(probs)
    chosen: list[int] = []
    # For each labelling of the chosen rows: its probability, and the draws' shares once it is known.
    chances = shares.new_ones(1)
    beliefs = shares[None]
    for _ in range(count):
        pieces = rows.slices(num_rows, max(1, _VALUES_AT_ONCE // (len(beliefs) * num_classes)))
        doubt = [chances @ entropy(torch.einsum("mt,tnc->mnc", beliefs, probs[:, some])) for some in pieces]
        gains = torch.cat(doubt) - noise
        gains[chosen] = -torch.inf
        chosen.append(int(gains.argmax()))
        yield chosen[-1]

        joint = (chances[:, None, None] * beliefs[:, None] * probs[:, chosen[-1]].T).reshape(-1, num_draws)
        chances = joint.sum(1)
        beliefs = joint / chances[:, None].clamp_min(torch.finfo(joint.dtype).tiny)
        if len(chances) > _MOST_LABELLINGS:
            kept, times = chances.multinomial(_MOST_LABELLINGS, replacement=True).unique(return_counts=True)
            chances = times.to(chances) / _MOST_LABELLINGS
            beliefs = beliefs[kept]


def gaussian_batch_bald(roots: Tensor, count: int) -> Iterator[int]:
    """The same for Gaussian targets, where a batch holds ½ log det(I + ΦΦᵀ) nats.

    Args:
        roots: Φ, [N, D, T], for which ΦΦᵀ is the covariance of f in units of the noise.
        count: At most N.
    """
    chosen: list[int] = []
    for _ in range(count):
        gram = roots @ roots.mT if roots.shape[1] < roots.shape[2] else roots.mT @ roots
        gains = torch.linalg.eigvalsh(gram).clamp_min(0).log1p().sum(1)
        gains[chosen] = -torch.inf
        chosen.append(int(gains.argmax()))
        yield chosen[-1]

        # Given that row's targets, Φ becomes Φ (I + AᵀA)^(−½), where A is the row's own root.
        _, strengths, directions = torch.linalg.svd(roots[chosen[-1]], full_matrices=False)
        lost = 1 - (1 + strengths.square()).rsqrt()
        roots = roots - (roots @ directions.T * lost) @ directions


def unit_deviations(draws: Tensor, shares: Tensor, *, by_output: bool) -> Tensor:
    """The draws' deviations from their mean, scaled so that their inner products are correlations.

    Args:
        draws: Joint draws, [T, N, D].
        shares: Their probabilities, [T].
        by_output: Scale each of a row's outputs to length 1, and otherwise all of them together.

    Returns:
        The deviations, [N, D, T].
    """
    values = draws.movedim(0, -1)
    deviations = (values - (values @ shares)[..., None]) * shares.sqrt()
    tiny = torch.finfo(draws.dtype).tiny
    if by_output:
        return F.normalize(deviations, dim=2, eps=tiny)
    return F.normalize(deviations.flatten(1), eps=tiny).view(deviations.shape)
