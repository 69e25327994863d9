"""Every script runs for a few steps, on made-up files laid out as the real ones are."""

import importlib
import io
import itertools
import json
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.linalg
import torch
from PIL import Image

from experiments import datasets, images
from experiments.report.__main__ import TABLES
from experiments.report.figures import every_figure
from pyrobcnn.training.step import Stepper
from tests import stand_ins

RNG = np.random.default_rng(0)
COLOUR = RNG.integers(0, 256, (8, 32, 32, 3), dtype=np.uint8)


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def result_of(script, data, folder, *options):
    importlib.import_module(script).main(
        ["--smoke", "--data", str(data), "--runs", str(folder), "--out", str(folder), *options]
    )
    (path,) = folder.glob("*.json")
    return json.loads(path.read_text(), parse_constant=lambda name: pytest.fail(f"the result holds {name}"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    uci = root / "UCI_Datasets/bostonHousing/data"
    for folder in ("cifar10", "cifar100", "solar", "large/kin40k", "large/pol", uci):
        (root / folder).mkdir(parents=True)
    for name in ("MNIST", "FashionMNIST"):
        stand_ins.write_mnist(root, name, rows=20)
    stand_ins.write_sentiment(root, "SST2/dev.tsv")
    rows = [{"img": {"bytes": png(pixels)}, "fine_label": 0} for pixels in COLOUR]
    pq.write_table(pa.Table.from_pylist(rows), root / "cifar100/test-00000-of-00001.parquet")
    for part, (index, pixels) in itertools.product(("train", "val", "test"), enumerate(COLOUR)):
        for folder, values in (
            (f"CamVid/{part}", pixels),
            (f"CamVid/{part}annot", pixels[..., 0] % 12),
            (f"ants_bees/{part}/{index % 2}", pixels),
        ):
            (root / folder).mkdir(parents=True, exist_ok=True)
            (root / folder / f"{index}.png").write_bytes(png(values))
    for part in ("train", "test"):
        rows = [{"img": {"bytes": png(pixels)}, "label": label} for label, pixels in enumerate(COLOUR)]
        pq.write_table(pa.Table.from_pylist(rows), root / f"cifar10/{part}-00000-of-00001.parquet")
    for part in ("train", "test"):
        with h5py.File(root / f"solar/{part}.h5", "w") as file:
            file["data"], file["label"] = RNG.normal(size=(2, 20, 1))
    table = RNG.normal(size=(40, 4))
    for name in ("kin40k", "pol"):
        np.savetxt(root / f"large/{name}/data.csv.gz", table, delimiter=",")
        np.savetxt(root / f"large/{name}/test_mask.csv.gz", np.arange(40) < 8, delimiter=",")
    np.savetxt(uci / "data.txt", table)
    for name, rows in {
        "features": range(3),
        "target": [3],
        "train_0": range(30),
        "test_0": range(30, 40),
    }.items():
        np.savetxt(uci / f"index_{name}.txt", rows, fmt="%d")
    (root / "UCI_Datasets/mc_dropout_published.csv").write_text(
        "dataset,split,rmse,log_likelihood\nbostonHousing,0,1,-9\n"
    )
    return root


@pytest.mark.filterwarnings("ignore:A not p.d.", "ignore:The network fits these targets")
@pytest.mark.parametrize(
    ("script", "key"),
    [
        ("experiments.active_learning", "methods"),
        ("experiments.against_nuts", "sets"),
        ("experiments.beyond", "problems"),
        ("experiments.co2", "methods"),
        ("experiments.digits", "splits"),
        ("experiments.forecasts", "sets"),
        ("experiments.entities", "sets"),
        ("experiments.free_text", "sets"),
        ("experiments.gp_scaling", "steps"),
        ("experiments.gp_to_network", "distance_to_gp"),
        ("experiments.large_tables", "sets"),
        ("experiments.mnist", "mc"),
        ("experiments.moments", "cases"),
        ("experiments.optimisation", "methods"),
        ("experiments.photographs", "cases"),
        ("experiments.solar", "methods"),
        ("experiments.sst2", "methods"),
        ("experiments.tables", "few_rows"),
        ("experiments.uci", "sets"),
        ("experiments.uci_gps", "sets"),
        ("benchmarks.__main__", "cases"),
        ("benchmarks.gpu_check", "stages"),
        ("benchmarks.serving", "onnx"),
        ("benchmarks.tables", "tables"),
    ],
)
@pytest.mark.filterwarnings("ignore:Some classes have under 5")  # as the stand-ins' do
def test_a_script_writes_its_result(script, key, data, tmp_path, monkeypatch):
    monkeypatch.chdir(data)  # where the stand-in for the transformer is
    result = result_of(script, data, tmp_path)
    assert result[key]
    assert result["hardware"]


@pytest.mark.parametrize("preset", ["cpu", "paper"])
@pytest.mark.parametrize(
    ("script", "key"),
    [
        ("camvid", "mc"),
        ("cifar10_fast", "mc"),
        ("guide_swap", "methods"),
        ("lenet", "sets"),
        ("nin_dsn", "networks"),
        ("small_sets", "sets"),
    ],
)
def test_a_preset_runs_and_says_what_it_cut(script, key, preset, data, tmp_path):
    result = result_of(f"experiments.{script}", data, tmp_path, "--preset", preset)
    assert result[key]
    assert (tmp_path / f"{script}_paper.json").exists() == (preset == "paper")
    assert bool(result["settings"]["cut"]) == (preset == "cpu")
    results = {script + "_paper" * (preset == "paper"): result}
    assert TABLES[script](results).count("not run") == 1
    assert bool(list(every_figure(results))) == (script not in ("camvid", "cifar10_fast", "guide_swap"))


def test_a_bfloat16_run_is_named_in_its_command_and_resumes_no_other(data, tmp_path):
    plain = result_of("experiments.small_sets", data, tmp_path)
    mixed = result_of("experiments.small_sets", data, tmp_path, "--bfloat16")
    assert mixed["sets"]["1/4"]["lenet-all"]["mc"] != plain["sets"]["1/4"]["lenet-all"]["mc"]
    assert "--bfloat16" in TABLES["small_sets"]({"small_sets": mixed})
    assert "--bfloat16" not in TABLES["small_sets"]({"small_sets": plain})


def test_a_stopped_script_carries_on_to_the_same_result(data, tmp_path, monkeypatch):
    steps, take_step = [], Stepper.__call__

    def counted(stepper, batch):
        if len(steps) == stop_at:
            raise KeyboardInterrupt
        steps.append(batch)
        return take_step(stepper, batch)

    monkeypatch.setattr(Stepper, "__call__", counted)
    stop_at = None
    whole = result_of("experiments.small_sets", data, tmp_path / "whole")
    total, stop_at = len(steps), len(steps) - 3  # between two epochs of a later network
    steps.clear()
    with pytest.raises(KeyboardInterrupt):
        result_of("experiments.small_sets", data, tmp_path / "broken")
    stop_at = None
    resumed = result_of("experiments.small_sets", data, tmp_path / "broken")
    assert len(steps) == total  # no step was taken twice
    for share, networks in whole["sets"].items():
        for name, result in networks.items():
            assert resumed["sets"][share][name] | {"train_minutes": 0} == result | {"train_minutes": 0}


def test_cifar10_is_the_same_from_parquet_and_from_torchvision(data, tmp_path, monkeypatch):
    downloaded = SimpleNamespace(data=COLOUR, targets=list(range(8)))
    monkeypatch.setattr(datasets, "CIFAR10", lambda root, train, download: downloaded)
    assert all(map(torch.equal, datasets.cifar10(data), datasets.cifar10(tmp_path)))


def test_zca_is_the_inverse_square_root_of_the_covariance():
    x = torch.rand(300, 3, 2, 2, dtype=torch.float64)
    rows = x.flatten(1).numpy() - x.mean((1, 2, 3)).numpy()[:, None]
    rows = 55 * rows / np.linalg.norm(rows, axis=1, keepdims=True)
    root = scipy.linalg.sqrtm(np.cov(rows.T, bias=True) + 0.1 * np.eye(12))
    whitened = images.zca(datasets.Split(x, None, x[:5], None))
    np.testing.assert_allclose(whitened.x.flatten(1), (rows - rows.mean(0)) @ np.linalg.inv(root), atol=1e-8)
    torch.testing.assert_close(whitened.x_test, whitened.x[:5])


def test_missing_data_says_where_to_get_it(tmp_path):
    with pytest.raises(SystemExit, match="DropoutUncertaintyCaffeModels"):
        importlib.import_module("experiments.solar").main(["--data", str(tmp_path)])
