"""The default model of a table."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Predictive, Trace_ELBO
from scipy import stats
from torch.distributions import Normal, kl_divergence

from pyrobcnn import BayesianClassifier, BayesianRegressor, load
from pyrobcnn.estimators.tables.auto import stacking_weights
from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.likelihoods.belief import Gaussian
from pyrobcnn.likelihoods.censored import CensoredMixtureLikelihood
from pyrobcnn.likelihoods.warp import Warp, Warped
from pyrobcnn.models.table import TableModel, TableNet
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.seeding import Stream
from pyrobcnn.training.folds import deal, fold_of_each_row
from pyrobcnn.training.horseshoe import sample_horseshoe
from pyrobcnn.training.member_steps import MemberSteps
from tests import cases
from tests.cases import assert_same_mean, assert_same_moments

Regressor = partial(BayesianRegressor, random_state=0, verbose=False, device="cpu", widths=[32])
Classifier = partial(BayesianClassifier, random_state=0, verbose=False, device="cpu", widths=[32])


def assert_covers(regressor, x, y, rows_behind):
    """The 50% and 95% intervals hold those shares of the targets, within three standard errors either way.

    The coverage errs through the test rows, and through those that the spread was learned from. Where targets
    repeat, an interval holds at least its share with its ends, and at most its share without them.
    """
    for level in (0.5, 0.95):
        lower, upper = regressor.predict_interval(x, level)
        standard_error = math.sqrt(level * (1 - level) * (1 / len(y) + 1 / rows_behind))
        assert ((lower <= y) & (y <= upper)).mean() > level - 3 * standard_error
        assert ((lower < y) & (y < upper)).mean() < level + 3 * standard_error


def members(drop_prob):
    net = TableNet(3, 9, numeric=[0, 2], widths=[4, 5])
    model = TableModel(net, CensoredMixtureLikelihood(), num_data=70, prior_scale=0.7).double()
    guide = MembersGuide(model, {"hidden.0": drop_prob, "hidden.1": drop_prob}, members=3)
    for weight in guide.parameters():
        weight.data.normal_()
    return model, guide


@pytest.mark.parametrize("drop_prob", [0.0, 0.3])
def test_the_written_out_gradient_is_that_of_stock_svi(drop_prob, monkeypatch):
    for module in ("passes.masks", "training.member_steps"):  # the same masks in both
        monkeypatch.setattr(
            f"pyrobcnn.{module}.scaled_mask",
            lambda shape, drop_prob, dtype, device: torch.full(shape, 1 + drop_prob, dtype=dtype),
        )
    model, guide = members(drop_prob)
    x, y = torch.randn(2, 6, 3, dtype=torch.float64)
    batches = torch.tensor([[0, 1, 2, 3], [2, 3, 4, 5], [0, 0, 4, 5]])
    shares = torch.stack([batch.bincount(minlength=6) for batch in batches], 1).double() * 6 / 4
    each = guide.together()
    loss = Trace_ELBO(max_plate_nesting=2).differentiable_loss(each(model), each(guide), x, y[:, :1], shares)
    expected = torch.autograd.grad(loss / 70, list(guide.mean_weights().values()))
    steps = MemberSteps(guide, Stream(0))
    steps.backward(x[batches], y[batches, :1])
    torch.testing.assert_close(
        [w.grad + steps.decay(name) * w for name, w in steps.weights.items()], expected
    )


def test_idle_embeddings_get_the_gradient_of_a_quarter_of_their_kl():
    net = TableNet(2, 9, numeric=[], widths=[4], num_embedded=1, num_slots=5)
    model = TableModel(net, CensoredMixtureLikelihood(), num_data=70)
    steps = MemberSteps(MembersGuide(model, {}, members=3), Stream(0))
    means = steps.weights["embeddings"]
    steps.backward(torch.zeros(3, 6, 2), torch.randn(3, 6, 1))  # no row has a slot
    kl = kl_divergence(Normal(means, steps.log_spreads.exp()), Normal(0.0, 1.0)).sum()
    expected = torch.autograd.grad(kl / 4 / 70, [means, steps.log_spreads])
    found = (means.grad + steps.decay("embeddings") * means, steps.log_spreads.grad)
    torch.testing.assert_close(found, expected)


def test_the_members_draw_as_they_do_under_predictive():
    (model, guide), x = members(0.3), torch.randn(2, 3, dtype=torch.float64)
    oracle = Predictive(model, guide=guide, num_samples=1500, parallel=True)(x)["f"]
    assert_same_moments(Posterior(model, guide).predict(x, 1500, return_samples=True).samples, oracle)


@given(st.floats(-30, 30), st.sampled_from([0.0, 1e-4, 0.5, math.inf]))
def test_a_range_is_scored_by_its_mass_and_a_point_by_its_density(upper, width):
    likelihood, f = CensoredMixtureLikelihood(least_spread=0.1), torch.randn(1, 9, dtype=torch.float64)
    logits, means, spreads = (values.flatten().numpy() for values in likelihood.components(f))
    each = stats.norm(means, spreads)
    if upper > 0 and width < math.inf:
        mass = each.sf(upper - width) - each.sf(upper)
    else:
        mass = each.cdf(upper) - each.cdf(upper - width)
    expected = (mass if width else each.pdf(upper)) @ np.exp(logits) / np.exp(logits).sum()
    found = likelihood.log_likelihood(f, torch.tensor([[[upper - width, upper]]], dtype=torch.float64))
    assert found.exp().item() == pytest.approx(expected, rel=1e-3, abs=1e-300)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("centre", [-0.5, 2.0, 30.0])
def test_a_warped_belief_is_that_of_warped_draws(whole, centre):
    mean, one = torch.full((1, 1), centre, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    warp = Warp(knee=2 * one, top=20 * one, floor=0 * one, whole=whole)
    belief, y = (
        Warped(Gaussian(mean, 1.5 * one[None], one[None]), warp),
        warp.targets(centre + 1.5 * torch.randn(20_000, 1).double()),
    )
    found, variance, _ = belief.moments
    point = belief.quantile(0.7)
    pairs = [(y, found), ((y - found) ** 2, variance), (y <= point, belief.cdf(point))]
    for value in (0 * point, point) if whole else (0 * point,):
        pairs.append((y == value, belief.log_prob(value).exp()))
    for draws, expected in pairs:
        assert_same_mean(draws, expected.expand(2, 1))
    if not whole and point > 0:
        slope = (belief.cdf(point + 1e-5) - belief.cdf(point - 1e-5)) / 2e-5
        torch.testing.assert_close(belief.log_prob(point).exp(), slope[0])


def test_a_slight_component_cannot_drag_the_mean_away():
    f = torch.tensor([[0.0, 0.0, -4.0, 0.0, 0.0, 1e4, 0.0, 0.0, 1e4]])
    belief, share = CensoredMixtureLikelihood(span=[-2, 2])(f), f[0, :3].softmax(0)[2].item()
    assert belief.mean.item() == pytest.approx(4 * share)
    assert belief.stddev.item() < 2


def test_the_horseshoe_finds_least_squares_where_the_rows_leave_no_doubt():
    x = torch.randn(400, 2, dtype=torch.float64)
    y = x @ torch.tensor([1.0, -1.0]).double() + 0.3 * torch.randn(400)
    slopes, _, noise = (
        draws[0] for draws in sample_horseshoe(x, y, torch.ones(1, 400).double(), np.random.default_rng(0))
    )
    centred = x - x.mean(0)
    covariance = (centred.T @ centred).inverse()
    best = covariance @ centred.T @ y
    assert_same_mean(slopes, best.expand(2, 2))
    assert_same_mean((slopes - best) ** 2, (covariance.diag() * noise.square().mean()).expand(2, 2))
    assert_same_mean(noise, (y - centred @ best).std().expand(2))


def test_stacking_recovers_the_weights_of_a_true_mixture():
    y = torch.randn(4000).double() + 4 * (torch.rand(4000) < 0.3)
    log_probs = {name: -((y - mean) ** 2) / 2 for name, mean in (("near", 0), ("far", 4), ("wrong", 20))}
    weights = stacking_weights(log_probs, torch.ones(4000).double())
    assert weights == pytest.approx({"near": 0.7, "far": 0.3}, abs=4.5 * (0.21 / 4000) ** 0.5)


TARGETS = {
    "skewed": lambda rng, f: np.exp(f + 0.7 * rng.normal(size=len(f))),
    "counts": lambda rng, f: rng.poisson(np.exp(f)),
    "zeros": lambda rng, f: 100 * rng.gamma(2, np.exp(f)) * (rng.random(len(f)) < 0.6),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_intervals_stay_in_the_support_and_hold(kind, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 2))
    y = TARGETS[kind](rng, 0.8 * x[:, 0])
    regressor = Regressor(num_samples=20).fit(x[:1100], y[:1100])
    quantiles = regressor.predict_quantiles(x[1100:], [0.001, 0.25, 0.9])
    assert quantiles.min() >= 0
    assert (quantiles == quantiles.round()).all() == (kind == "counts")
    assert (quantiles[:, 1] == 0).mean() > 0.9 or kind != "zeros"
    assert "never negative" in regressor.chosen_
    assert_covers(regressor, x[1100:], y[1100:], 1100)
    assert regressor.held_out_scores().beats_baseline
    regressor.save(tmp_path / "m")
    loaded = load(tmp_path / "m").predict(x[1100:], 20, seed=regressor.seed_, joint=True)
    np.testing.assert_allclose(loaded.quantile(0.9)[:, 0], quantiles[:, 2])


def test_noise_that_varies_is_learned_on_a_small_table():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (200, 1))
    regressor = Regressor().fit(x, x[:, 0] + np.where(x[:, 0] > 0, 1, 0.1) * rng.normal(size=200))
    quiet, loud = regressor.predict([[-0.5], [0.5]], return_std=True)[1]
    assert loud > 3 * quiet
    assert max(regressor.selection_, key=regressor.selection_.get) == "networks"


def test_a_wide_table_gets_the_sparse_model():
    """Coverage varies much from one table of 50 rows to the next, so it is pooled over four."""
    inside = {0.5: [], 0.95: []}
    for rng in map(np.random.default_rng, range(4)):
        x = rng.normal(size=(350, 150))
        y = x[:, :3] @ [2, -1.5, 1] + 0.5 * rng.normal(size=350)
        regressor = Regressor(epochs=30).fit(x[:50], y[:50])
        assert regressor.weights_["linear"] > 0.5
        assert regressor.score(x[50:], y[50:]) > 0.9
        for level, found in inside.items():
            lower, upper = regressor.predict_interval(x[50:], level)
            found.append((lower <= y[50:]) & (y[50:] <= upper))
    for level, found in inside.items():
        cases.assert_covers(found, level, training_rows=4 * 50)


@pytest.mark.parametrize("method", ["auto", "concrete"])
def test_copies_of_rows_are_held_out_together(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(450, 20))
    y = x[:, 0] + rng.normal(size=450)
    regressor = Regressor(method, epochs=30).fit(np.tile(x[:150], (6, 1)), np.tile(y[:150], 6))
    assert_covers(regressor, x[150:], y[150:], 30)


def test_equal_rows_of_a_coarse_table_are_separate_observations():
    x, y = torch.tensor([[0.0], [0.0], [1.0], [1.0]]).double(), torch.tensor([0, 1, 0, 1])
    counts = torch.tensor([40, 10, 5, 45])
    folds = deal(x, y, counts.double(), 0, stratify=True)
    assert folds.size == 100
    torch.testing.assert_close(folds.held, torch.full((4, 5), 0.2).double())
    rows = torch.arange(4).repeat_interleave(counts)
    assert fold_of_each_row(x[rows], y[rows], 5, 0, stratify=True).bincount().tolist() == [20] * 5
    found = Classifier().fit(x[rows], y[rows]).predict_proba([[0], [1]])[:, 1]
    assert found == pytest.approx([0.2, 0.9], abs=(0.16 / 50) ** 0.5)


def test_a_constant_target_is_pointed_out_and_predicted():
    x = np.random.default_rng(0).normal(size=(30, 2))
    with pytest.warns(UserWarning, match="one value in every row"):
        regressor = Regressor(epochs=5).fit(x, np.full(30, 2.5))
    assert regressor.predict(x) == pytest.approx(2.5)


@pytest.mark.parametrize(
    "likelihood", ["gaussian", "student_t", "heteroscedastic", "mixture", "poisson", "negative_binomial"]
)
def test_a_named_likelihood_on_two_targets(likelihood):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))
    y = rng.poisson(50 * np.exp(0.5 * x))
    regressor = Regressor(likelihood=likelihood, epochs=60, num_samples=10).fit(x, y)
    assert regressor.score(x, y) > 0.8
    assert regressor.predict_quantiles(x[:3], [0.1, 0.5, 0.9]).shape == (3, 2, 3)
    assert (
        type(regressor.posterior_.model.likelihood).__name__.lower()
        == likelihood.replace("_", "") + "likelihood"
    )


def test_a_named_count_likelihood_keeps_its_mean_and_warns_when_too_narrow():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 2)), rng.poisson(8, 300) * (rng.random(300) < 0.25)
    with pytest.warns(UserWarning, match="vary more than poisson allows"):
        regressor = Regressor(likelihood="poisson", epochs=20, num_samples=10).fit(x, y)
    assert regressor.predict(x).mean() == pytest.approx(y.mean(), abs=2 * y.std() / 300**0.5)


def test_a_rare_class_is_learned_and_a_lone_one_keeps_its_column():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 2)), np.array(["usual"] * 393 + ["rare"] * 6 + ["lone"])
    x[y == "rare"] += 6
    classifier = Classifier().fit(x, y)
    assert classifier.predict([[6, 6], [0, 0]]).tolist() == ["rare", "usual"]
    assert classifier.predict_proba(x[-1:]).min() > 0


def test_conformal_intervals_and_sets_hold_exactly_their_share_of_the_rows_that_set_them(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(159, 2))
    y = x[:, 0] + rng.normal(size=159) * np.where(np.arange(159) < 60, 1, 1.5)
    regressor = Regressor(epochs=5, num_samples=10).fit(x[:60], y[:60]).conformalize(x[60:], y[60:])
    lower, upper = regressor.predict_interval(x[60:], 0.9)
    assert ((lower <= y[60:]) & (y[60:] <= upper)).sum() == 90  # ⌈(99 + 1) · 0.9⌉, which is the guarantee
    regressor.save(tmp_path / "m")
    np.testing.assert_allclose(load(tmp_path / "m").predict_interval(x[60:], 0.9)[0][:, 0], lower)
    with pytest.raises(ValueError, match="at least 199 held-out rows"):
        regressor.predict_interval(x, 0.995)

    labels = np.array(["a", "b", "c"])[np.digitize(y, [-0.5, 0.5])]
    classifier = Classifier(epochs=20, num_samples=10).fit(x[:60], labels[:60])
    with pytest.raises(ValueError, match="conformalize"):
        classifier.predict_set(x)
    sets = classifier.conformalize(x[60:], labels[60:]).predict_set(x[60:], 0.8)
    assert (sets & (classifier.classes_ == labels[60:, None])).sum() == 80


def test_the_saved_model_of_mostly_zero_targets_keeps_their_mean():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4600, 3))
    y = (rng.random(4600) < 0.3) * rng.lognormal(5 + x[:, 0] / 2, 0.7)
    regressor = BayesianRegressor(random_state=0, verbose=False).fit(x[:600], y[:600])
    standard_error = y.std() / math.sqrt(600)
    assert regressor.predict(x[600:]).mean() == pytest.approx(y[600:].mean(), abs=3 * standard_error)
    assert (y[600:] > regressor.predict_interval(x[600:])[1]).mean() < 0.025 + 3 * math.sqrt(0.025 / 600)

    usual = regressor.predict(x[600:]).mean()
    regressor.posterior_.calibration *= 1.1
    assert usual < regressor.predict(x[600:]).mean() < 1.2 * usual  # a lognormal's would rise by 5%
