"""The choice of rows to label, against the definitions of information and the exact GP's closed form."""

import itertools

import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyrobcnn import BayesianRegressor, Ensemble, Posterior, acquire
from pyrobcnn.guides import BaselineGuide, BernoulliGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import MLP, SVGP, BayesianNetwork, ExactGP
from pyrobcnn.prediction.batch_choice import batch_bald, cluster_centres, gaussian_batch_bald
from tests.cases import classifier, gp_case, images, quiet_fit, regressor, table

METHODS = ["diverse", "bald", "batchbald"]


def information(probs, shares, rows):
    """Between the draw and those rows' labels, by listing every labelling."""
    labellings = itertools.product(range(probs.shape[2]), repeat=len(rows))
    given_draw = torch.stack([probs[:, rows, list(labels)].prod(1) for labels in labellings], 1)
    return (shares[:, None] * given_draw * (given_draw / (shares @ given_draw)).log()).sum()


def greedy(probs, shares, count):
    chosen = []
    for _ in range(count):
        left = set(range(probs.shape[1])) - set(chosen)
        chosen.append(max(left, key=lambda row: information(probs, shares, [*chosen, row])))
    return chosen


@given(st.integers(0, 999), st.integers(2, 3))
def test_batchbald_is_the_greedy_choice_by_joint_information(seed, classes):
    torch.manual_seed(seed)
    probs, shares = (2 * torch.randn(6, 7, classes).double()).softmax(2), torch.randn(6).double().softmax(0)
    assert list(batch_bald(probs, shares, 4)) == greedy(probs, shares, 4)


def test_sampled_labellings_lose_little(monkeypatch):
    monkeypatch.setattr("pyrobcnn.prediction.batch_choice._MOST_LABELLINGS", 30)
    probs, shares = (2 * torch.randn(200, 12, 3).double()).softmax(2), torch.full((200,), 1 / 200).double()
    probs[:, 6:] = probs[:, :6]  # so that a careless choice repeats itself
    assert sorted(row % 6 for row in batch_bald(probs, shares, 6)) == list(range(6))


def gaussian_information(covariance, rows):
    """Of the targets at those rows. `covariance` is [N, D, N, D], in units of the noise."""
    size = len(rows) * covariance.shape[1]
    block = covariance[rows][:, :, rows].reshape(size, size)
    return (torch.eye(size) + block).logdet() / 2


def gaussian_greedy(covariance, count):
    chosen = []
    for _ in range(count):
        left = set(range(len(covariance))) - set(chosen)
        chosen.append(max(left, key=lambda row: gaussian_information(covariance, [*chosen, row])))
    return chosen


