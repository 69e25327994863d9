"""novelty: its rate on familiar rows, what it catches, what it costs, and its place in files."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyrobcnn import BayesianRegressor, Ensemble, NoveltyWarning, Posterior, load
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, BernoulliGuide, LaplaceGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, CategoricalLikelihood, ExactGP, LeNet, UNet
from pyrobcnn.prediction.distances import Mahalanobis
from pyrobcnn.prediction.novelty import Familiar
from tests.cases import NETWORK_GUIDES, classifier, convnet, gp_case, images, quiet_fit

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")


def for_vectors(x):
    model = BayesianNetwork(MLP(x.shape[1], widths=[2]), "gaussian")
    return Posterior(model, PointGuide(model)).fit_novelty(x)


def one_hot(odds, rows):
    return torch.eye(len(odds))[torch.multinomial(odds, rows, replacement=True)]


KINDS = {
    "normal": lambda n: torch.randn(n, 5),
    "heavy tails": lambda n: torch.randn(n, 3).exp() ** 2,
    "timestamps": lambda n: 1.7e9 + 1e3 * torch.rand(n, 1).double(),
    "mixed": lambda n: torch.cat([torch.randn(n, 2), (torch.rand(n, 6) < 0.1), torch.ones(n, 1)], 1),
    "wide": lambda n: torch.randn(n, 300),
    "rare levels": lambda n: torch.cat([torch.randn(n, 2), one_hot(torch.arange(1.0, 31) ** -2, n)], 1),
    "sparse flags": lambda n: (torch.rand(n, 200) < torch.logspace(-4, -1, 200)).float(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_about_one_familiar_row_in_twenty_is_above_one(kind):
    novelty = for_vectors(KINDS[kind](1000)).predict(KINDS[kind](4000), 1).novelty
    assert 0.02 < (novelty > 1).double().mean() < 0.08


def test_few_rows_give_the_same_rate_on_average():
    rates = [(for_vectors(torch.randn(30, 4)).predict(torch.randn(200, 4), 1).novelty > 1) for _ in range(30)]
    assert 0.015 < torch.cat(rates).double().mean() < 0.08


def test_it_sees_gaps_extrapolation_and_broken_correlations_despite_a_wild_cell():
    t = torch.cat([torch.rand(300), 2 + torch.rand(300)])
    x = torch.stack([t, 100 * t + torch.randn(600)], 1)
    x[0, 1] = 1e9
    new = torch.tensor([[0.5, 50], [2.5, 250], [1.5, 150], [4, 400], [0.5, 250], [1e30, 0]])
    assert (for_vectors(x).predict(new, 1).novelty > 1).tolist() == [False, False, True, True, True, True]


def test_a_table_of_few_distinct_rows_flags_only_an_unseen_one():
    x = torch.tensor([[0.0, 0], [0, 1], [1, 0]]).repeat(40, 1)
    novelty = for_vectors(x).predict(torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), 1).novelty
    assert (novelty > 1).tolist() == [False, False, False, True]


def test_with_one_cluster_it_is_the_mahalanobis_distance():
    x, new = torch.randn(15, 3).double() @ torch.randn(3, 3).double(), torch.randn(6, 3).double()
    covariance = np.cov(x.T, bias=True)
    precision = np.linalg.inv(covariance + 0.1001 * np.diag(np.diag(covariance)))
    gaps = (new - x.mean(0)).numpy()
    ratios = Mahalanobis.of(x).distances(new) / torch.tensor(gaps @ precision * gaps).sum(1).sqrt()
    assert ratios.tolist() == pytest.approx([ratios[0].item()] * 6, rel=1e-5)


def novelty_of(x, new):
    return Familiar.of(x.double(), None, are_columns=True).novelty(new.double())


@pytest.mark.parametrize("rows", [100, 1000])
@pytest.mark.parametrize("num_others", [0, 2])
def test_a_rare_value_is_familiar_and_one_that_no_row_has_is_not(rows, num_others):
    x = torch.cat([(torch.arange(rows) < 3)[:, None], torch.randn(rows, num_others)], 1)
    new = torch.zeros(5, 1 + num_others)
    new[:, 0] = torch.tensor([0, 1, 0.5, 2, -1])
    novelty = novelty_of(x, new)
    assert (novelty > 1).tolist() == [False, False, True, True, True]
    assert novelty.max() < 1000


def test_a_row_of_a_rare_category_is_as_novel_as_its_other_columns():
    def table(kinds):
        return torch.cat([torch.eye(3)[kinds], torch.randn(len(kinds), 2)], 1)

    x = table(torch.cat([torch.full([3], 2), torch.arange(997) % 2]))
    rare = table(torch.full([500], 2))
    assert (novelty_of(x, rare) > 1).double().mean() < 0.05 + 3 * (0.05 * 0.95 / 500) ** 0.5
    rare[:, 3] += 12
    assert (novelty_of(x, rare) > 1).all()


def test_many_rare_values_in_one_row_are_novel():
    x = torch.cat([torch.eye(10), torch.zeros(990, 10)])
    assert (novelty_of(x, torch.stack([x[0], torch.ones(10)])) > 1).tolist() == [False, True]


@pytest.mark.parametrize("precisions", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_constant_is_familiar_in_either_precision(precisions):
    x, new = (torch.tensor([[0.1, 0.0]], dtype=dtype) for dtype in precisions)
    x = x + torch.randn(60, 1) * torch.tensor([0, 1])
    assert novelty_of(x, new) < 1 < novelty_of(x, new + torch.tensor([1e-6, 0]))


@given(st.floats(-6, 6), st.floats(-1e3, 1e3))
def test_a_columns_units_do_not_matter(log_scale, shift):
    """The columns are continuous, constant, a rare flag, nearly constant, and coarse."""
    generator = torch.Generator().manual_seed(0)
    x = torch.zeros(250, 5).double()
    x[:, 0] = torch.randn(250, generator=generator)
    x[:3, 2] = 1
    x[3, 3] = 7
    x[:, 4] = torch.arange(250) % 4
    new = torch.cat([x[:9], x[9] + 0.3 * torch.eye(5)])
    moved = novelty_of((x + shift) * 10**log_scale, (new + shift) * 10**log_scale)
    torch.testing.assert_close(moved, novelty_of(x, new), rtol=1e-3, atol=1e-3)
    assert (moved[10:] > 1).all()


def test_a_convnet_flags_unseen_digits_and_held_out_rows_set_its_rate():
    digits = load_digits()
    x, y = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    train, held, test = (y < 7).nonzero()[torch.randperm(int((y < 7).sum())), 0].tensor_split([400, 800])
    model = BayesianNetwork(LeNet((1, 8, 8), 7, widths=(8, 16, 48), padding=2))
    posterior = quiet_fit(model, BernoulliGuide(model, 0.1), (x[train], y[train]), epochs=20, lr=0.01)
    assert posterior.predict(x[:2], 2).novelty is None
    posterior.fit_novelty(x[train], x[held])
    familiar, unseen = (posterior.predict(rows, 2).novelty for rows in (x[test], x[y >= 7]))
    assert 0.015 < (familiar > 1).double().mean() < 0.09
    assert scores.auroc(familiar, unseen) > 0.9
    assert (posterior.predict(255 * x[test], 1).novelty > 1).all()
    with pytest.raises(ValueError, match="not the targets"):
        posterior.fit_novelty(x[train], y[train])


@pytest.mark.parametrize("name", NETWORK_GUIDES)
def test_it_depends_on_the_row_alone_and_is_saved(name, tmp_path, monkeypatch):
    x, _ = images(40)
    posterior = Posterior(*classifier(name))
    before = posterior.predict(x, 4, seed=0).probs
    expected = posterior.fit_novelty(x).predict_at_mean(x).novelty
    assert torch.equal(posterior.predict(x, 4, seed=0).probs, before)
    posterior.save(tmp_path / "m")
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 2000)
    for other in (
        posterior,
        load(tmp_path / "m", net=convnet()),
        Ensemble([posterior, Posterior(*classifier())]),
    ):
        for options in ({}, {"joint": True}, {"adaptive": True}):
            torch.testing.assert_close(other.predict(x, 7, **options).novelty, expected, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(other.predict(x[3:4], 2).novelty, expected[3:4], rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:The network fits these targets")
@pytest.mark.parametrize("guide", [BernoulliGuide, MeanFieldGuide, LaplaceGuide])
def test_under_a_bayesian_head_the_body_still_runs_once(guide):
    model, (x, y), seen = BayesianNetwork(convnet(), layers=["7"]), images(), []
    posterior = quiet_fit(model, guide(model), (x, y), epochs=1).fit_novelty(x)
    posterior.model.net[0].register_forward_hook(lambda _, args, output: seen.append(len(output)))
    novelty = posterior.predict(x, 20).novelty
    assert seen == [len(x)]
    torch.testing.assert_close(novelty, posterior.predict_at_mean(x).novelty)


def test_gps_tokens_and_pixels_have_it():
    model, guide, x, y = gp_case("fvssgp")
    exact = ExactGP(2, 2)
    for posterior in (
        Posterior(model, guide),
        quiet_fit(exact, BaselineGuide(exact, restarts=1), (x, y), epochs=1),
    ):
        near, far = posterior.fit_novelty(x).predict(torch.stack([x.mean(0), x.mean(0) + 30])).novelty
        assert near < 1 < far

    words = BayesianNetwork(
        nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 3)), CategoricalLikelihood(class_dim=-1)
    )
    pixels = BayesianNetwork(UNet(1, 2, widths=(6, 6)))
    for model, x, odd in (
        (words, torch.randint(5, (99, 9)), torch.full((1, 9), 19)),
        (pixels, torch.rand(99, 1, 6, 6), torch.full((1, 1, 9, 7), -3.0)),
    ):
        assert Posterior(model, PointGuide(model)).fit_novelty(x).predict(odd, 1).novelty.item() > 1


def test_any_form_of_data_serves_and_a_large_set_is_thinned(monkeypatch):
    monkeypatch.setattr("pyrobcnn.prediction.predictor.MOST_ROWS", 100)
    posterior, (x, y), seen = Posterior(*classifier()), images(400), []
    posterior.predict(x[:1], 1)
    posterior.model.net[0].register_forward_hook(lambda _, args, output: seen.append(len(output)))
    for data in (x.numpy(), TensorDataset(x, y), DataLoader(TensorDataset(x, y), 40, shuffle=True)):
        seen.clear()
        posterior.fit_novelty(data)
        assert sum(seen) == 100
        assert (posterior.predict(x, 1).novelty > 1).double().mean() < 0.15


def test_an_estimator_fits_it_and_warns_only_of_many_novel_rows():
    x = np.random.default_rng(0).normal(size=(300, 2))
    regressor = BayesianRegressor("bernoulli", epochs=2, verbose=False).fit(x[:200], x[:200, 0])
    with warnings.catch_warnings(action="error", category=NoveltyWarning):
        regressor.predict(x[200:])
        assert regressor.predict_distribution(x[:1] + 9).novelty > 1
    with pytest.warns(NoveltyWarning, match="100 of these 100 rows"):
        regressor.predict(x[200:] + 9)


def test_bad_rows_are_refused():
    posterior = for_vectors(torch.randn(9, 2))
    for x, message in (
        (torch.randn(1, 2), "two rows"),
        (torch.full((5, 2), torch.nan), "NaN"),
        (torch.randn(5, 3), "cannot take"),
    ):
        with pytest.raises(ValueError, match=message):
            posterior.fit_novelty(x)
