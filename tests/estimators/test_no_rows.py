"""Under `auto`, neither a saved file nor an ONNX export holds a training row."""

from itertools import combinations

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.numpy import load_file

from pyrobcnn import BayesianRegressor, load
from pyrobcnn.guides import BaselineGuide
from pyrobcnn.models import ExactGP
from pyrobcnn.models.clusters import clusters
from pyrobcnn.models.gp.inducing import without_rows
from pyrobcnn.prediction.novelty import Familiar
from tests.cases import quiet_fit

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")


def gap_ratios(numbers):
    """The log ratios of the gaps within each seven neighbouring values. No affine map changes them."""
    gaps = torch.tensor(np.diff(np.unique(numbers[np.isfinite(numbers)].astype(np.float64))))
    return gaps.log().diff().unfold(0, 5, 1) if len(gaps) > 5 else torch.zeros(0, 5).double()


def columns_held(tensors, table):
    """The columns of the table that show in some row or column of some tensor, or in the whole of one."""
    found = set()
    patterns = [torch.cat([gap_ratios(column), gap_ratios(-column)]) for column in table.T]
    for tensor in tensors:
        matrix = np.squeeze(tensor)
        matrix = matrix[(0,) * max(matrix.ndim - 2, 0)]  # of a batch of matrices, the first
        lines = [*matrix, *matrix.T] if matrix.ndim == 2 else []
        runs = torch.cat([gap_ratios(line) for line in [tensor.ravel(), *lines]])
        for index, pattern in enumerate(patterns):
            if (torch.cdist(runs, pattern, p=torch.inf) < 1e-3).any():
                found.add(index)
    return found


def salaries(rows):
    rng = np.random.default_rng(0)
    x = rng.normal([50, 25, 10], [15, 4, 3], (rows, 3))
    x[0] = [140, 60, -9]  # a loner, who would be a cluster alone
    return x, 40_000 + 9000 * np.sin(x[:, 0] / 15) + 300 * x[:, 1] + rng.normal(0, 300, rows)


def tensors_in_files(regressor, x, folder):
    regressor.save(folder / "m")
    regressor.posterior_.export(folder / "m.onnx", x[:2], 2)
    graphs = [onnx.load(folder / "m.onnx").graph]
    exported = []
    for graph in graphs:
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        graphs += [attribute.g for attribute in attributes if attribute.HasField("g")]
        constants = [attribute.t for attribute in attributes if attribute.HasField("t")]
        exported += map(onnx.numpy_helper.to_array, [*graph.initializer, *constants])
    return list(load_file(folder / "m").values()), exported


def posteriors(predictor):
    members = getattr(predictor, "members", None)
    return [predictor] if members is None else [leaf for member in members for leaf in posteriors(member)]


def test_the_default_models_files_hold_no_row(tmp_path):
    x, y = salaries(60)
    regressor = BayesianRegressor(random_state=0, verbose=False, device="cpu", widths=[8], epochs=5).fit(x, y)
    assert regressor.weights_["gp"] > 0.5
    for tensors in tensors_in_files(regressor, x, tmp_path):
        assert len(tensors) > 20
        assert columns_held(tensors, np.column_stack([x, y])) == set()

    # The search finds whole columns. Single rows are looked for where points are kept, in known units.
    loaded = load(tmp_path / "m")
    fresh = torch.tensor(salaries(660)[0][60:])
    for gp in posteriors(loaded)[-5:]:
        points = gp.model.processes[0].variational_strategy.inducing_points
        to_seen, to_fresh = (
            torch.cdist(gp.model.standardise(gp.units.inputs(rows)), points).amin(1)
            for rows in (torch.tensor(x), fresh)
        )
        assert to_seen.min() > 1e-3
        assert to_seen.median() > 0.5 * to_fresh.median()  # jittered copies would be far nearer
    assert loaded.familiar.measure.distances(torch.tensor(x)).min() > 0.02
    torch.testing.assert_close(*(p.predict(x, 2, seed=0).mean for p in (loaded, regressor.posterior_)))


