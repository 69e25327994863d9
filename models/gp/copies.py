"""Copies of a row, which a GP would take as proof that there is no noise."""

import torch
from torch import Tensor


def without_copies(x: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The rows to learn hyperparameters from. Copies count once, and so does a row of weight above 1.

    But where the targets take few values, and rows with equal inputs differ in them, equal rows arise by
    chance. They are then real observations, and all stay.

    Args:
        x: The inputs, [N, Q].
        y: The targets, [N, D].
        weights: How many times each row counts, [N].

    Returns:
        The positions of those rows, in order, and their weights if the given rows have any.
    """
    positions = torch.arange(len(x))
    distinct, kinds = torch.cat([x, y], 1).detach().cpu().unique(dim=0, return_inverse=True)
    has_replicates = len(distinct[:, : x.shape[1]].unique(dim=0)) < len(distinct)
    has_few_targets = 2 * len(distinct[:, x.shape[1] :].unique(dim=0)) <= len(distinct)
    if has_replicates and has_few_targets:
        return positions, weights
    firsts = (
        positions.new_full([len(distinct)], len(x)).scatter_reduce(0, kinds, positions, "amin").sort().values
    )
    if weights is None:
        return firsts, None
    totals = weights.new_zeros(len(distinct)).index_add(0, kinds.to(weights.device), weights)
    return firsts, totals[kinds[firsts]].clamp_max(1)
