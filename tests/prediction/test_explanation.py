import itertools
import math
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch.utils.data import TensorDataset

from pyrobcnn import BayesianClassifier, BayesianRegressor, Ensemble, Posterior, RegressionPrediction, load
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.prediction import explanation
from pyrobcnn.prediction.explanation import Explainer
from pyrobcnn.prediction.raw import TakesRaw
from tests.cases import regressor

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")

TOWNS = {"Bonn": -40.0, "Köln": 0.0, "Ulm": 40.0}


class Known(TakesRaw):
    """A model whose mean is a given function, and whose spread grows with its last input."""

    imputer = None
    familiar = None

    def __init__(self, function, width):
        self.function = function
        self.encoder = TableEncoder.of_array(np.zeros((1, width)))

    def predict(self, x, num_samples=None, **_):
        return RegressionPrediction.from_moments(self.function(x), 1 + x[:, -1].abs())


def shapley(function, row, background):
    """From the definition, over every order of the columns and every background row."""
    values = torch.zeros_like(row)
    for order in itertools.permutations(range(len(row))):
        mixed = background.clone()
        for column in order:
            before = function(mixed).mean()
            mixed[:, column] = row[column]
            values[column] += function(mixed).mean() - before
    return values / math.factorial(len(row))


def explained(function, seed):
    generator = torch.Generator().manual_seed(seed)
    x, background = torch.randn(36, 5, dtype=torch.float64, generator=generator).split([4, 32])
    model = Known(function, 5)
    found = Explainer(model, background).explain(x, model.predict(x))
    return found, torch.stack([shapley(function, row, background) for row in x]), x, background


@pytest.mark.parametrize("seed", range(2))
def test_shares_are_exact_where_columns_interact_in_pairs(seed):
    found, exact, x, background = explained(
        lambda x: x[:, 0].exp() * x[:, 1] + (x[:, 1] - x[:, 2]).abs(), seed
    )
    torch.testing.assert_close(found.shares[..., 0], exact)
    torch.testing.assert_close(found.width_shares[:, 4, 0], x[:, 4].abs() - background[:, 4].abs().mean())
    assert found.shares[:, 3:].abs().max() < 1e-12
    assert found.width_shares[:, :4].abs().max() < 1e-12


def test_shares_are_close_where_they_all_interact():
    found, exact, _, _ = explained(lambda x: (x[:, :4].sum(1) - 1).sigmoid(), 0)
    assert (found.shares[..., 0] - exact).abs().max() < 0.1 * exact.square().mean().sqrt()


