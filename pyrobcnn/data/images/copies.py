"""Finding images that are copies of each other, so that they can be held out together."""

import torch
from torch import Tensor

_ROWS_AT_ONCE = 256
_ROUNDING = 1e-4  # of a vector's length


def originals(vectors: Tensor, labels: Tensor, tolerance: float) -> Tensor:
    """For each image, the position of the earlier one that it copies, or else its own.

    A copy of a copy has the same original, up to twice the tolerance from it. So a slow drift, as in the
    frames of a film, is not one long chain.

    Args:
        vectors: What stands for each image, [N, F].
        labels: Their classes, [N]. A copy has its original's.
        tolerance: How near a copy is, as a share of the median distance within its class.

    Returns:
        The positions, [N].
    """
    found = torch.arange(len(labels))
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        found[rows] = rows[_within_class(vectors[rows].double(), tolerance)]
    return found


def _within_class(vectors: Tensor, tolerance: float) -> Tensor:
    rounding = _ROUNDING * float(vectors.norm(dim=1).max())
    distances = torch.pdist(vectors[:: 1 + len(vectors) // _ROWS_AT_ONCE])
    distances = distances[distances > rounding]
    radius = max(rounding, tolerance * float(distances.median()) if len(distances) else 0)

    positions = torch.arange(len(vectors))
    found = positions.clone()
    for rows in positions.split(_ROWS_AT_ONCE):
        end = int(rows[-1]) + 1
        to_earlier = torch.cdist(vectors[rows], vectors[:end])
        gaps, nearest = to_earlier.masked_fill_(positions[:end] >= rows[:, None], torch.inf).min(1)
        for at in (gaps <= radius).nonzero()[:, 0]:
            original = found[nearest[at]]
            if to_earlier[at, original] <= 2 * radius:
                found[rows[at]] = original
    return found
