"""A network that trains from scratch on few images."""

import math

import numpy as np
import onnxruntime
import pytest
import scipy
import torch
from sklearn.datasets import load_digits

from pyrobcnn import BayesianImageClassifier, load
from pyrobcnn.cli.main import main
from pyrobcnn.estimators.images.out_of_fold import _cautious_temperature
from pyrobcnn.likelihoods.calibration import TEMPERATURE, HeldOut
from pyrobcnn.prediction.features import pixel_statistics

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")
QUICK = {"random_state": 0, "verbose": False, "device": "cpu", "num_samples": 10}


@pytest.fixture(scope="module")
def digits():
    """Threes, fives and eights, shuffled."""
    x, y = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(y, [3, 5, 8])))
    return (15 * x[rows]).astype(np.uint8).reshape(-1, 8, 8), y[rows]


@pytest.fixture(scope="module")
def classifier(digits):
    x, y = digits
    return BayesianImageClassifier("mlp", epochs=20, **QUICK).fit(x[:60], y[:60])


def test_every_image_is_scored_and_one_new_one_in_twenty_is_novel(classifier, digits):
    x, y = digits
    held_out = classifier.held_out_scores()
    assert held_out.rows == 60
    assert held_out.scores["error"] == pytest.approx(1 - classifier.score(x[60:], y[60:]), abs=0.08)
    assert 0.01 < (classifier.predict_distribution(x[60:]).novelty > 1).double().mean() < 0.12


def test_labels_that_were_learned_by_heart_make_it_sure_of_nothing(digits):
    x, _ = digits
    labels = np.arange(40) % 2
    classifier = BayesianImageClassifier("mlp", method="point", epochs=60, **QUICK).fit(x[:40], labels)
    assert classifier.score(x[:40], labels) > 0.9
    assert (classifier.predict_proba(x[40:]).max(1) > 0.9).mean() < 0.02


def test_negatives_noise_and_blanks_are_novel_in_every_form_of_the_model(classifier, digits, tmp_path):
    x, _ = digits
    noise = np.random.default_rng(0).integers(0, 255, (10, 8, 8), dtype=np.uint8)
    odd = np.concatenate([255 - x[:20], noise, 0 * x[:1]])
    novelty = classifier.predict_distribution(odd).novelty
    assert (novelty > 1).all()

    classifier.save(tmp_path / "m")
    posterior = load(tmp_path / "m")
    torch.testing.assert_close(posterior.predict(odd).novelty, novelty)
    posterior.export(tmp_path / "m.onnx", x[:2], 2)
    encoded = np.stack(list(posterior.encoder.encode(odd)))
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["novelty"], {"x": encoded})
    np.testing.assert_allclose(exported, novelty, rtol=1e-3)
    assert (posterior.fit_novelty(x[:60]).predict(odd).novelty > 1).all()


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 5), (5, 4, 4)])
def test_a_blank_has_only_its_means(shape):
    expected = torch.tensor([[2.0] * shape[0] + [0, 0, 0]]).double()
    assert torch.equal(pixel_statistics(torch.full((1, *shape), 2.0)), expected)


def test_the_cautious_temperature_is_a_quantile_of_its_posterior():
    """A Gaussian likelihood of the log-temperature, at 2 and as wide as the prior, has a closed form."""
    scale = TEMPERATURE.prior_scale
    held_out = HeldOut(
        lambda factor: torch.tensor([-(((math.log(factor) - 2) / scale) ** 2) / 2]), TEMPERATURE
    )
    expected = scipy.stats.norm(1, scale / math.sqrt(2)).ppf(0.95)
    assert math.log(_cautious_temperature(held_out)) == pytest.approx(expected, abs=0.02)


def test_the_command_trains_the_same_model_and_tells_of_copies(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, y = digits
    rows = [*range(30), 0, 0, 1]
    np.savez("a.npz", x=x[rows], y=[*y[rows[:-1]], 3 if y[1] != 3 else 5])
    main(["fit", "a.npz", "--arch", "mlp", "--epochs", "1", "--device", "cpu", "--out", "m"])
    said = capsys.readouterr().err
    assert "with their originals: 2 images" in said
    assert "identical, but have different labels" in said
    with pytest.warns(UserWarning, match="identical, but have different labels: '.*1.*', '.*32.*'"):
        ours = BayesianImageClassifier("mlp", epochs=1, **QUICK).fit("a.npz").posterior_
    assert torch.equal(load("m").predict(x, 10, seed=0).probs, ours.predict(x, 10, seed=0).probs)
