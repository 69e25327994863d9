"""Groups of similar rows, each large enough that its mean gives no row away."""

import warnings

import scipy
import torch
from torch import Tensor

_ROUNDS = 6
_USUAL_ROWS = 16  # in a cluster that points are drawn from
_LEAST_ROWS = 8
_DECIMALS = 6  # of a standardised value. Beyond them is rounding error, which must not break a tie


def clusters(points: Tensor, *, usual_size: int, least_size: int, most: int) -> tuple[Tensor, Tensor]:
    """Cluster rows by k-means, and merge each small cluster into its neighbours.

    Copies of a row count once, in the sizes and in the means. The result is the same on every call.

    Args:
        points: The rows, [N, F], in units of about 1.
        usual_size: There is a starting centre for each so many distinct rows.
        least_size: The fewest distinct rows in a cluster, if there are so many. At most `usual_size`.
        most: The most clusters.

    Returns:
        The centres, [K, F], and the cluster of each row, [N].
    """
    rounded = points.detach().cpu().double().round(decimals=_DECIMALS)
    distinct, kinds = rounded.unique(dim=0, return_inverse=True)
    count = min(max(len(distinct) // usual_size, 1), most)
    chosen = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))[:count]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of empty clusters, which go below
        found = scipy.cluster.vq.kmeans2(distinct.numpy(), distinct[chosen].numpy(), _ROUNDS, minit="matrix")
    centres, labels = map(torch.from_numpy, found)

    # The rows of the small clusters move, and the others stay. So no cluster that is kept can shrink.
    sizes = labels.bincount(minlength=count)
    is_kept = sizes >= min(least_size, int(sizes.max()))
    nearest_kept = torch.cdist(distinct, centres[is_kept]).argmin(1)
    renumbered = is_kept.cumsum(0) - 1
    labels = torch.where(is_kept[labels], renumbered[labels], nearest_kept)

    sums = torch.zeros_like(centres[is_kept]).index_add(0, labels, distinct)
    means = sums / labels.bincount()[:, None]
    return means.to(points), labels[kinds].to(points.device)


def drawn_like(x: Tensor, count: int) -> Tensor:
    """Points, [count, Q], from a mixture with the mean and covariance of each cluster of the rows.

    A cluster has eight or more distinct rows, so the points lie where the rows do, but give none away.
    """
    x = x.unique(dim=0)
    spread = x.std(0, correction=0)
    standardised = (x - x.mean(0)) / torch.where(spread > 0, spread, 1)
    centres, labels = clusters(standardised, usual_size=_USUAL_ROWS, least_size=_LEAST_ROWS, most=count)
    roots = []
    for cluster, centre in enumerate(centres):
        offsets = standardised[labels == cluster] - centre
        variances, directions = torch.linalg.eigh(offsets.T @ offsets / len(offsets))
        roots.append(directions * variances.clamp_min(0).sqrt())

    # Each cluster gets points in proportion to its rows, and they come in random order.
    evenly_spaced = torch.linspace(0, len(x) - 1, count).round().long()
    owners = labels.sort().values[evenly_spaced[torch.randperm(count)]]
    noise = torch.randn(count, x.shape[1], 1, dtype=x.dtype).to(x.device)
    drawn = centres[owners] + (torch.stack(roots)[owners] @ noise)[..., 0]
    return x.mean(0) + spread * drawn
