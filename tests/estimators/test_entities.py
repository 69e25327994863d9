"""Tables whose rows share an entity, such as a customer: what is known of it, and what a new one costs."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

from pyrobcnn import BayesianClassifier, BayesianRegressor, load
from pyrobcnn.prediction.novelty import NoveltyWarning

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*was not in the training data"),
    pytest.mark.filterwarnings("ignore::pyrobcnn.prediction.novelty.NoveltyWarning"),
]

EFFECT = 2.0
NOISE = 0.5


def orders(customers, rows_each, seed):
    """Age says nothing of a customer's effect, but a network could tell the customer by it."""
    effects, ages = np.random.default_rng(0).normal(size=(2, 2000))
    rng = np.random.default_rng(seed)
    who = np.repeat(customers, rows_each)
    x = rng.normal(size=len(who))
    frame = pd.DataFrame({"customer": [f"c{number}" for number in who], "age": ages[who], "x": x})
    return frame, x + EFFECT * effects[who] + NOISE * rng.normal(size=len(who))


def assert_covers(model, frame, y, num_independent):
    lower, upper = model.predict_interval(frame, 0.9)
    coverage = ((lower <= y) & (y <= upper)).mean()
    assert coverage == pytest.approx(0.9, abs=3 * math.sqrt(0.9 * 0.1 / num_independent))


KNOWN = orders(np.arange(200), 2, seed=2)
NEW = orders(np.arange(1000, 1600), 1, seed=3)


@pytest.fixture(scope="module")
def model():
    return BayesianRegressor(random_state=0, verbose=False).fit(*orders(np.arange(200), 6, seed=1))


def test_known_and_new_customers_are_both_covered_with_no_option(model):
    assert_covers(model, *KNOWN, num_independent=300)
    assert_covers(model, *NEW, num_independent=100)


def test_a_known_customer_is_predicted_nearly_as_well_as_its_rows_allow(model):
    frame, y = KNOWN
    least = NOISE * math.sqrt(1 + 1 / 6)
    assert np.sqrt(np.mean((model.predict(frame) - y) ** 2)) < 1.2 * least


def test_a_new_customer_is_doubted_flagged_and_counted(model):
    known = model.predict_distribution(KNOWN[0])
    with pytest.warns(NoveltyWarning), pytest.warns(UserWarning, match="in 600 of the 600 rows"):
        new = model.predict_distribution(NEW[0])
    assert new.epistemic_std.median() == pytest.approx(EFFECT, rel=0.25)
    assert known.epistemic_std.median() < NOISE
    assert (new.novelty > 1).all()
    assert (known.novelty > 1).double().mean() < 0.15


def test_the_summary_has_the_figures_of_known_and_of_new_customers(model):
    parts = model.held_out_scores().parts
    assert parts["whose 'customer' is known"].scores["rmse"] == pytest.approx(NOISE, rel=0.3)
    assert parts["whose 'customer' is new"].scores["rmse"] == pytest.approx(
        math.hypot(EFFECT, NOISE), rel=0.2
    )


def test_the_rows_of_a_new_customer_share_one_effect_in_each_draw(model):
    frame, _ = orders(np.array([1000, 1001]), 2, seed=4)
    prediction = model.predict_distribution(frame)
    draws = model.posterior_.sample(frame, 2000, seed=0)[..., 0]
    means = model.posterior_.sample(frame, 2000, seed=0, noise=False)[..., 0]
    correlations = draws.T.corrcoef()
    assert correlations[0, 1] == pytest.approx(EFFECT**2 / (EFFECT**2 + NOISE**2), abs=0.06)
    assert correlations[0, 2].abs() < 0.1
    within = 4 / math.sqrt(2 * 2000)
    torch.testing.assert_close(draws.std(0), prediction.std[:, 0], rtol=within, atol=0)
    torch.testing.assert_close(means.std(0), prediction.epistemic_std[:, 0], rtol=within, atol=0)


