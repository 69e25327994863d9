"""More than one fit, guide or thread on one model, and rows with weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam
from torch import nn

from pyrobcnn import Posterior, load
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import (
    BaselineGuide,
    BernoulliGuide,
    FactorisedGuide,
    MeanFieldGuide,
    PointGuide,
    VSSGPGuide,
)
from pyrobcnn.models import MLP, SGPR, SVGP, BayesianNetwork, ExactGP, GaussianLikelihood, SpectralGP
from pyrobcnn.training.elbo import elbo_terms
from tests.cases import assert_same_state, classifier, images, quiet_fit, table

X, Y = table(400)
X, Y = (X - 3) / 2, (Y[:, 0] - 5) / 3


def normed():
    torch.manual_seed(0)
    return BayesianNetwork(nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), "student_t")


MODELS = {
    "network": (lambda: BayesianNetwork(MLP(2, widths=[4]), "gaussian").double(), PointGuide),
    "exact": (lambda: ExactGP(2), partial(BaselineGuide, restarts=1)),
    "sgpr": (lambda: SGPR(2, num_inducing=5), partial(BaselineGuide, restarts=1)),
    "svgp": (lambda: SVGP(2, num_inducing=5), partial(BaselineGuide, restarts=1)),
    "vssgp": (lambda: SpectralGP(2, num_features=5), partial(VSSGPGuide, restarts=1)),
    "fvssgp": (
        lambda: SpectralGP(2, num_features=5),
        partial(FactorisedGuide, restarts=1, single_precision=False),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_second_fit_counts_its_own_rows_even_after_saving(name, tmp_path):
    make_model, make_guide = MODELS[name]
    model = make_model()
    quiet_fit(model, guide := make_guide(model), (X[:25], Y[:25]), epochs=1).save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    for pair in ((model, guide), (loaded.model, loaded.guide)):
        assert quiet_fit(*pair, (X, Y), epochs=1).model.num_data == 400


def test_the_second_fit_is_the_posterior_of_its_rows():
    model = ExactGP(2)
    guide = BaselineGuide(model, restarts=1)
    quiet_fit(model, guide, (X[:25], Y[:25]), epochs=1)
    again, fresh = (
        quiet_fit(model, guide, (X, Y)),
        quiet_fit(other := ExactGP(2), BaselineGuide(other, restarts=1), (X, Y)),
    )
    first, second = again.predict(X[:50]), fresh.predict(X[:50])
    assert ((first.mean - second.mean).abs() < 0.2 * second.epistemic_std).all()
    torch.testing.assert_close(first.std, second.std, rtol=0.02, atol=0)


@pytest.mark.filterwarnings("ignore:A not p.d.")
def test_a_refit_escapes_a_length_scale_that_few_rows_drove_away():
    model = ExactGP(2)
    quiet_fit(model, guide := BaselineGuide(model, restarts=1), (X[:5], Y[:5]), epochs=1)
    model.kernels[0].base_kernel.lengthscale = 1e30
    assert scores.rmse(quiet_fit(model, guide, (X[:60], Y[:60])).predict(X[60:]), Y[60:]) < 0.5 * Y.std()


@pytest.mark.parametrize("rows", [10, 100])
def test_a_sampler_after_a_fit_weighs_its_own_rows(rows):
    model, fresh = (
        BayesianNetwork(nn.Linear(2, 1), GaussianLikelihood(learn=False), n) for n in (None, rows)
    )
    quiet_fit(model, PointGuide(model), (X[:30], Y[:30]), epochs=1)
    values = {site: torch.ones(shape) for site, shape in model.latents().items()}
    traces = [
        poutine.trace(poutine.condition(m, values)).get_trace(X[:rows], Y[:rows]) for m in (model, fresh)
    ]
    torch.testing.assert_close(*(trace.log_prob_sum() for trace in traces))


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_large_counts_are_fitted_at_once(likelihood):
    model, y = BayesianNetwork(MLP(2, widths=[8]), likelihood), torch.poisson(2000 * (0.3 * X[:, 0]).exp())
    assert (
        scores.rmse(quiet_fit(model, PointGuide(model), (X, y), epochs=40).predict(X, 1), y) < 0.3 * y.std()
    )


def test_a_num_data_that_the_user_set_is_kept_through_saving(tmp_path):
    model, guide = classifier(rows=24)
    quiet_fit(model, guide, images(), epochs=1).save(tmp_path / "m")
    loaded = load(tmp_path / "m", net=model.net)
    with pytest.warns(UserWarning, match="num_data=24"):
        assert quiet_fit(loaded.model, loaded.guide, images(30), epochs=1).model.num_data == 24


def test_a_second_guide_starts_where_the_first_did_and_the_first_keeps_what_it_learned():
    model, alone, run = normed(), normed(), partial(quiet_fit, data=(X, Y), epochs=2, seed=0)
    first = run(model, guide := BernoulliGuide(model))
    assert_same_state(run(model, MeanFieldGuide(model)), run(alone, MeanFieldGuide(alone)))
    expected = first.predict(X, 3, seed=0).tensors()
    torch.testing.assert_close(
        Posterior(model, guide).predict(X, 3, seed=0).tensors(), expected, rtol=0, atol=0
    )
    assert_same_state(run(model, guide), run(first.model, first.guide))


def test_guides_that_take_turns_under_stock_svi_learn_apart():
    def trained(kinds):
        model = normed()
        model.num_data, guides = 400, [kind(model) for kind in kinds]
        trainers = [SVI(model, guide, Adam({"lr": 0.05}), Trace_ELBO()) for guide in guides]
        for _ in range(3):
            for svi in trainers:
                svi.step(X, Y)
        return Posterior(model, guides[0]).predict(X, 1).tensors()

    torch.testing.assert_close(trained([PointGuide, BernoulliGuide]), trained([PointGuide]))


def test_what_the_user_sets_between_two_guides_is_kept():
    model = normed()
    quiet_fit(model, PointGuide(model), (X, Y), epochs=2)
    model.likelihood.log_noise.data.fill_(3.0)
    model.net[1].requires_grad_(False)
    statistics = model.net[1].running_mean.clone()
    quiet_fit(model, PointGuide(model), (X, Y), epochs=1, lr=1e-9, optimizer=torch.optim.SGD)
    assert model.likelihood.log_noise.item() == pytest.approx(3)
    assert model.likelihood.df.item() == pytest.approx(4)
    assert torch.equal(model.net[1].running_mean, statistics)


@pytest.mark.parametrize("name", MODELS)
def test_a_weight_of_two_is_the_row_twice(name, tmp_path):
    (make_model, make_guide), counts, results = MODELS[name], torch.arange(12) % 3, []
    repeated = torch.arange(12).repeat_interleave(counts)
    for x, y, *weights in ((X[:12], Y[:12], counts), (X[repeated], Y[repeated])):
        torch.manual_seed(0)
        model = make_model()
        model.num_data, guide = 12, make_guide(model)
        guide.start(X[:40], Y[:40])
        loss = sum(elbo_terms(model, guide, x, y, *weights))
        Posterior(model, guide).save(tmp_path / "m")
        results.append([loss, load(tmp_path / "m").predict(X[20:25], 1).tensors()])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["network", "exact", "fvssgp"])
def test_fit_ignores_rows_of_no_weight(name):
    (make_model, make_guide), weights, results = MODELS[name], torch.arange(60) % 4, []
    for wild in (0, 10):
        torch.manual_seed(0)
        model, y = make_model(), Y[:60] + wild * (weights == 0)
        options = {"sample_weight": weights, "batch_size": None if name == "exact" else 16, "seed": 0}
        results.append(
            quiet_fit(model, make_guide(model), (X[:60], y), epochs=2, **options).predict(X[:5], 1).tensors()
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_guide_goes_through_its_life_cycle():
    stages = []

    class Recording(PointGuide):
        started = False

        def build(self):
            stages.append("build")

        def starts(self, x, y, weights=None):
            stages.append(f"start on {len(x)}")
            yield 1

        def condition(self, x, y):
            stages.append(f"step on {len(x)}")

        def finish(self, batches):
            stages.append(f"finish on {sum(len(x) for x, _ in batches)}")

    model, _ = classifier()
    quiet_fit(model, Recording(model), images(), epochs=1, batch_size=12)
    assert stages[:5] == ["build", "start on 24", "step on 12", "step on 12", "finish on 24"]


@pytest.mark.parametrize("family", ["bernoulli", "adopted", "meanfield"])
def test_threads_get_the_answers_that_the_calls_give_in_turn(family):
    posterior, (x, y) = quiet_fit(*classifier(family), images(), epochs=2), images()
    calls = [partial(posterior.predict, x, 5, seed=seed) for seed in range(12)]
    calls += [partial(posterior.predict_at_mean, x[:rows]) for rows in range(1, 13)]
    pairs = [classifier(family), classifier(family)]

    def train():
        return quiet_fit(*pairs.pop(), (x, y), epochs=5, batch_size=8, seed=0).predict_at_mean(x)

    calls = [train, *calls[::2], *calls[1::2]]
    expected = [call().tensors() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        unseeded = [pool.submit(posterior.predict, x, 2) for _ in range(3)]
        found = list(pool.map(lambda call: call().tensors(), calls))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(future.result().probs.isfinite().all() for future in unseeded)


@pytest.mark.parametrize("name", MODELS)
def test_the_mean_and_spread_have_the_gradient_of_their_finite_differences(name):
    make_model, make_guide = MODELS[name]
    model = make_model()
    guide = MeanFieldGuide(model) if name == "network" else make_guide(model)
    posterior = quiet_fit(model, guide, (X[:30], Y[:30]), epochs=1).calibrate(X[30:60], Y[30:60])

    def moments(x):
        p = posterior.predict(x, 5, seed=0, joint=name == "network")
        return p.mean, p.std, p.epistemic_std

    assert torch.autograd.gradcheck(moments, X[60:63].clone().requires_grad_())
    moments(X[:3].clone().requires_grad_())[1].sum().backward()
    assert all(p.grad is None for p in [*posterior.model.parameters(), *posterior.guide.parameters()])
    assert not moments(X[:3])[0].requires_grad


@pytest.mark.parametrize("family", ["bernoulli", "meanfield", "point"])
def test_a_classifiers_saliency_is_the_gradient_of_its_doubt(family):
    model, guide = classifier(family)
    posterior, x = Posterior(model.double(), guide.double()), images(1)[0].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: posterior.predict(x, 3, seed=0).entropy, x, fast_mode=True)


def test_a_gp_has_no_mean_network():
    with pytest.raises(ValueError, match="wraps no network"):
        Posterior(model := ExactGP(1), BaselineGuide(model)).mean_network()
