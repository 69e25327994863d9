from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

from pyrobcnn import BayesianClassifier, BayesianRegressor, load
from pyrobcnn.estimators.methods import NETWORK_METHODS, REGRESSOR_METHODS
from pyrobcnn.training.folds import fold_of_each_row

Regressor = partial(BayesianRegressor, random_state=0, verbose=False, device="cpu")
Classifier = partial(BayesianClassifier, random_state=0, verbose=False, device="cpu")


def curve(rows, noise=lambda x: 0.1):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (rows, 3))
    return x, np.sin(x[:, 0]) + 0.3 * x[:, 1] + noise(x[:, 2]) * rng.normal(size=rows)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        Regressor(epochs=5, num_samples=5, widths=[8]),
        Classifier(epochs=30, num_samples=5, widths=[8]),
        Regressor("bernoulli", epochs=15, num_samples=5),
    ],
    expected_failed_checks=lambda estimator: (
        {"check_sample_weight_equivalence_on_dense_data": "its batches differ"}
        if estimator.method != "auto"
        else {}
    ),
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize("method", [method for method in REGRESSOR_METHODS if method != "series"])
def test_every_method_answers_in_the_users_units(method, tmp_path):
    x, y = curve(190)
    x, y = x * [1e-3, 1, 1e3] + [0, 1e9, 0], 1e6 + 50 * y
    epochs = 60 if method in (*NETWORK_METHODS, "fvssgp", "svgp") else 2
    regressor = Regressor(method, epochs=epochs, num_features=20).fit(x[:130], y[:130])
    mean, std = regressor.predict(x[130:], return_std=True)
    assert regressor.score(x[130:], y[130:]) > 0.8
    assert 0.3 < np.std((y[130:] - mean) / std) < 2
    cdf = regressor.predict_distribution(x[130:]).cdf
    density = (cdf(y[130:] + 1e-3) - cdf(y[130:] - 1e-3)) / 2e-3
    assert regressor.log_likelihood(x[130:], y[130:]) == pytest.approx(density.log().mean().item())
    if method in ("point", "sgpr", "svgp", "ssgp", "rff"):  # the others' predictions are mixtures
        np.testing.assert_allclose(density[:, 0], norm.pdf(y[130:], mean, std), rtol=1e-5)

    regressor.posterior_.save(tmp_path / "m")
    reloaded = load(tmp_path / "m").predict(x[130:], seed=regressor.seed_, joint=True)
    np.testing.assert_allclose(reloaded.std[:, 0], std)


@pytest.mark.parametrize("method", NETWORK_METHODS)
def test_the_classifier_keeps_the_users_labels(method):
    x, y = load_wine(return_X_y=True)
    y = np.array(["z", "a", "m"])[y]
    classifier = Classifier(method, epochs=15).fit(x[::3], y[::3])
    assert classifier.score(x, y) > 0.9
    chances = classifier.predict_proba(x)[np.arange(len(y)), np.searchsorted(classifier.classes_, y)]
    assert classifier.log_likelihood(x, y) == pytest.approx(np.log(chances).mean())


def test_a_pipeline_cross_validates_in_two_processes():
    pipeline = make_pipeline(PolynomialFeatures(1), Regressor("exact", epochs=1))
    apart, together = (cross_val_score(pipeline, *curve(60), cv=2, n_jobs=jobs) for jobs in (2, 1))
    assert apart == pytest.approx(together, abs=1e-4)
    assert apart.min() > 0.8


def test_folds_spread_each_class_and_never_hold_out_a_lone_one():
    y = torch.tensor([0] * 50 + [1] * 10 + [2])
    folds = fold_of_each_row(None, y, 5, seed=0, stratify=True)
    assert [y[folds == fold].bincount().tolist() for fold in range(5)] == [[10, 2]] * 5


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (Regressor("forest"), "'auto', 'bernoulli'"),
        (Regressor("exact", noise="input"), "constant"),
        (Regressor(likelihood="gamma"), "'auto', 'gaussian'"),
        (Regressor("vssgp", num_features=0), "num_features"),
        (Classifier("exact"), "For classification"),
        (Classifier(), "only one class"),
    ],
)
def test_bad_settings(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(x := curve(20)[0], np.ones(20) if "class" in message.lower() else x[:, 0])


def test_mapie_can_wrap_the_regressor():
    from mapie.regression import SplitConformalRegressor

    x, y = curve(300)
    wrapped = SplitConformalRegressor(Regressor(epochs=5).fit(x[:60], y[:60]), confidence_level=0.9)
    ends = wrapped.conformalize(x[60:160], y[60:160]).predict_interval(x[160:])[1][..., 0]
    assert ((ends[:, 0] <= y[160:]) & (y[160:] <= ends[:, 1])).mean() > 0.8