@given(st.integers(0, 999), st.integers(1, 6))
def test_for_numbers_it_is_the_greedy_choice_by_the_log_determinant(seed, targets):
    roots = torch.randn(8, targets, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    covariance = torch.einsum("ndt,met->ndme", roots, roots)
    assert list(gaussian_batch_bald(roots, 7)) == gaussian_greedy(covariance, 7)


@given(st.integers(0, 999))
def test_each_cluster_gives_its_most_central_row_and_the_heaviest_comes_first(seed):
    torch.manual_seed(seed)
    points = 100 * torch.eye(4).repeat_interleave(9, 0) + torch.randn(36, 4)
    weights = 1 + torch.rand(4, 9).double()
    centres = (weights[..., None] * points.view(4, 9, 4)).sum(1) / weights.sum(1, keepdim=True)
    expected = torch.cdist(centres, points.double()).argmin(1)[weights.sum(1).argsort(descending=True)]
    assert list(cluster_centres(points, weights.flatten(), 4)) == expected.tolist()


def exact_gp():
    """With a gap, a pool, and the posterior covariance there from the textbook formula, over the noise."""
    x = torch.cat([torch.linspace(-3, -1.5, 10), torch.linspace(1, 2, 10)]).double()[:, None]
    model = ExactGP(1, kernel=ScaleKernel(RBFKernel()))
    y = 50 + 10 * ((3 * x).sin() + 0.1 * torch.randn_like(x))
    posterior = quiet_fit(model, BaselineGuide(model, restarts=1), (x, y), seed=0)
    pool = torch.linspace(-3.2, 3.5, 60).double()[:, None]
    model = posterior.model
    with torch.no_grad():
        inputs = model.kernel_inputs(torch.cat([x, pool]))
        prior = model.kernels[0](inputs).to_dense() / model.likelihood.levels[0].noise
    explained = prior[20:, :20] @ torch.linalg.solve(prior[:20, :20] + torch.eye(20), prior[:20, 20:])
    return posterior, pool, (prior[20:, 20:] - explained)[:, None, :, None]


def test_an_exact_gps_batches_hold_the_information_of_its_closed_form():
    posterior, pool, covariance = exact_gp()
    found = {method: acquire(posterior, pool, 6, method=method, seed=0).tolist() for method in METHODS}
    assert found["bald"] == covariance[:, 0, :, 0].diag().topk(6).indices.tolist()
    best = gaussian_information(covariance, gaussian_greedy(covariance, 6))
    shares = {method: gaussian_information(covariance, rows) / best for method, rows in found.items()}
    by_chance = torch.stack([gaussian_information(covariance, torch.randperm(60)[:6]) for _ in range(200)])
    assert shares["batchbald"] > 0.97
    assert shares["diverse"] > max(0.85, shares["bald"], by_chance.quantile(0.9) / best)


def test_a_large_pool_is_never_drawn_at_once(monkeypatch):
    posterior, _, _ = exact_gp()
    pool, sizes, draw = torch.linspace(-3.2, 3.5, 20_000).double()[:, None], [], ExactGP.sample_f
    monkeypatch.setattr("pyrobcnn.prediction.acquisition._JOINT_ROWS", 100)
    monkeypatch.setattr(ExactGP, "sample_f", lambda gp, x, *rest: sizes.append(len(x)) or draw(gp, x, *rest))
    for method, count in (("batchbald", 6), ("diverse", 6), ("diverse", 110)):
        picked = pool[acquire(posterior, pool, count, method=method, seed=0), 0]
        assert len(picked.unique()) == count
        assert ((picked > -1.5) & (picked < 1)).any()
        assert (picked > 2).any()
    assert max(sizes) == 100


def test_noisy_rows_teach_less():
    """The function is as unsure at x as at −x, but the noise grows with x."""
    net = nn.Linear(1, 2)
    net.weight.data, net.bias.data = torch.tensor([[0.0], [2.0]]), torch.zeros(2)
    model = BayesianNetwork(net, "heteroscedastic")
    posterior, pool = Posterior(model, MeanFieldGuide(model)), torch.linspace(-2, 2, 40)[:, None]
    for method in METHODS:
        assert (pool[acquire(posterior, pool, 2, method=method, seed=0)] < 0).all()


def svgp():
    (x, y), model = table(), SVGP(2, 2)
    return quiet_fit(model, BaselineGuide(model, restarts=1), (x, y), epochs=2)


def network(likelihood="gaussian", outputs=2):
    model = BayesianNetwork(MLP(2, outputs, widths=[30]), likelihood)
    return Posterior(model, BernoulliGuide(model, 0.2))


PREDICTORS = {
    "classifier": lambda: network("categorical", 3),
    "one logit": lambda: network("binary", 1),
    "counts": lambda: network("poisson", 1),
    "svgp": svgp,
    "spectral": lambda: Posterior(*gp_case("fvssgp")[:2]),
    "ensemble": lambda: Ensemble([network(), network()], [1, 3]),
}


@pytest.mark.parametrize("method", ["diverse", "batchbald"])
@pytest.mark.parametrize("name", PREDICTORS)
def test_any_batch_size_takes_no_copy_until_it_must(name, method):
    predictor, pool = PREDICTORS[name](), table(8)[0].repeat(3, 1)
    for count in (1, 7, 8, 20, 24):
        picks = acquire(predictor, pool, count, method=method, num_samples=20, seed=count)
        assert len(picks.unique()) == count
        assert len((picks[:8] % 8).unique()) == min(8, count)


def test_bald_takes_near_copies_of_one_row_and_the_others_do_not():
    posterior, (x, _) = Posterior(*classifier()), images(8)
    posterior.calibration = 0.02
    best = posterior.predict(x, 4000).mutual_information.argmax()
    pool = torch.cat([x[best] + 1e-4 * torch.randn(5, 2, 5, 5), x[torch.arange(8) != best]])
    assert (acquire(posterior, pool, 3, method="bald", num_samples=20000) < 5).all()
    assert (acquire(posterior, pool, 3, method="batchbald", num_samples=300) < 5).sum() == 1
    assert (acquire(posterior, pool, 3) < 5).sum() <= 1


def test_the_default_does_not_favour_rows_of_large_norm():
    """Dropout's noise grows with the activations, so BALD takes the larger of two rows that point alike."""
    posterior, directions = network("categorical", 3), nn.functional.normalize(torch.randn(200, 2))
    pool = torch.cat([directions, 10 * directions])
    assert (acquire(posterior, pool, 20, method="bald", seed=0) >= 200).all()
    assert (acquire(posterior, pool, 20, seed=0) >= 200).sum() <= 10


def test_a_loader_gives_what_its_rows_do():
    posterior, pool = Posterior(*gp_case("fvssgp")[:2]), table(50)[0]
    loader = DataLoader(TensorDataset(pool), batch_size=7)
    for method in METHODS:
        assert torch.equal(*(acquire(posterior, x, 5, method=method, seed=0) for x in (pool, loader)))


def test_an_estimators_model_takes_a_raw_table_with_empty_cells():
    x, y = table(60)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": ["p", "q"] * 30})
    estimator = BayesianRegressor(epochs=5, random_state=0, verbose=False).fit(frame, y[:, 0].exp().numpy())
    frame.loc[::5, "a"] = None
    for method in METHODS:
        assert len(acquire(estimator.posterior_, frame, 9, method=method).unique()) == 9
    with pytest.raises(TypeError, match="posterior_"):
        acquire(estimator, frame, 9)


def test_an_ensembles_weights_count():
    members, (x, _) = [Posterior(*classifier("point")) for _ in range(3)], images()
    for member in members[1:]:
        member.guide.mean_weights()["7.weight"].data += torch.randn(
            3, 8, generator=torch.Generator().manual_seed(members.index(member))
        )
    ensemble = Ensemble(members, [1, 20, 3])
    expected = ensemble.predict(x, 1).mutual_information.topk(10).indices
    assert torch.equal(acquire(ensemble, x, 10, method="bald", num_samples=1), expected)


def test_a_seed_repeats_it_and_bad_requests_are_named():
    posterior, (x, _) = Posterior(*classifier()), images()
    assert torch.equal(*(acquire(posterior, x, 9, seed=1) for _ in range(2)))
    for other, pool, count, message in (
        (posterior, x, 25, "The pool has 24 rows"),
        (Posterior(*classifier("point")), x, 2, "Bayesian guide"),
        (Posterior(*regressor(PointGuide)), torch.randn(5, 1), 2, "Bayesian guide"),
        (network("binary", 3), torch.randn(5, 2), 2, "one class for each row"),
    ):
        with pytest.raises(ValueError, match=message):
            acquire(other, pool, count)
