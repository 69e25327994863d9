"""Estimators mix in an ensemble, and the default one is a mixture itself."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyrobcnn import BayesianClassifier, BayesianImageClassifier, BayesianRegressor, Ensemble, load
from pyrobcnn.passes.noise import Noise

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")


def table(rows=60):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=rows), "kind": rng.choice(["a", "b"], rows)})
    return frame, frame["size"] + (frame.kind == "a") + 0.1 * rng.normal(size=rows)


@pytest.mark.parametrize("difference", ["medians", "arrays", "columns"])
def test_estimators_fitted_on_halves_each_encode_for_themselves(difference, tmp_path):
    frame, y = table()
    new = frame[-5:]
    if difference == "arrays":
        frame = frame[["size"]].to_numpy()
        new = frame[-5:]
    elif difference == "columns":
        frame.loc[:3, "kind"] = "c"
        frame.loc[40, "size"] = np.nan
    halves = [
        BayesianRegressor("exact", epochs=1, verbose=False).fit(frame[part], y[part])
        for part in (slice(30), slice(30, None))
    ]
    Ensemble(halves, [1, 3]).save(tmp_path / "m")
    expected = np.average([half.predict(new) for half in halves], 0, [1, 3])
    np.testing.assert_allclose(load(tmp_path / "m").predict(new).mean[:, 0], expected)
    if difference != "arrays":
        empty = new.assign(size=np.nan)
        expected = np.average([half.predict(empty) for half in halves], 0, [1, 3])
        np.testing.assert_allclose(load(tmp_path / "m").predict(empty).mean[:, 0], expected, atol=0.02)


@pytest.mark.filterwarnings("ignore:Some classes have under")
def test_image_classifiers_each_standardise_for_themselves():
    pixels = np.random.default_rng(0).integers(0, 100, (16, 8, 8), dtype=np.uint8)
    halves = [
        BayesianImageClassifier("mlp", method="point", epochs=1, verbose=False).fit(own, np.arange(8) % 2)
        for own in (pixels[:8], 2 * pixels[8:] + 50)
    ]
    expected = np.mean([half.predict_proba(pixels) for half in halves], 0)
    np.testing.assert_allclose(Ensemble(halves).predict(pixels).probs, expected, atol=1e-5)


def test_members_with_other_classes_are_refused():
    frame, y = table()
    members = [
        BayesianClassifier("point", epochs=1, verbose=False).fit(frame, c) for c in (y > 0, frame.kind)
    ]
    with pytest.raises(ValueError, match=r"classes 'False', 'True', and another 'a', 'b'"):
        Ensemble(members)


def test_the_mean_of_the_default_model_is_that_of_all_its_members():
    frame, y = table()
    posterior = BayesianClassifier(epochs=5, random_state=0, verbose=False).fit(frame, y > 0).posterior_
    x = posterior.units.inputs(posterior.encoded(frame))
    each = [posterior.model.run(x, posterior.guide.member(index), Noise())[0] for index in range(5)]
    expected = (torch.stack(each) / posterior.calibration).softmax(-1).mean(0)
    torch.testing.assert_close(posterior.predict_at_mean(frame).probs, expected.detach())
    for mixture in (posterior, Ensemble([posterior])):
        with pytest.raises(ValueError, match="mixture of several"):
            mixture.mean_network()
