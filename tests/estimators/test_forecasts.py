"""What the defaults make of a series."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyrobcnn import BayesianRegressor, NoveltyWarning, load
from pyrobcnn.evaluation import scores


def regressor(method="auto", **options):
    return BayesianRegressor(method, random_state=0, verbose=False, **options)


def monthly(count=96):
    """Growth with a season that grows too."""
    t, rng = np.arange(count), np.random.default_rng(0)
    y = 100 * np.exp(0.02 * t + 0.3 * np.sin(t * np.pi / 6) + 0.03 * rng.normal(size=count))
    return pd.DataFrame({"month": pd.date_range("2000-01-01", periods=count, freq="MS")}), y


@pytest.mark.parametrize("form", ["dates", "gaps", "years", "shuffled text"])
def test_it_finds_the_season_takes_logs_and_widens(form, tmp_path):
    X, y = monthly()
    rows = np.random.default_rng(0).permutation(72)[: 52 if form == "gaps" else 72]
    if form == "years":
        X = (2000 + np.arange(96)[:, None] / 12).round(3)
    elif form == "shuffled text":
        X = X.astype(str)
    fitted = regressor().fit(X[rows] if form == "years" else X.iloc[rows], y[rows])
    assert f"a season of {'1' if form == 'years' else 'a year'}, for its logarithm" in fitted.chosen_
    prediction = fitted.predict_distribution(X[72:])
    assert np.abs(prediction.mean[:, 0].numpy() / y[72:] - 1).mean() < 0.06
    assert scores.coverage(prediction, y[72:]) > 0.85
    assert (relative := prediction.std / prediction.mean)[-1] > relative[0]
    fitted.save(tmp_path / "m")
    torch.testing.assert_close(load(tmp_path / "m").predict(X[72:]).tensors(), prediction.tensors())


def test_it_is_validated_on_the_latest_rows_without_having_seen_them():
    X, y = monthly(60)
    y[-12:] *= 2
    held = regressor().fit(X[::-1], y[::-1]).held_out_scores()
    assert (held.rows, held.scores["coverage"]) == (12, 0)


def test_an_additive_series_that_crosses_zero_is_left_as_it_is():
    t = np.arange(80)
    fitted = regressor().fit(t[:, None], 10 - 0.3 * t + np.random.default_rng(0).normal(size=80))
    assert fitted.chosen_ == "a GP of a trend with no season, for the target."
    assert fitted.predict([[100]]) == pytest.approx(-20, abs=2)
    assert (
        1.5 < fitted.held_out_scores().baseline["rmse"] < 5
    )  # it repeats the last value, 16 steps of 0.3 back


def test_other_columns_count_and_only_they_can_be_novel():
    rng, days = np.random.default_rng(0), np.cumsum(np.random.default_rng(1).integers(1, 3, 150))
    X = pd.DataFrame({"offer": rng.choice(["yes", "no"], 150), "heat": rng.normal(size=150)})
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    y = 0.1 * days + 3 * (days % 7 == 5) + 4 * (X.offer == "yes") + X.heat + 0.2 * rng.normal(size=150)
    fitted = regressor(epochs=20).fit(X[:120], y[:120])
    assert "a week" in fitted.chosen_
    assert scores.rmse(fitted.predict_distribution(X[120:]), y[120:]) < 0.4
    with pytest.warns(NoveltyWarning):
        fitted.predict(X[120:].assign(heat=9))


@pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")
def test_a_table_whose_other_columns_matter_in_other_ways_keeps_the_tables_model():
    X = pd.DataFrame(
        {"day": pd.date_range("2024-01-01", periods=150), "x": np.random.default_rng(0).normal(size=150)}
    )
    assert "it beat a model of trend" in regressor(epochs=20).fit(X, X.x**2 - 1).chosen_


def test_rows_that_are_no_series_are_not_taken_for_one():
    x = np.random.default_rng(0).random((30, 1))
    for X in (x, (5 * x).round(), np.column_stack([np.arange(30), x])):
        with pytest.raises(ValueError, match="evenly spaced"):
            regressor("series").fit(X, x[:, 0])
    with pytest.raises(ValueError, match="12 different times"):
        regressor("series").fit(*monthly(8))


@pytest.mark.filterwarnings("ignore:The target has one value")
@pytest.mark.parametrize(
    "y",
    [
        np.full(40, 3.5),
        np.arange(40.0),
        np.arange(40) % 2,
        np.random.default_rng(0).poisson(0.4, 40),
        1e12 + np.arange(40) % 4,
    ],
    ids=["constant", "line", "alternating", "counts", "large"],
)
def test_degenerate_series_get_intervals_that_hold_them(y):
    t = np.arange(40)[:, None]
    lower, upper = regressor().fit(t[:34], y[:34]).predict_interval(t[34:], 0.99)
    assert ((lower <= y[34:]) & (y[34:] <= upper)).all()
    assert (lower >= 0).all()
    assert (upper - lower < 5).all()


def days(count, start="2024-03-01", freq="D"):
    return pd.DataFrame({"day": pd.date_range(start, periods=count, freq=freq)})


@pytest.mark.parametrize("at", [30, 37])
def test_a_jump_is_no_trend(at):
    y = 50 + 100 * (np.arange(40) >= at) + np.random.default_rng(0).normal(size=40)
    fitted = regressor().fit(days(40), y)
    assert f"one level shift, at row {at}" in fitted.chosen_
    lower, upper = fitted.predict_interval(fitted.future(14))
    assert 135 < lower.min() < 150 < upper.max() < 165


def test_a_jump_in_the_last_row_may_or_may_not_last():
    y = 50 + 100 * (np.arange(40) == 39) + np.random.default_rng(0).normal(size=40)
    lower, upper = regressor().fit(days(40), y).predict_interval(days(41)[40:])
    assert 40 < lower[0] < 50 < 149 < upper[0] < 160


@pytest.mark.parametrize("bad", [[62], [20, 21, 22]])
def test_bad_readings_do_not_widen_the_intervals(bad):
    X = days(96, freq="h")
    clean = 1000 + 400 * np.sin(np.arange(96) * np.pi / 12) + 30 * np.random.default_rng(0).normal(size=96)
    y = np.where(np.isin(np.arange(96), bad), 6000, clean)
    lower, upper = regressor().fit(X[:72], y[:72]).predict_interval(X[72:])
    assert (upper - lower).mean() < 2.5 * 2 * 1.96 * 30
    assert ((lower < clean[72:]) & (clean[72:] < upper)).mean() > 0.8


def test_outliers_that_keep_coming_are_expected():
    rng = np.random.default_rng(0)
    y = rng.normal(size=200) + 30 * rng.choice([-1, 0, 1], 200, p=[0.04, 0.92, 0.04])
    prediction = regressor().fit(days(200), y).predict_distribution(days(205)[200:])
    assert (prediction.quantile(0.9) < 3).all()
    assert (prediction.quantile(0.995) > 15).all()


@pytest.mark.parametrize("form", ["typed", "text", "asked in UTC"])
def test_a_daily_peak_follows_the_local_clock(form):
    hours = pd.date_range("2023-03-21", "2023-03-27 23:00", freq="h", tz="Europe/Berlin")
    y = (
        100
        + 50 * np.exp(-((hours.hour.to_numpy() - 18) ** 2) / 4)
        + np.random.default_rng(0).normal(size=167)
    )
    X = pd.DataFrame({"hour": hours.astype(str) if form == "text" else hours})
    asked = pd.DataFrame({"hour": hours.tz_convert("UTC")}) if form == "asked in UTC" else X
    fitted = regressor().fit(X[:120], y[:120])
    assert fitted.predict(asked[-24:]).argmax() == 18
    if form == "text":
        with pytest.warns(UserWarning, match="another zone than the training data"):
            fitted.predict(pd.DataFrame({"hour": ["2023-03-27 16:00Z"]}))


def test_a_pattern_of_the_calendars_months_is_sharp():
    X = days(430, "2023-01-01")
    truth = 100 + 40 * X.day.dt.is_month_end + 20 * (X.day.dt.day == 15)
    fitted = regressor().fit(X[:365], truth[:365] + np.random.default_rng(0).normal(size=365))
    assert np.abs(fitted.predict(X[365:]) - truth[365:]).max() < 2


@pytest.mark.parametrize("likelihood", ["auto", "poisson"])
def test_counts_that_are_mostly_zero_keep_their_season(likelihood):
    X = days(96, freq="MS")
    is_summer = X.day.dt.month.isin([6, 7, 8]).to_numpy()
    y = np.random.default_rng(0).poisson(np.where(is_summer, 9, 0.1))
    fitted = regressor(likelihood=likelihood).fit(X[:84], y[:84])
    mean = fitted.predict(X[84:])
    assert mean[~is_summer[84:]].mean() < 0.3
    assert mean[is_summer[84:]].mean() == pytest.approx(9, rel=0.25)
    paths = fitted.posterior_.sample(X[84:], 200)
    assert ((paths >= 0) & (paths == paths.round())).all()
    with pytest.raises(ValueError, match=r"whole numbers from 0, but row 0 has 0\.5"):
        regressor(likelihood="poisson").fit(X, y + 0.5)


def test_a_monthly_total_follows_its_working_days():
    X = days(60, "2019-01-01", "MS")
    months = X.day.to_numpy().astype("datetime64[M]")
    truth = 10 * np.busday_count(months.astype("datetime64[D]"), (months + 1).astype("datetime64[D]"))
    fitted = regressor().fit(X[:48], truth[:48] + np.random.default_rng(0).normal(size=48))
    assert "working days" in fitted.chosen_
    assert scores.rmse(fitted.predict_distribution(X[48:]), truth[48:]) < 4  # the season alone leaves 9
