"""Groups of similar rows, each large enough that its mean gives no row away."""

import warnings

import scipy
import torch
from torch import Tensor

_ROUNDS = 6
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
