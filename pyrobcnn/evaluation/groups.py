"""Whether a model misses more often than it claims to, within each of G groups of rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats


class Misses(NamedTuple):
    """How often each group's intervals miss their target, or its labels are wrong. Each field is [G].

    Attributes:
        claimed: The share of its rows that the model expects to miss.
        lower: The least share that its rows leave plausible: the end of a 95% Clopper–Pearson interval.
        upper: The greatest.
        p_value: The chance of as many misses, if the claim were true.
        too_many: Whether that chance is too small, at a false discovery rate of 5% among all the groups.
    """

    claimed: NDArray
    lower: NDArray
    upper: NDArray
    p_value: NDArray
    too_many: NDArray

    @classmethod
    def of(cls, groups: NDArray, missed: NDArray, claimed: NDArray) -> "Misses":
        """Count and test the misses, taking the rows for independent.

        Where the claims differ between rows, the count varies less than a binomial's. So the test errs on
        the side of the model.

        Args:
            groups: Each row's group, [N], with every number from 0 to G − 1 among them.
            missed: Whether the model missed each row, [N].
            claimed: The probability that it gave to missing each, [N].
        """
        rows = np.bincount(groups)
        misses = np.bincount(groups, missed)
        hits = rows - misses
        rate = (np.bincount(groups, claimed) / rows).clip(0, 1)
        lower = np.where(misses > 0, stats.beta.ppf(0.025, misses, hits + 1), 0)
        upper = np.where(hits > 0, stats.beta.ppf(0.975, misses + 1, hits), 1)
        p_value = stats.binom.sf(misses - 1, rows, rate)
        return cls(rate, lower, upper, p_value, stats.false_discovery_control(p_value) <= 0.05)