def test_the_saved_model_predicts_alike(model, tmp_path):
    frame = pd.concat([KNOWN[0][:5], NEW[0][:5]])
    model.save(tmp_path / "model")
    before = model.predict_distribution(frame)
    after = load(tmp_path / "model").predict(frame)
    for name in ("mean", "std", "epistemic_std", "novelty"):
        torch.testing.assert_close(getattr(after, name), getattr(before, name))


@pytest.mark.parametrize("method", ["bernoulli", "exact"])
def test_a_named_method_covers_new_customers_too(method):
    model = BayesianRegressor(method, group="customer", random_state=0, verbose=False)
    assert_covers(model.fit(*orders(np.arange(100), 3, seed=1)), *NEW, num_independent=20)


def test_a_classifier_reports_on_new_groups_and_is_less_sure_of_them():
    frame, y = orders(np.arange(100), 8, seed=1)
    model = BayesianClassifier(group="customer", random_state=0, verbose=False).fit(frame, y > 0)
    summary = model.held_out_scores()
    errors = (model.predict(NEW[0]) != (NEW[1] > 0)).mean()
    assert summary.kind == "whose 'customer' is new"
    assert summary.scores["error"] == pytest.approx(errors, abs=3 * math.sqrt(0.25 / 200))
    assert model.log_likelihood(NEW[0], NEW[1] > 0) > math.log(0.5)
    known = model.predict_distribution(frame)
    assert model.predict_distribution(NEW[0]).mutual_information.mean() > 2 * known.mutual_information.mean()


def test_frequent_levels_get_slopes_of_their_own():
    rng = np.random.default_rng(0)
    slopes = rng.normal(size=40)
    shop = rng.integers(40, size=2500)
    frame = pd.DataFrame({"shop": [f"s{number}" for number in shop], "x": rng.normal(size=2500)})
    y = slopes[shop] * frame["x"].to_numpy() + 0.2 * rng.normal(size=2500)
    model = BayesianRegressor(random_state=0, verbose=False).fit(frame[:2000], y[:2000])
    assert np.sqrt(np.mean((model.predict(frame[2000:]) - y[2000:]) ** 2)) < 0.3


@pytest.mark.parametrize(("likelihood", "scale"), [("auto", 3.0), ("poisson", 0.7)])
def test_a_new_value_among_a_few_categories_spreads_as_widely_as_the_known_ones(likelihood, scale):
    rng = np.random.default_rng(0)
    effects = scale * np.linspace(-1.5, 1.5, 6)
    city = rng.integers(6, size=1100)
    frame = pd.DataFrame({"city": [f"c{number}" for number in city], "x": rng.normal(size=1100)})
    y = rng.poisson(30 * np.exp(effects[city])) if likelihood == "poisson" else rng.normal(effects[city], 0.3)
    model = BayesianRegressor(likelihood=likelihood, random_state=0, verbose=False).fit(frame, y)
    known = model.predict_distribution(frame[:100])
    new = model.predict_distribution(frame[:100].assign(city="elsewhere"))
    assert 0.7 < new.epistemic_std.median() / y.std() < 2
    assert known.epistemic_std.median() < 0.1 * y.std()
    assert (new.novelty > 1).all()


def test_customers_whose_id_was_dropped_are_still_held_out_whole():
    def anonymous(frame, y):
        return frame.assign(customer=frame["customer"].str[1:].astype(int) * 7919 % 101 / 3), y

    frame, y = anonymous(*orders(np.arange(40), 8, seed=1))
    model = BayesianRegressor(random_state=0, verbose=False).fit(
        frame.rename(columns={"customer": "weight"}), y
    )
    frame, y = anonymous(*NEW)
    assert model.held_out_scores().kind.startswith("with a new pair")
    assert_covers(model, frame.rename(columns={"customer": "weight"}), y, num_independent=40)


def test_three_groups_give_sane_figures():
    frame, y = orders(np.array([0, 2, 4]), 80, seed=1)
    model = BayesianRegressor(group="customer", random_state=0, verbose=False).fit(
        frame.assign(age=np.arange(240) % 7), y
    )
    known, new = (part.scores["rmse"] for part in model.held_out_scores().parts.values())
    assert known < new < 2 * y.std()
