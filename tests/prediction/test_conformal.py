"""Conformal intervals and sets hold, and are the same wherever they are asked for."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from pyrobcnn import BayesianRegressor, Posterior, load
from pyrobcnn.cli.main import main
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, CategoricalLikelihood, UNet
from tests.cases import assert_covers, classifier, images, regressor


def table(rows, noise, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    return pd.DataFrame({"x": x, "y": x + noise * rng.normal(size=rows)})


@pytest.fixture(scope="module")
def too_narrow():
    """Fitted on rows with a thirtieth of the noise that it is conformalized on."""
    train = table(60, 0.1, 0)
    held = table(400, 3, 1)
    fitted = BayesianRegressor("exact", epochs=1, random_state=0, verbose=False).fit(train[["x"]], train.y)
    return fitted.conformalize(held, held.y)


def test_bounds_are_finite_and_hold_where_the_cdf_saturates(too_narrow):
    new = table(400, 3, 2)
    lower, upper = too_narrow.predict_interval(new, 0.9)
    assert_covers((lower <= new.y) & (new.y <= upper), 0.9, training_rows=400)
    assert np.median(upper - lower) == pytest.approx(2 * 1.645 * 3, rel=0.15)


@pytest.mark.parametrize(("likelihood", "whole"), [("poisson", True), ("student_t", False)])
@pytest.mark.parametrize("scale", [1, 30, 1e6])
def test_the_interval_is_the_set_of_targets_that_score_below_the_threshold(likelihood, whole, scale):
    posterior = Posterior(*regressor(likelihood=likelihood))
    x = torch.randn(99, 1)
    y = (scale * torch.randn(99, 1).abs()).round() if whole else scale * torch.randn(99, 1)
    lower, upper = posterior.conformalize(x, y, num_samples=5).predict_interval(x, 0.8)
    num_inside = ((lower <= y) & (y <= upper)).sum()
    assert num_inside == (posterior.conformal.scores <= posterior.conformal.scores.kthvalue(80).values).sum()
    assert upper.isfinite().all()
    assert not whole or ((lower >= 0) & (upper == upper.round())).all()


def test_evaluate_and_export_use_the_intervals_of_predict(too_narrow, tmp_path, capsys):
    new = table(50, 3, 2)
    new.to_csv(data := tmp_path / "new.csv", index=False)
    too_narrow.save(model := tmp_path / "m")
    lower, upper = too_narrow.predict_interval(new, 0.95)
    assert main(["evaluate", str(model), str(data), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["coverage"] == ((lower <= new.y) & (new.y <= upper)).mean()
    assert main(["export", str(model), "--out", str(tmp_path / "m.onnx"), "--level", "0.95"]) == 0
    assert "holds them" in capsys.readouterr().err
    ends = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["lower", "upper"], {"x": new[["x"]].to_numpy()}
    )
    np.testing.assert_allclose(np.hstack(ends).T, [lower, upper], atol=1e-3)


def test_an_exported_classifier_has_the_sets_of_predict_set(tmp_path):
    x, y = images()
    posterior = Posterior(*classifier()).conformalize(x, y, num_samples=4, seed=5)
    posterior.export(tmp_path / "m.onnx", x[:1], level=0.7)
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["in_set"], {"x": (2 * x).numpy()})
    assert (found == posterior.predict_set(2 * x, 0.7).numpy()).all()
    assert 0 < found.mean() < 1


def test_sets_of_pixels_are_laid_out_as_probs():
    model = BayesianNetwork(UNet(1, 3, widths=(2, 2)), CategoricalLikelihood())
    x = torch.randn(20, 1, 4, 5)
    y = torch.randint(3, (20, 4, 5))
    sets = Posterior(model, BernoulliGuide(model)).conformalize(x, y, num_samples=3).predict_set(x, 0.9)
    assert sets.shape == (20, 3, 4, 5)
    assert sets.gather(1, y[:, None]).flatten(1).all(1).sum() == 19


def test_a_loaded_estimator_gives_its_intervals_and_repeats(tmp_path):
    train = table(40, 0.1, 0)
    fitted = BayesianRegressor("bernoulli", epochs=2, num_samples=7, verbose=False).fit(train[["x"]], train.y)
    fitted.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    np.testing.assert_allclose(torch.cat(loaded.predict_interval(train), 1).T, fitted.predict_interval(train))
    assert torch.equal(loaded.predict(train).mean, loaded.predict(train).mean)
    assert not torch.equal(loaded.predict(train).mean, loaded.predict(train, seed=1).mean)


def test_a_classifier_has_no_interval():
    with pytest.raises(ValueError, match="predict_set"):
        Posterior(*classifier()).predict_interval(images()[0])
