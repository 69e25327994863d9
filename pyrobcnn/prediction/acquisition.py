"""Active learning: which unlabelled rows would teach a model most."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.prediction.batch_choice import batch_bald, cluster_centres, gaussian_batch_bald, unit_deviations
from pyrobcnn.prediction.pool import Pool
from pyrobcnn.prediction.predictor import Predictor
from pyrobcnn.prediction.raw import Raw
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream, derive, fresh_seed

_JOINT_ROWS = 2048  # the most that are drawn together, since a GP's cost is cubic in them
_JOINT_VALUES = 2**25  # the most in those rows' draws
_CANDIDATES_A_PICK = 4  # at least


@torch.no_grad()
def acquire(
    posterior: Predictor,
    pool: Raw,
    count: int,
    *,
    method: str = "diverse",
    num_samples: int | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Tensor:
    """The positions in `pool` of the `count` rows to label next, best first.

    Every row is scored by itself. "diverse" and "batchbald" then choose among 2,048 distinct rows, or about
    four for each pick if that is more, which are drawn in proportion to their scores. They take a copy of a
    chosen row only if no other row is left.

    Args:
        posterior: The posterior or ensemble of a classifier or a regressor.
        pool: Unlabelled rows, in any form that `predict` takes.
        count: How many to pick.
        method: "diverse" clusters the doubtful rows by their correlation under the posterior, and takes the
            most typical of each cluster. "bald" takes the rows of highest mutual information, which are often
            alike. "batchbald" (Kirsch, van Amersfoort and Gal) picks each for the information that it adds to
            those before it. T draws can tell it at most log T nats about classes, so for a classifier keep
            `count` to about ten.
        num_samples: T, the draws: 100 by default, and 256 for a regressor's whole functions.
        seed: Repeats the choice.
        progress: Show a bar if the work takes more than a few seconds.

    Returns:
        The positions, [count], on the CPU.
    """
    checks.count("count", count)
    checks.choice("method", method, ("diverse", "bald", "batchbald"))
    checks.optional_counts(num_samples=num_samples)
    if not isinstance(posterior, Predictor):
        raise TypeError(
            f"acquire needs a posterior or an ensemble, not a {type(posterior).__name__}. "
            "For a fitted estimator, pass its `posterior_`."
        )
    seed = fresh_seed() if seed is None else seed
    scored = Pool(posterior, pool, num_samples, seed, progress)
    information, doubt, digests = scored.scores
    if count > len(information):
        raise ValueError(f"The pool has {len(information):,} rows, so {count:,} cannot be picked from it.")
    (best_row,) = scored.take([information.argmax()[None]])
    draws, _ = scored.draws(best_row)
    if (draws == draws[0]).all():
        raise ValueError("All the draws agree, so no row is better than another. Use a Bayesian guide.")
    if method == "bald":
        return information.topk(count).indices

    # A large batch is shared out among groups of candidates, each of which is drawn jointly.
    group_size = max(2 * _CANDIDATES_A_PICK, min(_JOINT_ROWS, _JOINT_VALUES // scored.values_per_row))
    num_groups = math.ceil(_CANDIDATES_A_PICK * count / group_size)
    scores = doubt if method == "diverse" else information
    stream = Stream(derive(seed, "choice"))
    with stream:
        ranked, weights, num_distinct = _ranked(scores, digests, num_groups * group_size)
    if num_distinct <= count:
        return ranked[:count]
    candidates = ranked[: min(num_distinct, num_groups * group_size)]
    num_groups = math.ceil(len(candidates) / group_size)
    groups = [candidates[index::num_groups].sort().values for index in range(num_groups)]

    chosen = torch.empty(count, dtype=torch.long)
    with progress_bar("choose", count, unit="row", brief=True, shown=progress) as bar:
        for index, (group, blocks) in enumerate(zip(groups, scored.take(groups), strict=True)):
            places = range(index, count, num_groups)
            picks = _picks(scored, blocks, weights[group], len(places), method)
            with stream:
                for place, pick in zip(places, picks, strict=True):
                    chosen[place] = group[pick]
                    bar.update()
    return chosen


def _ranked(scores: Tensor, digests: Tensor, size: int) -> tuple[Tensor, Tensor, int]:
    """Rank the rows by priority sampling (Duffield, Lund and Thorup), with the copies of earlier ones last.

    Returns:
        The positions in that order, the weights with which the first `size` rows stand for the scores of all,
        and the number of distinct rows.
    """
    scores = scores.clamp_min(1e-30)
    priorities = scores / (1 - torch.rand(len(scores), dtype=torch.float64))
    order = priorities.argsort(descending=True)
    _, firsts = np.unique(digests[order].numpy(), return_index=True)
    is_copy = torch.ones(len(order), dtype=torch.bool)
    is_copy[firsts] = False
    order = torch.cat([order[~is_copy], order[is_copy]])
    threshold = float(priorities[order[size]]) if size < len(firsts) else 0.0
    return order, scores.clamp_min(threshold), len(firsts)


def _picks(pool: Pool, blocks: list[Inputs], weights: Tensor, count: int, method: str) -> Iterator[int]:
    """Positions among the rows of `blocks`, best first. They are chosen as they are read."""
    draws, shares = pool.draws(blocks)
    if pool.has_classes:
        if method == "batchbald":
            return batch_bald(draws, shares, count)
        log_probs = draws.clamp_min(torch.finfo(draws.dtype).tiny).log()
        draws = log_probs - log_probs.mean(2, keepdim=True)
    deviations = unit_deviations(draws, shares, by_output=not pool.has_classes)
    if method == "batchbald":
        return gaussian_batch_bald(deviations * pool.signal_to_noise(blocks).sqrt()[..., None], count)
    return cluster_centres(deviations.flatten(1), weights, count)
