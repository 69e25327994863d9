"""Long tables of series: finding them, borrowing between them, their future and their totals."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from pyrobcnn import BayesianRegressor, load
from pyrobcnn.data.tables import read_training_table
from pyrobcnn.evaluation.naive import Rows, seasonal_naive
from tests.cases import assert_samples_agree


def regressor(method="auto", **options):
    return BayesianRegressor(method, random_state=0, verbose=False, **options)


def shops(count=8, months=48):
    """Shops of very different sizes, which share a season and most of their surprises."""
    rng, t = np.random.default_rng(0), np.arange(months)
    shared = 0.3 * np.sin(t * np.pi / 6) + 0.04 * rng.normal(size=months)
    sales = np.exp(3 + np.linspace(0, 5, count)[:, None] + shared + 0.02 * rng.normal(size=(count, months)))
    dates = pd.date_range("2020-01-31", periods=months, freq="ME")
    names = np.array([f"shop {code}" for code in range(count)])
    return pd.DataFrame(
        {"shop": names.repeat(months), "month": np.tile(dates, count), "sales": sales.ravel()}
    )


@pytest.fixture(scope="module")
def ragged():
    """Three years, shuffled and with gaps, in which shop 3 has only three months. Then the fourth year."""
    table = shops()
    past = table[(table.month < "2023") & ((table.shop != "shop 3") | (table.month > "2022-10"))]
    past = past.drop([5, 60, 61, 250]).sample(frac=1, random_state=0)
    return regressor().fit(past[["shop", "month"]], past.sales), table[table.month > "2023"]


def test_each_series_is_forecast_with_no_option_and_a_short_one_borrows_the_season(ragged):
    fitted, test = ragged
    assert "a season of a year" in fitted.chosen_
    assert "each of 8 series, by 'shop'" in fitted.chosen_
    lower, upper = fitted.predict_interval(test)
    errors = (fitted.predict(test) / test.sales - 1).abs().groupby(test.shop).mean()
    assert errors.drop("shop 3").max() < 0.08
    assert errors["shop 3"] < 0.15  # a flat line misses by 0.3
    assert test.sales.between(lower, upper).mean() > 0.85
    widths = ((upper - lower) / test.sales).groupby(test.shop).mean()
    assert widths["shop 3"] > 1.3 * widths.drop("shop 3").median()


def test_a_new_series_is_named_and_could_be_like_any_other(ragged):
    fitted, test = ragged
    with pytest.warns(UserWarning, match="'shop 99' was not in the training data.*new series"):
        lower, upper = fitted.predict_interval(test.assign(shop="shop 99"))
    assert test.sales.between(lower, upper).mean() > 0.95
    assert lower.min() >= 0


def test_series_that_move_together_widen_their_total_and_keep_their_own_spread(ragged):
    fitted, test = ragged
    january = test[(test.month == "2023-01-31") & (test.shop != "shop 3")]
    paths = fitted.posterior_.sample(january, 2000, seed=0)[..., 0].log()
    assert 3 < paths.sum(1).var() / paths.var(0).sum() < 7  # 1 if independent, and 5.8 for the true noise
    assert_samples_agree(fitted.posterior_, torch.tensor(fitted.posterior_.encoder.encode(january[:3])))


def test_it_is_judged_against_the_seasonal_naive_forecast_and_survives_saving(ragged, tmp_path):
    fitted, test = ragged
    held = pickle.loads(pickle.dumps(fitted)).held_out_scores()
    assert held.rows == 7 * 7 + 1
    assert held.scores["crps"] < 1.3 * held.baseline["crps"] < 50  # ignoring the series costs over 300
    fitted.save(tmp_path / "m")
    assert load(tmp_path / "m").holds_rows
    torch.testing.assert_close(
        load(tmp_path / "m").predict(test).tensors(), fitted.predict_distribution(test).tensors()
    )


def test_the_seasonal_naive_forecast_steps_over_gaps():
    past = Rows(np.array([0, 0, 0, 0, 0, 1]), np.array([0.0, 1, 2, 3, 5, 9]))
    asked = Rows(np.array([0, 0, 0, 1]), np.array([6.0, 7, 9, 10]))
    naive = seasonal_naive(past, np.array([1.0, 20, 2, 21, 22, 7]), asked, [2, 3])
    assert naive.mean.flatten().tolist() == [2, 22, 22, 7]
    assert naive.std.flatten().tolist() == pytest.approx([1, 1, 2**0.5, 7])


def test_the_future_is_a_frame_like_the_training_one(ragged):
    fitted, test = ragged
    future = fitted.future(12).sort_values(["shop", "month"], ignore_index=True)
    pd.testing.assert_frame_equal(future, test[["shop", "month"]].reset_index(drop=True))


@pytest.mark.parametrize(
    "times",
    [
        pd.period_range("2015Q1", periods=33, freq="Q"),
        pd.bdate_range("2024-01-01", periods=33),
        pd.date_range("2023-03-24 20:00", periods=33, freq="h", tz="Europe/Berlin"),
        pd.date_range("2023-10-28", periods=33, freq="D", tz="UTC"),
        pd.date_range("2023-01-02", periods=33, freq="W").strftime("%Y-%m-%d"),
        pd.RangeIndex(1950, 2016, 2),
    ],
    ids=["quarters", "working days", "a clock change", "UTC", "text", "numbers"],
)
def test_the_future_follows_the_calendar(times):
    X = pd.DataFrame({"when": times})
    fitted = regressor().fit(X[:29], np.random.default_rng(0).normal(size=29))
    pd.testing.assert_frame_equal(fitted.future(4), X[29:].reset_index(drop=True))


def test_a_key_may_be_several_columns_and_what_is_constant_in_a_series_goes_along():
    table = shops(4, 15).assign(shop=np.repeat([7, 9], 30), item=np.repeat(["a", "b", "a", "b"], 15))
    X = pl.from_pandas(table.assign(area=table.shop * 1.5).drop(columns="sales"))
    fitted = regressor().fit(
        X.filter(pl.col("month") < pd.Timestamp("2021-03")), table.sales[table.month < "2021-03"]
    )
    assert "4 series, by 'shop', 'item'" in fitted.chosen_
    assert fitted.future(1).equals(X[14::15])
    with pytest.warns(UserWarning, match="each of its keys is known"):
        regressor().fit(X[:45], table.sales[:45]).predict(X[-1:])


def test_other_inputs_count_in_each_series_and_the_future_needs_them():
    table = shops(3, 30).assign(offer=np.random.default_rng(1).random(90) < 0.3)
    X, y = table.drop(columns="sales"), table.sales * (1 + table.offer)
    past = table.month < "2022-03"
    fitted = regressor(group="shop", time="month").fit(X[past], y[past])
    assert np.abs(fitted.predict(X[~past]) / y[~past] - 1).mean() < 0.1
    with pytest.raises(ValueError, match="'offer', and needs their future values"):
        fitted.future(3)


def test_cases_that_have_dates_are_not_taken_for_series():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 600), "D")
    cases = pd.DataFrame(
        {"day": days, "customer": rng.integers(0, 60, 600), "kind": rng.choice([*"abc"], 600)}
    )
    assert not read_training_table(cases, rng.normal(size=600)).encoder.keys
    table = shops(3, 12)
    encoder = regressor("point", epochs=1).fit(table[["shop", "month"]], table.sales).posterior_.encoder
    assert [column.kind for column in encoder.columns] == ["category", "date"]


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({"group": "shop", "method": "series"}, ["shop", "noise", "more"], "needs one column of dates"),
        ({"likelihood": "student_t", "method": "series"}, ["shop", "month"], "no named likelihood"),
        ({"time": "shop"}, ["shop", "month"], "must hold dates or numbers"),
        ({"group": "store"}, ["shop", "month"], "no column 'store'"),
        ({"group": "month", "time": "month"}, ["shop", "month"], "the same column"),
    ],
)
def test_a_group_or_a_time_is_never_ignored(options, columns, message):
    table = shops(3, 14).assign(noise=np.arange(42) / 7, more=np.arange(42) % 5 / 3)
    with pytest.raises(ValueError, match=message):
        regressor(**options).fit(table[columns], table.sales)


@pytest.mark.parametrize(
    ("options", "columns", "kind"),
    [
        ({"group": "shop"}, ["shop", "noise", "more"], "whose 'shop' is new"),
        ({"time": "month"}, ["month", "noise"], "with the latest 'month'"),
        ({"group": "shop", "likelihood": "student_t"}, ["shop", "month"], "with the latest 'month'"),
    ],
)
def test_rows_that_are_no_series_are_tested_by_their_group_or_their_time(options, columns, kind):
    table = shops(3, 14).assign(noise=np.arange(42) / 7, more=np.arange(42) % 5 / 3)
    model = regressor(**{"likelihood": "gaussian", "epochs": 1} | options).fit(table[columns], table.sales)
    assert model.held_out_scores().kind == kind
