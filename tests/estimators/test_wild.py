"""Large targets: a mistake is left out, and one that the inputs or the tail explain is learned."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from pyrobcnn import BayesianRegressor
from pyrobcnn.estimators.tables.wild import wild_rows

Regressor = partial(BayesianRegressor, random_state=0, verbose=False, device="cpu", widths=[32])


def wild(x, y):
    found = wild_rows(torch.tensor(x).double(), torch.tensor(y).double()[:, None])
    return found.mistakes.nonzero()[:, 0].tolist()


def line(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    return x, 10 + x @ [1.0, 2.0] + 0.1 * rng.normal(size=rows)


TAILS = {
    "pareto": lambda rng, rows: 1 + rng.pareto(1, rows),
    "heavier pareto": lambda rng, rows: 1 + rng.pareto(0.5, rows),
    "cauchy": lambda rng, rows: rng.standard_cauchy(rows),
    "lognormal": lambda rng, rows: rng.lognormal(0, 3, rows),
    "whole": lambda rng, rows: rng.zipf(2, rows),
    "zeros": lambda rng, rows: rng.pareto(1, rows) * (rng.random(rows) < 0.5),
}


@pytest.mark.parametrize("rows", [30, 300])
@pytest.mark.parametrize("tail", TAILS)
def test_under_one_table_in_a_hundred_loses_part_of_a_long_tail(tail, rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    assert sum(bool(wild(x, TAILS[tail](rng, rows))) for _ in range(1000)) < 10


@pytest.mark.parametrize("rows", [30, 60, 2000])
def test_a_mistyped_target_is_found(rows):
    x, y = line(rows)
    y[7] *= 1000
    assert wild(x, y) == [7]


def test_several_mistakes_and_a_repeated_code_are_found():
    x, y = line(1000)
    y[[7, 300]] *= [1000, -100]
    y[500:510] = 99999
    assert wild(x, y) == [7, 300, *range(500, 510)]


def test_a_mistake_among_ratings_is_found():
    x, y = line(100)
    y = y.round() % 5 + 1
    y[7] = 444
    assert wild(x, y) == [7]


MARKS = {  # the large rows, and a column that tells them from the other rows of 500
    "one marked row": ([0], np.arange(500) == 0),
    "a rare category": ([0, 1, 2], np.arange(500) < 3),
    "part of a rare category": ([0, 1, 2], np.arange(500) < 12),
    "an extreme input": ([0], np.append(40, np.linspace(1, 10, 499))),
    "a narrow peak": ([250, 251, 252], np.arange(500)),
}


@pytest.mark.parametrize("mark", MARKS)
def test_an_input_explains_large_targets_but_not_a_mistake_beside_them(mark):
    large, column = MARKS[mark]
    x, y = line(500)
    y[large] *= 100
    assert wild(x, y) == large
    y[400] *= 1000
    assert wild(np.column_stack([x, column]), y) == [400]


def test_one_wild_target_is_named_and_does_no_harm():
    x, y = line(60)
    clean = Regressor(epochs=5).fit(np.delete(x, 17, 0), np.delete(y, 17))
    y[17] *= 1000
    with pytest.warns(UserWarning, match="in row 17.*left out"):
        np.testing.assert_array_equal(Regressor(epochs=5).fit(x, y).predict(x), clean.predict(x))


@pytest.mark.parametrize(("rows", "count", "factor"), [(12, 1, 40), (500, 8, 200)])
def test_targets_that_may_be_a_tail_of_their_own_are_named_and_kept(rows, count, factor):
    x, y = line(rows)
    y[:count] *= factor
    assert wild(x, y) == []
    with pytest.warns(UserWarning, match="in row 0.*They are kept"):
        Regressor(epochs=1, num_samples=2).fit(np.column_stack([x, np.zeros((rows, 30))]), y)  # no GPs


def test_a_rare_kind_of_claim_is_predicted():
    rng = np.random.default_rng(0)
    is_loss = np.arange(1100) < 15
    x = np.column_stack([is_loss, rng.uniform(18, 80, 1100)])
    y = np.where(is_loss, rng.normal(40_000, 2500, 1100), rng.lognormal(6, 0.4, 1100))
    regressor = Regressor(num_samples=20).fit(x, y)
    assert regressor.predict([[1, 40], [0, 40]]) == pytest.approx([40_000, 437], rel=0.2)
    (lower,), (upper,) = regressor.predict_interval([[1, 40]], 0.8)
    assert 20_000 < lower < 40_000 < upper < 60_000


def test_a_marked_peak_in_a_series_is_forecast():
    days = pd.date_range("2021-01-01", periods=122)
    x = pd.DataFrame({"day": days, "sale": np.isin(np.arange(122), [30, 95, 121]).astype(int)})
    y = np.random.default_rng(0).normal(100, 3, 122) + 500 * x["sale"]
    regressor = Regressor().fit(x[:120], y[:120])
    assert regressor.predict(x[120:]) == pytest.approx([100, 600], rel=0.2)
    lower, upper = regressor.predict_interval(x[120:])
    assert 500 < lower[1] < 600 < upper[1] < 700
