"""Tables of cases that have a time: the parts of their dates, and the rows that come later."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyrobcnn import BayesianRegressor
from pyrobcnn.estimators.tables.drift import Timeline
from pyrobcnn.likelihoods.doubt import tempered
from pyrobcnn.prediction.derived import Calendar

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.prediction.novelty.NoveltyWarning")


def sales(level, seed=0):
    """Four sales on each day, around that day's level."""
    rng = np.random.default_rng(seed)
    days = np.arange(len(level)).repeat(4)
    frame = pd.DataFrame({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    frame["x"] = rng.normal(size=len(days))
    return frame, frame["x"].to_numpy() + level[days] + 0.3 * rng.normal(size=len(days))


def fitted(frame, y, **settings):
    return BayesianRegressor(random_state=0, verbose=False, **settings).fit(frame, y)


def test_the_summary_and_the_intervals_look_forward():
    frame, y = sales(0.12 * np.random.default_rng(1).normal(size=360).cumsum())
    model = fitted(frame[:1200], y[:1200])
    summary = model.held_out_scores()
    assert summary.kind == "with the latest 'day'"
    assert summary.scores["rmse"] > 1.3 * summary.parts["from any time"].scores["rmse"]

    past = model.predict_distribution(frame[:1200])
    later = model.predict_distribution(frame[1200:])
    lower, upper = model.predict_interval(frame[1200:])
    assert past.std.median() < 0.5
    assert later.epistemic_std[-20:].mean() > later.epistemic_std[:20].mean() > past.epistemic_std.mean()
    assert ((lower <= y[1200:]) & (y[1200:] <= upper)).mean() > 0.9


def test_without_drift_later_rows_keep_their_width_and_their_weekday():
    frame, y = sales(2.0 * (np.arange(360) % 7 == 5))
    model = fitted(frame[:1200], y[:1200])
    mean, std = model.predict(frame[1200:], return_std=True)
    assert np.sqrt(np.mean((mean - y[1200:]) ** 2)) < 0.36
    assert std.mean() == pytest.approx(0.3, rel=0.25)


def test_a_time_in_numbers_can_be_named():
    frame, y = sales(np.zeros(30))
    frame["day"] = np.arange(30).repeat(4)
    assert fitted(frame, y, method="bernoulli", time="day").held_out_scores().kind == "with the latest 'day'"


def test_the_parts_of_a_date_are_those_of_the_calendar():
    times = pd.date_range("1965-03-01", "2031-01-01", freq="9973h")
    days = torch.tensor((times - pd.Timestamp(0)) / pd.Timedelta("1D"))[:, None]
    weekday, year_sin, year_cos, day_sin, day_cos = Calendar(0, True, True, True).inputs(days)
    assert ((weekday.argmax(1) + 3) % 7).tolist() == times.day_of_week.tolist()
    hours = torch.tensor(times.hour * np.pi / 12)
    torch.testing.assert_close((day_sin[:, 0], day_cos[:, 0]), (hours.sin(), hours.cos()))
    seasons = torch.tensor((times.day_of_year - 0.5) * 2 * np.pi / 365.25)
    two_days = 4 * np.pi / 365
    torch.testing.assert_close(
        (year_sin[:, 0], year_cos[:, 0]), (seasons.sin(), seasons.cos()), atol=two_days, rtol=0
    )


def test_doubt_draws_a_rare_class_towards_its_share_and_not_towards_a_half():
    logits = torch.tensor([[0.0, -6.0], [2.0, 2.0]])
    shares = torch.tensor([0.97, 0.03])
    torch.testing.assert_close(tempered(logits, shares, torch.ones(2, 1)), logits)
    torch.testing.assert_close(
        tempered(logits, shares, torch.full([2, 1], 1e6)).softmax(1), shares.expand(2, 2)
    )


def test_a_mistyped_year_does_not_move_the_end_of_the_training_data():
    times = torch.arange(100.0)
    assert Timeline("day", 0, times).end == 99
    assert Timeline("day", 0, torch.cat([times, torch.tensor([65_000.0])])).end == 99
