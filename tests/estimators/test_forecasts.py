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
    assert fitted.held_out_scores().baseline["rmse"] > 10  # it does not know the level of the latest rows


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