def houses(count, seed):
    """A table, each column's true term, and their noisy sum. The noise grows with the age."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": rng.uniform(40, 200, count),
            "age": rng.uniform(0, 3, count),
            "town": rng.choice([*TOWNS], count),
            "useless": rng.normal(size=count),
            "pool": np.where(rng.random(count) < 0.8, np.nan, rng.normal(size=count)),
        },
        index=1000 + np.arange(count),
    )
    terms = pd.DataFrame(
        {
            "area": frame.area - 120,
            "age": 15 * (frame.age**2 - 3),
            "town": frame.town.map(TOWNS),
            "useless": 0.0,
            "pool": 60 * (frame.pool.notna() - 0.2),
        }
    )
    return frame, terms, 5000 + terms.sum(axis=1) + (1 + 5 * frame.age) * rng.normal(size=count)


NEW, TERMS, _ = houses(24, 1)


@pytest.fixture(scope="module")
def fitted():
    frame, _, y = houses(1100, 0)
    return BayesianRegressor(widths=(32, 32), epochs=60, random_state=0, verbose=False).fit(frame, y)


@pytest.fixture(scope="module")
def shares(fitted):
    return fitted.explain(NEW)


def test_an_additive_function_s_terms_are_found_and_a_useless_column_gets_next_to_nothing(fitted, shares):
    assert [*shares.columns] == [*NEW.columns, "base"]
    assert shares.index.equals(NEW.index)
    np.testing.assert_allclose(shares.sum(axis=1), fitted.predict(NEW), rtol=1e-12)
    np.testing.assert_allclose(shares.base, 5000, atol=5)
    errors = ((shares[TERMS.columns] - TERMS) ** 2).mean() ** 0.5
    assert (errors < 5).all()  # beside terms whose spreads are 24 to 46
    assert errors.useless < 1


def test_a_loaded_model_gives_the_same_shares_whatever_the_other_rows(fitted, shares, tmp_path, monkeypatch):
    fitted.save(tmp_path / "m")
    posterior = load(tmp_path / "m")
    monkeypatch.setattr(explanation, "_HELD_VALUES", 600)
    found = posterior.explain(NEW[5:1:-1])
    assert found.columns == [*NEW.columns]
    np.testing.assert_allclose(found.shares[..., 0], shares.to_numpy()[5:1:-1, :-1], atol=1e-3)
    assert found.prediction.novelty is not None
    assert posterior.imputer is not None


def test_the_width_goes_to_the_noisy_column_and_to_an_empty_cell(fitted):
    rows = pd.concat([NEW, NEW[:4].assign(area=np.nan, useless=np.nan)])
    with warnings.catch_warnings(action="ignore"):
        found = fitted.posterior_.explain(rows)
    torch.testing.assert_close(found.base + found.shares.sum(1), found.prediction.mean.double())
    torch.testing.assert_close(found.width_base + found.width_shares.sum(1), found.prediction.std.double())
    complete, gappy = found.width_shares[..., 0].split([len(NEW), 4])
    assert found.columns[complete.abs().mean(0).argmax()] == "age"
    assert np.corrcoef(complete[:, 1], NEW.age)[0, 1] > 0.9
    assert (gappy[:, 0] > 25).all()  # an unknown area has a spread of 46, and the rest at most 16
    assert gappy[:, 3:].abs().max() < 1  # the pool matters by being there, and not by its value
    assert found.shares[len(NEW) :, 0].abs().max() < 10  # and says next to nothing about the mean


def test_shares_are_measured_from_a_given_background(fitted):
    frame, _, _ = houses(600, 2)
    in_ulm = frame.assign(town="Ulm")
    shares = fitted.explain(NEW[:6], background=in_ulm)
    np.testing.assert_allclose(shares.base, fitted.predict(in_ulm).mean(), atol=3)
    np.testing.assert_allclose(shares.town, TERMS.town[:6] - 40, atol=6)
    assert shares.town[NEW.town[:6] == "Ulm"].abs().max() < 1e-9


def test_members_that_encode_apart_share_their_columns(fitted):
    frame, _, y = houses(60, 3)
    other = BayesianRegressor("exact", epochs=2, random_state=0, verbose=False).fit(frame[["area"]], y)
    found = Ensemble([fitted, other]).explain(NEW[:2])
    own = fitted.posterior_.explain(NEW[:2])
    assert found.columns == own.columns
    np.testing.assert_allclose(found.shares[:, 1], own.shares[:, 1] / 2, atol=3)


@pytest.mark.parametrize("num_classes", [2, 3])
def test_a_classifier_s_shares_add_up_to_a_probability(num_classes):
    x = np.random.default_rng(0).uniform(0, 1, (200, 2))
    y = np.array([*"abc"])[(num_classes * x[:, 1]).astype(int)]
    frame = pl.DataFrame({"base": x[:, 0], "same": 1.0, "size": x[:, 1]})
    with warnings.catch_warnings(action="ignore"):  # of the constant column
        model = BayesianClassifier("point", widths=(16,), epochs=80, random_state=0, verbose=False).fit(
            frame, y
        )
    shares = model.explain(frame[:8])
    probs = model.predict_proba(frame[:8])
    assert shares.columns == ["base", "same", "size", "base_"]
    np.testing.assert_allclose(shares.sum_horizontal(), probs[:, 1] if num_classes == 2 else probs.max(1))
    assert shares["size"].abs().mean() > 5 * shares["base"].abs().mean()
    assert shares["same"].abs().max() < 1e-12
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_allclose(model.explain(frame[:8].to_numpy()), shares.to_numpy())


def test_an_array_with_two_targets_gets_the_shares_of_each():
    x = np.random.default_rng(0).normal(size=(40, 2))
    model = BayesianRegressor("exact", epochs=20, random_state=0, verbose=False).fit(x, x * [1e6, 1e-6])
    shares = model.explain(x[:5]).reshape(5, 2, 3)
    np.testing.assert_allclose(shares.sum(2), model.predict(x[:5]), rtol=1e-9)
    np.testing.assert_allclose(shares[:, 0, 0] / 1e6, x[:5, 0] - x[:, 0].mean(), atol=0.15)
    np.testing.assert_allclose(shares[:, 1, 1] / 1e-6, x[:5, 1] - x[:, 1].mean(), atol=0.15)


def test_what_cannot_be_explained_is_refused(fitted):
    with pytest.raises(ValueError, match="no encoder"):
        Posterior(*regressor()).explain(torch.zeros(1, 1))
    with pytest.raises(ValueError, match="no Dataset"):
        fitted.posterior_.explain(TensorDataset(torch.zeros(1, 8)))
    with pytest.raises(ValueError, match="same columns"):
        fitted.posterior_.explain(NEW, background=torch.zeros(3, 2))
