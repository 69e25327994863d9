"""An exported file, run in ONNX Runtime, against `predict`."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

from pyrobcnn import BayesianClassifier, BayesianRegressor, Ensemble, Posterior, load
from pyrobcnn.cli.main import main
from pyrobcnn.export import stand_ins
from pyrobcnn.guides import BernoulliGuide, LaplaceGuide, MeanFieldGuide
from pyrobcnn.models import NIN, BayesianNetwork, FastNet, LeNet, UNet
from tests.cases import NETWORK_GUIDES, classifier, gp_case, images, quiet_fit, regressor

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")


def run(path, x):
    session = onnxruntime.InferenceSession(path)
    inputs = {name: part.numpy() for name, part in (x if isinstance(x, dict) else {"x": x}).items()}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, session.run(None, inputs)), strict=True))


def assert_exports(posterior, example, x, path, draws=6, level=None):
    """On other rows than the example's, and more of them."""
    posterior.export(path, example, draws, seed=3, level=level)
    prediction = posterior.predict(x, draws, seed=3, joint=True)
    expected = {name: value for name, value in prediction.tensors().items() if torch.is_tensor(value)}
    if level is not None:
        expected["lower"], expected["upper"] = prediction.interval(level)
    found = run(path, x)
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)
    return found


@pytest.mark.parametrize("name", [*sorted(NETWORK_GUIDES.keys() - {"tempered"}), "laplace"])
def test_a_network_under_each_guide_keeps_its_uncertainty_calibration_and_novelty(name, tmp_path):
    (model, guide), (x, y) = classifier("point" if name == "laplace" else name), images()
    posterior = quiet_fit(model, guide, (x, y), epochs=8, lr=0.03)
    if name == "laplace":
        posterior = quiet_fit(posterior.model, LaplaceGuide(posterior.model), (x, y))
    posterior.fit_novelty(x).calibration = 1.7
    found = assert_exports(posterior, x[:1], 2 * x[1:], tmp_path / "m.onnx")
    assert (found["mutual_information"].max() > 1e-4) == (name != "point")
    alone = run(tmp_path / "m.onnx", 2 * x[5:6])
    torch.testing.assert_close(alone, {key: values[4:5] for key, values in found.items()}, rtol=0, atol=0)


@pytest.mark.parametrize(
    "net",
    [
        lambda: LeNet((3, 8, 8), widths=(3, 4, 5), padding=2),
        lambda: NIN((3, 8, 8), widths=[3] * 8),
        lambda: FastNet((3, 8, 8), widths=(24, 24, 24)),
        lambda: UNet(3, 3, widths=(2, 4)),
    ],
)
def test_the_built_in_convnets(net, tmp_path):
    model, x = BayesianNetwork(net()), torch.randn(4, 3, 8, 8)
    assert_exports(Posterior(model, BernoulliGuide(model, 0.2)), x[:1], x, tmp_path / "m.onnx", 3)


@pytest.mark.parametrize("name", ["vssgp", "vssgp arcs", "fvssgp trend", "fvssgp relu", "classifier"])
def test_a_spectral_gp_keeps_its_units(name, tmp_path):
    model, guide, x, y = gp_case(name)
    if name in ("vssgp", "classifier"):
        guide.finish([(x, y)])  # fits the backstop
    posterior, level = Posterior(model, guide), None if name == "classifier" else 0.8
    posterior.calibration = 1.3
    assert_exports(posterior, x[:2], 1.5 * x[2:], tmp_path / "m.onnx", level=level)


@pytest.mark.parametrize(
    ("likelihood", "outputs"), [("heteroscedastic", 2), ("poisson", 1), ("student_t", 1)]
)
def test_an_ensemble_of_regressors(likelihood, outputs, tmp_path):
    members = [
        Posterior(*regressor(g, likelihood=likelihood, outputs=outputs))
        for g in (BernoulliGuide, MeanFieldGuide)
    ]
    assert_exports(Ensemble(members, [1, 3]), torch.zeros(1, 1), torch.randn(5, 1), tmp_path / "m.onnx")


def frame(rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"stamp": 1.7e9 + rng.normal(size=rows), "kind": rng.choice(["a", "b"], rows)})
    table["size"] = np.where(np.arange(rows) % 9, rng.normal(size=rows), np.nan)
    return table, np.exp(np.sin(table.stamp - 1.7e9) + (table.kind == "a") + 0.3 * rng.normal(size=rows))


@pytest.mark.parametrize("whole", [False, True])
def test_the_default_table_model_with_its_intervals(whole, tmp_path):
    table, y = frame(60)
    fitted = BayesianRegressor(epochs=30, random_state=0, verbose=False).fit(table, y.round() if whole else y)
    assert fitted.posterior_.encoder is not None
    x = fitted.posterior_.encoded(table)
    assert_exports(fitted.posterior_, table[:1], x[1:20], tmp_path / "m.onnx", 10, level=0.9)


def test_a_table_model_widens_for_new_levels_and_later_rows_as_in_python(tmp_path):
    posterior = load(Path(__file__).parents[1] / "storage/released/v3/model_jobs.safetensors")
    rows = posterior.metadata["x"]
    assert_exports(posterior, rows[:1], rows, tmp_path / "m.onnx", level=0.9)


