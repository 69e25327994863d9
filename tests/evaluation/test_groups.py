import numpy as np
import pytest
from scipy.stats import binomtest

from pyrobcnn.evaluation.groups import Misses


def test_ranges_and_chances_are_the_exact_binomial_ones():
    counts = [(1, 0), (1, 1), (20, 3), (500, 60)]
    groups = np.repeat(np.arange(4), [rows for rows, _ in counts])
    missed = np.concatenate([np.arange(rows) < misses for rows, misses in counts])
    found = Misses.of(groups, missed, np.full(len(groups), 0.05))
    for code, (rows, misses) in enumerate(counts):
        assert (found.lower[code], found.upper[code]) == pytest.approx(
            binomtest(misses, rows).proportion_ci()
        )
        assert found.p_value[code] == pytest.approx(binomtest(misses, rows, 0.05, "greater").pvalue)
    assert found.too_many.tolist() == [False, False, False, True]


def test_an_honest_model_is_seldom_flagged_among_many_small_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(200), rng.integers(1, 30, 200))
    claimed = rng.uniform(0, 0.2, len(groups))
    trials = [Misses.of(groups, rng.random(len(groups)) < claimed, claimed) for _ in range(100)]
    assert np.mean([(trial.p_value < 0.05).any() for trial in trials]) > 0.9  # as one test at a time would
    assert np.mean([trial.too_many.any() for trial in trials]) < 0.05 + 2 * 0.022
