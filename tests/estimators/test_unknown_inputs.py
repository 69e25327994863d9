"""An empty cell is an unknown input, which widens the prediction."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyrobcnn import BayesianClassifier, BayesianRegressor, load
from pyrobcnn.cli.main import main
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.prediction.imputation import Imputer
from tests.cases import assert_covers

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")


def houses(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"city": rng.choice(["a", "b", "c"], rows), "area": rng.uniform(30, 200, rows)})
    return table, table.area * table.city.map({"a": 5, "b": 7, "c": 9}) + 20 * rng.normal(size=rows)


def fitted(method, table, y):
    epochs = 2 if method in ("exact", "vssgp") else None
    return BayesianRegressor(method, epochs=epochs, random_state=0, verbose=False).fit(table, y)


@pytest.fixture(scope="module")
def exact():
    return fitted("exact", *houses(150, 0))


@pytest.mark.parametrize(
    ("method", "empty_in_training"), [("auto", 0), ("exact", 2), ("vssgp", 0), ("bernoulli", 10)]
)
def test_intervals_hold_where_the_main_input_is_empty(method, empty_in_training):
    table, y = houses(150, 0)
    table.loc[: empty_in_training - 1, "area"] = np.nan
    new, truth = houses(200, 1)
    lower, upper = fitted(method, table, y).predict_interval(new.assign(area=np.nan), 0.9)
    assert_covers((lower <= truth) & (truth <= upper), 0.9, training_rows=150)


def test_calibration_leaves_the_spread_between_imputations_alone():
    table, y = houses(150, 0)
    model = BayesianRegressor(likelihood="gaussian", epochs=60, random_state=0, verbose=False).fit(table, y)
    asked = table[:3].assign(area=np.nan)
    _, usual = model.predict(asked, return_std=True)
    model.posterior_.calibration /= 2
    np.testing.assert_allclose(model.predict(asked, return_std=True)[1], usual, rtol=0.05)


def test_an_empty_category_mixes_the_categories(exact):
    asked = pd.DataFrame({"city": ["a", "b", "c", None], "area": 100.0})
    mean, std = exact.predict(asked, return_std=True)
    shares = houses(150, 0)[0].city.value_counts(normalize=True).sort_index().to_numpy()
    expected = shares @ mean[:3]
    assert mean[3] == pytest.approx(expected, rel=0.03)
    assert std[3] == pytest.approx(np.sqrt(shares @ (std[:3] ** 2 + (mean[:3] - expected) ** 2)), rel=0.1)


def test_a_rows_answer_does_not_depend_on_its_neighbours_or_on_saving(exact, tmp_path):
    table, _ = houses(6, 2)
    table.loc[[1, 4], "area"] = np.nan
    together = exact.predict_interval(table)
    alone = np.hstack([exact.predict_interval(table[row : row + 1]) for row in range(6)])
    np.testing.assert_allclose(together, alone, rtol=1e-5)
    exact.save(tmp_path / "m")
    np.testing.assert_allclose(torch.cat(load(tmp_path / "m").predict_interval(table), 1).T, together)
    samples = exact.posterior_.predict(table, 64, seed=0, return_samples=True).samples
    assert ((samples.std(0)[:, 0] > 100) == torch.tensor(table.area.isna().to_numpy())).all()


def test_calibration_takes_rows_with_empty_cells():
    regressor = fitted("exact", *houses(60, 0))
    new, truth = houses(100, 1)
    new.loc[:50, "area"] = np.nan
    assert 0.6 < regressor.posterior_.calibrate(new, truth.to_numpy()).calibration < 1.6


def test_a_classifier_is_unsure_where_the_deciding_input_is_empty():
    table, _ = houses(150, 0)
    classifier = BayesianClassifier("bernoulli", random_state=0, verbose=False).fit(table, table.area > 80)
    prediction = classifier.predict_distribution(pd.DataFrame({"city": "a", "area": [120, np.nan]}))
    assert prediction.probs[0, 1] > 0.9
    assert prediction.probs[1, 1] == pytest.approx((table.area > 80).mean(), abs=0.1)
    assert prediction.mutual_information[1] > 0.3


def test_imputations_follow_the_conditional_gaussian():
    covariance = torch.tensor([[1, 0.8, 0.6], [0.8, 1, 0.7], [0.6, 0.7, 1]]).double()
    x = torch.randn(20_000, 3).double() @ torch.linalg.cholesky(covariance).T
    imputer = Imputer.of(TableEncoder.of_array(x.numpy()), x)
    drawn = imputer.imputations(torch.tensor([[1.0, torch.nan, torch.nan]]).double())
    shrunk = 0.95 * covariance + 0.05 * torch.eye(3)
    expected = shrunk[1:, 1:] - shrunk[1:, :1] @ shrunk[:1, 1:]
    assert (drawn[:, 0] == 1).all()
    torch.testing.assert_close(drawn[:, 1:].mean(0), shrunk[1:, 0], rtol=0, atol=0.05)
    ratios = drawn[:, 1:].var(0) / expected.diag()
    assert ((ratios > 0.95) & (ratios < 1.2)).all()  # rounding to the quantiles errs wide
    correlation = expected[0, 1] / expected.diag().prod().sqrt()
    assert abs(drawn[:, 1:].T.corrcoef()[0, 1] - correlation) < 2 / len(drawn) ** 0.5


def monthly():
    months = pd.date_range("2018-01-01", periods=48, freq="MS")
    sales = 100 + 5 * np.arange(48) + np.random.default_rng(0).normal(size=48)
    return pd.DataFrame({"month": months, "sales": sales})


@pytest.mark.parametrize("numbered", [False, True])
def test_a_series_with_an_empty_date_is_still_forecast(numbered):
    table = monthly().assign(month=np.arange(48.0)) if numbered else monthly()
    past = table[:36].copy()
    past.loc[[5, 9], "month"] = None
    with pytest.warns(UserWarning, match="no date: 2 of 36 rows, first row 5"):
        regressor = fitted("auto", past[["month"]], past.sales)
    np.testing.assert_allclose(regressor.predict(table[36:]), table.sales[36:], atol=5)
    with pytest.raises(ValueError, match=r"row 5.*a forecast needs its time"):
        regressor.predict(past)


def test_the_commands_count_undated_rows_and_refuse_to_forecast_one(tmp_path, capsys):
    table = monthly()
    table.loc[5, "month"] = None
    table.to_csv(data := tmp_path / "sales.csv", index=False)
    assert main(["fit", str(data), "--out", str(tmp_path / "m")]) == 0
    said = capsys.readouterr().err
    assert "no date: 1 of 48 rows, first line 7" in said
    assert "a GP of a trend" in said
    assert "holds them" in said
    assert main(["predict", str(tmp_path / "m"), str(data)]) == 1
    assert "line 7" in capsys.readouterr().err