@pytest.mark.parametrize("method", ["exact", "svgp"])
def test_a_baseline_gp(method, tmp_path, capfd):
    table, y = frame(30)
    posterior = BayesianRegressor(method, epochs=1, random_state=0, verbose=False).fit(table, y).posterior_
    assert_exports(posterior, table[:1], posterior.encoded(table) + 0.1, tmp_path / "m.onnx")
    assert "onnxruntime" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("likelihood", "calibration", "level"),
    [("student_t", 1, 0.9), ("poisson", 1, 0.9), ("negative_binomial", 1.2, None)],
)
def test_a_cdf_that_onnx_lacks_is_named(likelihood, calibration, level, tmp_path):
    posterior = Posterior(*regressor(BernoulliGuide, likelihood=likelihood, outputs=1))
    posterior.calibration = calibration
    with pytest.raises(ValueError, match=r"lacks the cdf.*leave out level.*calibrated"):
        posterior.export(tmp_path / "m.onnx", torch.zeros(1, 1), 2, level=level)


def test_a_model_and_its_export_are_not_taken_for_each_other(tmp_path):
    posterior = Posterior(*regressor(BernoulliGuide))
    posterior.save(tmp_path / "m")
    with pytest.raises(ValueError, match=r"ends in \.onnx"):
        load(tmp_path / "m").export(tmp_path / "m", torch.zeros(1, 1), 2)
    load(tmp_path / "m").export(tmp_path / "m.onnx", torch.zeros(1, 1), 2)
    with pytest.raises(ValueError, match="ONNX Runtime opens"):
        load(tmp_path / "m.onnx")


def test_the_command_writes_a_file_whose_metadata_is_enough_to_use_it(tmp_path):
    table, y = frame(60)
    fitted = BayesianClassifier(epochs=30, random_state=0, verbose=False).fit(
        table, np.where(y > 2, "hi", "lo")
    )
    fitted.save(tmp_path / "m")
    assert main(["export", str(tmp_path / "m"), "--out", str(tmp_path / "m.onnx"), "--samples", "5"]) == 0
    about = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta().custom_metadata_map
    makers = {
        "number": lambda cells, one: cells if one["fill"] is None else cells.fillna(one["fill"]),
        "equals": lambda cells, one: cells == one["value"],
        "is_empty": lambda cells, one: cells.isna(),
    }
    x = np.column_stack(
        [makers[one["kind"]](table[one["column"]], one) for one in json.loads(about["inputs"])]
    )
    expected = fitted.posterior_.predict(table, 5, seed=0, joint=True).probs
    torch.testing.assert_close(
        run(tmp_path / "m.onnx", torch.tensor(x))["probs"], expected, rtol=0, atol=1e-5
    )
    assert json.loads(about["classes"]) == ["hi", "lo"]
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.table, self.first, self.last, self.between = (
            nn.Embedding(5, 2),
            nn.Linear(2, 4),
            nn.Linear(4, 3),
            between,
        )

    def forward(self, values, codes):
        return self.last(self.between(self.first(values + self.table(codes))))


def with_two_inputs(between):
    model = BayesianNetwork(Net(between), layers=["last"])
    return Posterior(model, MeanFieldGuide(model)), {"values": torch.randn(4, 2), "codes": torch.arange(4)}


def test_the_parts_of_a_dict_are_inputs_under_their_keys(tmp_path):
    posterior, x = with_two_inputs(torch.relu_)
    assert_exports(posterior, {key: part[:1] for key, part in x.items()}, x, tmp_path / "m.onnx")


def into_a_part(h):
    out = torch.zeros(h.shape)
    out[:, :2] = h[:, :2]
    return out


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda h: h if h.sum() > -99 else -h, "branches"),
        (lambda h: h + 0 * h[h > 0].sum(), "branches"),
        (lambda h: torch.from_numpy(np.tanh(h.numpy())), "outside torch"),
        (into_a_part, "part of a tensor"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(between, reason, tmp_path):
    posterior, x = with_two_inputs(between)
    with pytest.raises(ValueError, match=f"cannot be exported.*{reason}"):
        posterior.export(tmp_path / "m.onnx", x, 2)
    assert not list(tmp_path.iterdir())


def test_a_file_that_disagrees_with_predict_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(stand_ins.STAND_INS, "tanh", torch.cos)
    posterior, x = with_two_inputs(torch.tanh)
    with pytest.raises(ValueError, match="probs differs"):
        posterior.export(tmp_path / "m.onnx", x, 2)
    assert not list(tmp_path.iterdir())


def test_errors_name_their_fix(tmp_path, monkeypatch):
    posterior, x = with_two_inputs(torch.tanh)
    with pytest.raises(ValueError, match="Leave out level"):
        posterior.export(tmp_path / "m.onnx", x, level=0.9)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ValueError, match=r"needs onnxscript.*\[onnx\]"):
        posterior.export(tmp_path / "m.onnx", x)
