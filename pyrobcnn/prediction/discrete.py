"""The discrete columns of a table, such as flags and constants, and the values that each one takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MOST_VALUES = 12
_MOST_LONE = 0.01  # of the rows, that have a value of their own. It estimates the chance of a new one
_RARE = 0.05  # of the rows, below which a value is rare
_ALL_RARE = 0.25  # of the rows, that the rare values may hold between them
_MOST_RARE = 2  # values in a row, beyond which their meeting is itself novel
_SAME = 1e-3  # of the least gap between a column's values
_ROUNDING = 1e-12  # of a value


class Discrete(NamedTuple):
    """The values that the training rows take in each of C discrete columns, padded to L with repeats.

    Attributes:
        columns: The positions of those columns, [C].
        values: The values, [L, C].
        is_rare: Whether few rows have each, [L, C].
        tolerance: How near a value must be to count as the same, [C].
    """

    columns: Tensor
    values: Tensor
    is_rare: Tensor
    tolerance: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Discrete | None":
        """Find the discrete columns of [N, F], in float64. Gives None if there are none."""
        ordered = features.sort(0).values
        is_new = ordered.diff(dim=0) > _ROUNDING * ordered[1:].abs()
        found: dict[int, tuple[Tensor, Tensor]] = {}
        for column in (is_new.sum(0) < _MOST_VALUES).nonzero()[:, 0].tolist():
            starts = torch.cat([torch.tensor([0]), 1 + is_new[:, column].nonzero()[:, 0]])
            counts = starts.diff(append=torch.tensor([len(features)]))
            if len(counts) <= 2 or (counts == 1).sum() <= _MOST_LONE * len(features):
                found[column] = (ordered[starts, column], counts)
        if not found:
            return None

        rare_below = _rare_below(torch.cat([counts for _, counts in found.values()]), len(features))
        length = max(2, *(len(values) for values, _ in found.values()))
        padded = []
        is_rare = []
        tolerance = []
        for values, counts in found.values():
            turns = torch.arange(length) % len(values)
            is_rare.append(counts[turns] < rare_below)
            if len(values) == 1:
                padded.append(_in_either_precision(values[0])[torch.arange(length) % 2])
                tolerance.append(_ROUNDING * values[0].abs())
            else:
                padded.append(values[turns])
                tolerance.append(_SAME * values.diff().min())
        return cls(
            torch.tensor([*found]), torch.stack(padded, 1), torch.stack(is_rare, 1), torch.stack(tolerance)
        )

    def among(self, features: Tensor) -> "Discrete":
        """Only the values that these rows, [N, F], take. The others become NaN, which nothing matches."""
        cells = features[:, self.columns]
        is_taken = torch.stack([((cells - value).abs() <= self.tolerance).any(0) for value in self.values])
        return self._replace(values=self.values.masked_fill(~is_taken, torch.nan))

    def look_up(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Compare rows, [N, F], with these values.

        Returns:
            For each row, how many of its values are unseen, and whether one or two are rare. Each is [N].
        """
        columns, values, is_rare, tolerance = (part.to(features.device) for part in self)
        cells = features.index_select(1, columns)
        is_seen = torch.zeros_like(cells, dtype=torch.bool)
        has_rare = torch.zeros_like(cells, dtype=torch.bool)
        for value, value_is_rare in zip(values, is_rare, strict=True):
            matches = (cells - value).abs() <= tolerance
            is_seen = is_seen | matches
            has_rare = has_rare | (matches & value_is_rare)
        num_unseen = (~is_seen).to(features).sum(1)
        num_rare = has_rare.to(features).sum(1)
        return num_unseen, (num_rare > 0) & (num_rare <= _MOST_RARE)


def _rare_below(counts: Tensor, num_rows: int) -> float:
    """The number of rows below which a value is rare. Where most rows have a scarce value, that is usual."""
    ordered = counts.sort().values
    too_many = ordered[ordered.cumsum(0) > _ALL_RARE * num_rows]
    return min(_RARE * num_rows, float(too_many[0]))


def _in_either_precision(value: Tensor) -> Tensor:
    """A constant, and what it becomes if a user moves between float32 and float64, [2].

    Such a column has no spread from which to take a tolerance.
    """
    with np.errstate(over="ignore"):
        single = np.float32(value.item())
    other = float(str(single)) if float(single) == value.item() else float(single)
    return value.new_tensor([value.item(), other])
