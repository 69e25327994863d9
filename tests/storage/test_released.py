"""Files of every released format version still open, whole."""

import csv
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from pyrobcnn import load
from pyrobcnn.cli.main import main
from pyrobcnn.storage import container
from tests.cases import quiet_fit
from tests.storage.released import own_code
from tests.storage.released.spread import spreads
from tests.storage.released.write import checkpointed

RELEASED = Path(__file__).parent / "released"


def files(pattern):
    paths = sorted(RELEASED.glob(f"v*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=[f"{path.parent.name}/{path.stem}" for path in paths])


def test_every_version_has_its_files():
    assert all(list(RELEASED.glob(f"v{v + 1}/model_*")) for v in range(container.FORMAT_VERSION))


@files("model_*.safetensors")
def test_a_model_predicts_what_it_did(path):
    posterior = load(path)
    prediction = posterior.predict_at_mean(posterior.metadata["x"])
    for name, expected in posterior.metadata["expected"].items():
        torch.testing.assert_close(getattr(prediction, name), expected, rtol=1e-3, atol=1e-4)


def is_as_unsure(posterior, path):
    """Whether its spread is the release's, within five standard errors of their two Monte Carlo estimates."""
    recorded = json.loads((path.parent / "spread.json").read_text())[path.stem]
    mean, variance = torch.tensor([recorded["mean"], recorded["variance"]], dtype=torch.float64)
    runs = spreads(posterior)
    error = ((runs.var(0) + variance) / len(runs)).sqrt()
    return ((runs.mean(0) - mean).abs() <= 5 * error + 1e-3 * mean + 1e-7).all()


@files("model_*.safetensors")
def test_a_model_is_as_unsure_as_it_was(path):
    assert is_as_unsure(load(path), path)


@files("model_lenet.safetensors")
def test_a_wrong_dropout_rate_would_show(path):
    posterior = load(path)
    posterior.guide.start_probs = dict.fromkeys(posterior.guide.start_probs, 0.3)
    assert not is_as_unsure(posterior, path)


@files("checkpoint.safetensors")
def test_a_checkpoint_resumes(path, tmp_path):
    history = checkpointed(shutil.copy(path, tmp_path), epochs=2).history
    assert history.nll[:1] == load(path).history.nll
    assert len(history.nll) == 2


@files("cli_*.safetensors")
def test_the_command_line_predicts_what_it_did(path, tmp_path):
    def numbers(file):
        rows = csv.DictReader(file.read_text("utf-8").splitlines())
        return [float(value) for row in rows for key, value in row.items() if key not in ("file", "label")]

    data = path.parent / ("table.csv" if "table" in path.name else "images")
    main(["predict", str(path), str(data), "--out", str(tmp_path / "now.csv")])
    assert numbers(tmp_path / "now.csv") == pytest.approx(numbers(path.with_suffix(".csv")), abs=1e-4)


@pytest.mark.filterwarnings("ignore:torch.vmap cannot run")
@files("own_*.safetensors")
def test_a_model_with_the_users_code_draws_what_it_did(path):
    posterior = load(path, net=own_code.net(), classes=[own_code.OneScaleGuide])
    prediction = posterior.predict(posterior.metadata["x"], 5, seed=0)
    expected = {name: value for name, value in posterior.metadata["expected"].items() if value is not None}
    torch.testing.assert_close(prediction.tensors(), expected, rtol=1e-3, atol=1e-5)


def test_a_version_1_model_counts_the_rows_of_its_next_fit():
    posterior, x = load(RELEASED / "v1/model_meanfield.safetensors"), torch.randn(9, 2)
    assert quiet_fit(posterior.model, posterior.guide, (x, x[:, 0]), epochs=1).model.num_data == 9


@files("cli_table.safetensors")
def test_an_empty_cell_widens_the_prediction_of_any_release(path):
    table = pd.read_csv(path.parent / "table.csv")[:1]
    posterior = load(path)
    assert posterior.predict(table).epistemic_std < 1e-12
    for column in ("size", "kind", "day"):
        assert posterior.predict(table.assign(**{column: None})).epistemic_std > 1e-4
