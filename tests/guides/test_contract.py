"""What every guide promises. A new guide gets all of these by joining `CASES`."""

import copy
import pickle
from functools import partial

import pyro
import pytest
import torch
from pyro.distributions import Laplace, Normal, StudentT
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.optim import Adam

from pyrobcnn import Posterior, load
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, LaplaceGuide
from pyrobcnn.models import SVGP, BayesianNetwork, ExactGP, SpectralGP
from pyrobcnn.training.elbo import elbo_terms
from pyrobcnn.training.optimisers import trainable
from tests.cases import (
    GP_CASES,
    NETWORK_GUIDES,
    assert_same_mean,
    assert_same_moments,
    assert_samples_agree,
    classifier,
    convnet,
    gp_case,
    images,
    quiet_fit,
    table,
)


def network_case(name):
    return *classifier(name), *images()


def laplace_case(kind):
    torch.manual_seed(0)
    model, (x, y) = BayesianNetwork(convnet(), "categorical", 24), images()
    options = {"all_layers": True} if kind == "linearised" else {"covariance": kind}
    guide = LaplaceGuide(model, tune_prior=False, **options)
    guide.finish([(x, y)])
    return model, guide, x, y


def backstop_case(name):
    model, guide, x, y = gp_case(name)
    guide.finish([(x, y)])
    guide.backstop.least_share.fill_(0.4)  # so that both have a part
    return model, guide, x, y


def baseline_case(make_model, likelihood):
    torch.manual_seed(0)
    model, (x, y) = make_model(2, 2, likelihood=likelihood, num_data=24), table()
    y = y if likelihood == "gaussian" else (y[:, 0] > 5).long()
    guide = BaselineGuide(model, restarts=1)
    quiet_fit(model, guide, (x, y), epochs=2, optimizer=torch.optim.Adam, lr=0.02)
    return model, guide, x, y


def gp_on_network_case(make_model, make_guide):
    torch.manual_seed(0)
    model, (x, y) = make_model(3, 3, likelihood="categorical", net=convnet(), num_data=24), images()
    guide = make_guide(model)
    guide.start(x, y)
    SVI(model, guide, Adam({"lr": 0.02}), Trace_ELBO()).step(x, y)  # at the prior, most gradients are 0
    return model, guide, x, y


def prior_case(name, prior):
    """Mean field is started, so that it runs with its restraint."""
    torch.manual_seed(0)
    model, (x, y) = BayesianNetwork(convnet(), "categorical", 24, prior=prior), images()
    guide = NETWORK_GUIDES[name](model)
    guide.start(x, y)
    return model, guide, x, y


PRIORS = {
    "meanfield": {"0": "learned", "4": StudentT(4.0, 0.0, 0.5), "7.weight": Normal(0.1, 0.5)},
    "concrete": Laplace(0.0, 0.5),
}
CASES = {name: partial(network_case, name) for name in NETWORK_GUIDES}
CASES |= {f"laplace {kind}": partial(laplace_case, kind) for kind in ("full", "kronecker", "linearised")}
CASES |= {f"{name} with a prior": partial(prior_case, name, prior) for name, prior in PRIORS.items()}
CASES |= {name: partial(gp_case, name) for name in GP_CASES}
CASES |= {f"{name} with a backstop": partial(backstop_case, name) for name in ("vssgp", "classifier")}
CASES["fvssgp on a network"] = partial(
    gp_on_network_case, partial(SpectralGP, num_features=6), FactorisedGuide
)
BASELINES = {
    "averaged exact": partial(baseline_case, ExactGP, "gaussian"),
    "exact classifier": partial(baseline_case, ExactGP, "categorical"),
    "svgp classifier": partial(baseline_case, partial(SVGP, num_inducing=6), "categorical"),
    "svgp on a network": partial(gp_on_network_case, partial(SVGP, num_inducing=6), BaselineGuide),
}


@pytest.fixture(params=CASES | BASELINES)
def case(request):
    return (CASES | BASELINES)[request.param]()


@pytest.fixture(params=CASES)
def own_case(request):
    """GPyTorch draws for the rows that it is given, adds jitter, switches its own mode, and reads values."""
    return CASES[request.param]()


def stock_draws(model, guide, x, num_samples, parallel=True):
    return Predictive(model, guide=guide, num_samples=num_samples, return_sites=["f"], parallel=parallel)(x)[
        "f"
    ]


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_stock_svi_trains_every_parameter_and_leaves_the_store_empty(case, elbo):
    model, guide, x, y = case
    svi = SVI(model, guide, Adam({"lr": 0.02}), elbo())
    before = [p.detach().clone() for p in trainable(guide)]
    losses = [svi.step(x, y) for _ in range(20)]
    assert sum(losses[-5:]) < sum(losses[:5])
    assert not any(torch.equal(old, new) for old, new in zip(before, trainable(guide), strict=True))
    assert not pyro.get_param_store().keys()