def test_the_search_finds_the_rows_of_a_named_exact_gp(tmp_path):
    x, y = salaries(20)
    regressor = BayesianRegressor("exact", verbose=False, device="cpu", epochs=1).fit(x, y)
    saved, exported = tensors_in_files(regressor, x, tmp_path)
    assert columns_held(saved, np.column_stack([x, y])) == {0, 1, 2, 3}
    assert columns_held(exported, x) == {0, 1, 2}


TABLES = {
    "six rows": lambda: torch.randn(6, 4),
    "twenty rows": lambda: torch.randn(20, 4),
    "loners and pairs": lambda: torch.randn(100, 4).exp() ** 2,
    "copies": lambda: torch.randn(12, 4).repeat(30, 1),
    "copies of one row": lambda: torch.cat([torch.randn(15, 4), torch.full((300, 4), 5.0)]),
}


@pytest.mark.parametrize("are_columns", [True, False])
@pytest.mark.parametrize("table", TABLES)
def test_no_novelty_centre_is_a_row_or_the_mean_of_two(table, are_columns):
    x = TABLES[table]().double()
    x[:, -1] = x[:, -1].abs()  # a network's strength
    rows = x.unique(dim=0)
    means = torch.stack([(first + second) / 2 for first, second in combinations(rows, 2)])
    measure = Familiar.of(x, None, are_columns=are_columns).measure
    assert measure.distances(torch.cat([rows, means])).min() > 1e-3


def test_each_cluster_is_the_mean_of_enough_distinct_rows():
    rows = torch.randn(200, 2).double().exp() ** 2
    centres, labels = clusters(
        torch.cat([rows, rows[:1].repeat(50, 1)]), usual_size=8, least_size=5, most=128
    )
    assert labels[:200].bincount().min() >= 5
    means = torch.stack([rows[labels[:200] == cluster].mean(0) for cluster in range(len(centres))])
    torch.testing.assert_close(centres, means, rtol=0, atol=1e-6)


@pytest.mark.parametrize("options", [{"kernel": "matern52"}, {"linear_mean": True}])
def test_the_sparse_gp_predicts_as_the_exact_one_in_the_data_and_in_a_gap(options):
    x = 100 + 10 * torch.cat([torch.rand(30, 1) - 2, torch.rand(30, 1) + 1]).double()
    y = torch.cat([(x / 4).sin(), 50 * (x / 7).cos()], 1) * (1 + 0.1 * torch.randn(60, 2))
    model = ExactGP(1, 2, average=False, **options)
    weights = 0.5 + torch.rand(60)
    exact = quiet_fit(model, BaselineGuide(model, restarts=1), (x, y), sample_weight=weights, epochs=1).model
    new = torch.linspace(70, 130, 50)[:, None]
    mean, variance, _ = exact.marginals(new)
    sparse_mean, sparse_variance, _ = without_rows(exact).marginals(new)
    predictive = variance + exact.likelihood.noise**2
    assert ((sparse_mean - mean).abs() / predictive.sqrt()).max() < 0.2
    excess = (sparse_variance - variance) / predictive  # what the points leave unexplained
    assert excess.abs().median() < 0.02
    assert -0.05 < excess.min() < excess.max() < 0.5


def test_a_gp_that_was_never_fitted_is_refused():
    with pytest.raises(ValueError, match="Fit it first"):
        without_rows(ExactGP(1))


def test_discrete_columns_keep_their_novelty_in_both_files(tmp_path):
    x = np.column_stack([np.arange(100) < 3, np.full(100, 7.0), np.linspace(0, 1, 100)])
    regressor = BayesianRegressor("point", verbose=False, device="cpu", widths=[2], epochs=1).fit(x, x[:, 2])
    new = np.array([[0, 7, 0.5], [1, 7, 0.5], [2, 7, 0.5], [0, 8, 0.5], [1, 7, 3]])
    expected = regressor.predict_distribution(new).novelty
    assert (expected > 1).tolist() == [False, False, True, True, True]
    tensors_in_files(regressor, x, tmp_path)
    torch.testing.assert_close(load(tmp_path / "m").predict(new).novelty, expected)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["novelty"], {"x": new})
    np.testing.assert_allclose(exported, expected, rtol=1e-4)
