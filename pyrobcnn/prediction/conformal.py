"""Split conformal prediction: the level at which a model's intervals or sets held enough held-out rows."""

import math
from typing import NamedTuple

from torch import Tensor


class Conformal(NamedTuple):
    """What `conformalize` keeps."""

    scores: Tensor  # of the held-out rows
    num_samples: int | None  # with the seed, these fix the model that gave them
    seed: int


def threshold(conformal: Conformal | None, level: float) -> float:
    """A new row like those that were scored stays at or below this with probability `level` or more."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level!r}.")
    if conformal is None:
        raise ValueError("A guarantee needs held-out rows. Call conformalize(X, y) first.")
    scores = conformal.scores
    rank = math.ceil(round((len(scores) + 1) * level, 9))
    if rank > len(scores):
        raise ValueError(
            f"A guarantee of {level:g} needs at least "
            f"{math.ceil(round(level / (1 - level), 9))} held-out rows, "
            f"but conformalize had {len(scores)}. Give it more, or ask for a lower level."
        )
    limit = float(scores.kthvalue(rank).values)
    if limit == math.inf:
        raise ValueError(
            "An earlier release could not score rows as far out as these. Call conformalize again."
        )
    return limit