def test_the_loss_of_fit_is_the_stock_loss(case):
    model, guide, x, y = case
    results = []
    for loss in (lambda *a: sum(elbo_terms(*a)), TraceMeanField_ELBO().differentiable_loss):
        torch.manual_seed(1)
        value = loss(model, guide, x, y)
        results.append((value, torch.autograd.grad(value, trainable(guide))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_both_stock_losses_and_vectorised_particles_agree(case):
    model, guide, x, y = case
    vectorised = Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1)
    first, *others = (
        torch.tensor([elbo.differentiable_loss(model, guide, x, y).item() for _ in range(15)])
        for elbo in (Trace_ELBO(), TraceMeanField_ELBO(), vectorised)
    )
    for other in others:
        assert_same_mean(first / first.mean(), other / first.mean())


def test_predict_and_both_kinds_of_predictive_draw_from_one_distribution(case):
    model, guide, x, _ = case
    oracle = stock_draws(model, guide, x[:2], 100, parallel=False)
    parallel = stock_draws(model, guide, x[:2], 1500)
    assert oracle.shape[:2] == (100, 2)
    assert parallel.shape[1:] == oracle.shape[1:]
    assert_same_moments(parallel, oracle)
    for joint in (False, True):
        fast = Posterior(model, guide).predict(x[:2], 1500, return_samples=True, joint=joint)
        assert_same_moments(fast.samples, parallel)


@pytest.mark.parametrize("calibration", [1.0, 1.6])
def test_samples_agree_with_the_marginals(case, calibration):
    model, guide, x, _ = case
    posterior = Posterior(model, guide)
    posterior.calibration = calibration
    assert_samples_agree(posterior, x[:2])


def test_a_sample_is_one_function_and_has_a_gradient(own_case):
    model, guide, x, _ = own_case
    twice = x[[0, 0]].clone().requires_grad_()
    functions = Posterior(model, guide).sample(twice, 3, noise=False, seed=0)
    torch.testing.assert_close(functions[:, 0], functions[:, 1], rtol=1e-4, atol=1e-4)
    (gradient,) = torch.autograd.grad(functions[:, 0, 0].sum(), twice)
    assert gradient[0].abs().sum() > 0


def test_sampling_changes_no_state_and_ignores_the_mode(own_case):
    model, guide, x, y = own_case
    posterior = Posterior(model, guide)
    before = copy.deepcopy([model.state_dict(), guide.state_dict()])
    results = []
    for training in (True, False):
        model.train(training)
        results.append(posterior.predict(x[:1], 8, seed=0).tensors())
        stock_draws(model, guide, x[:1], 2, parallel=False)
        SVI(model, guide, Adam({}), Trace_ELBO()).evaluate_loss(x[:5], y[:5])
        assert all(module.training == training for module in model.modules())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close([model.state_dict(), guide.state_dict()], before, rtol=0, atol=0)


def test_a_joint_draw_is_one_function_across_chunks_and_calls(own_case, monkeypatch):
    model, guide, x, _ = own_case
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 2000)
    predict = partial(Posterior(model, guide).predict, num_samples=5, seed=3, joint=True, return_samples=True)
    equal_rows = predict(x[:1].expand(40, *x.shape[1:])).samples
    torch.testing.assert_close(equal_rows, predict(x[:1]).samples.expand_as(equal_rows), rtol=1e-4, atol=1e-4)


def test_a_saved_pickled_or_copied_posterior_predicts_the_same(case, tmp_path):
    model, guide, x, y = case
    posterior = quiet_fit(model, guide, (x, y), epochs=2, seed=0).calibrate(x, y, num_samples=5)
    posterior.save(tmp_path / "m.safetensors")
    loaded = load(tmp_path / "m.safetensors", net=convnet() if getattr(model, "net", None) else None)
    for other in (loaded, pickle.loads(pickle.dumps(posterior))):
        assert type(other.guide) is type(guide)
        assert other.history == posterior.history
        expected = posterior.predict(x, 5, seed=1).tensors()
        torch.testing.assert_close(other.predict(x, 5, seed=1).tensors(), expected, rtol=0, atol=0)


def test_double_precision_reaches_every_tensor(case):
    model, guide, x, y = case
    posterior = quiet_fit(model.double(), guide.double(), (x, y), epochs=1)
    assert {term.dtype for term in elbo_terms(model, guide, x, y)} == {torch.float64}
    assert stock_draws(model, guide, x, 2).dtype == torch.float64
    assert posterior.predict(x, 2).log_prob(y).dtype == torch.float64


def test_a_step_makes_no_tensor_on_the_wrong_device_and_reads_none(own_case):
    model, guide, x, y = own_case
    terms = elbo_terms(model.to("meta"), guide.to("meta"), x.to("meta"), y.to("meta"))
    sum(terms).backward()
    assert all(p.grad.is_meta for p in trainable(guide))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_repeats_a_run_and_agrees_with_the_cpu(case, tmp_path):
    model, guide, x, y = case
    first, second = (
        quiet_fit(*copy.deepcopy((model, guide)), (x, y), epochs=2, seed=0, device="cuda") for _ in range(2)
    )
    assert first.history.loss == pytest.approx(second.history.loss, rel=1e-4)
    assert first.predict(x.cuda(), 2).log_prob(y).is_cuda
    assert stock_draws(first.model, first.guide, x.cuda(), 2).is_cuda
    on_gpu = first.predict(x[:2], 1500, return_samples=True).samples
    first.save(tmp_path / "m.safetensors")
    on_cpu = load(tmp_path / "m.safetensors", net=convnet() if getattr(model, "net", None) else None)
    assert_same_moments(
        on_gpu.round(decimals=2), on_cpu.predict(x[:2], 1500, return_samples=True).samples.round(decimals=2)
    )
