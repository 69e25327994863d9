"""Every guide honours a network's prior, or refuses it."""

import itertools
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import MCMC, NUTS, autoguide
from torch import nn

from pyrobcnn import Posterior, load
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, LaplaceGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, GaussianLikelihood
from pyrobcnn.training.elbo import elbo_terms
from tests.cases import NETWORK_GUIDES, assert_same_mean, convnet, images, quiet_fit

X = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
Y = X[:, :1]
MIXTURE = dist.MixtureSameFamily(
    dist.Categorical(torch.tensor([0.3, 0.7])), dist.Normal(torch.zeros(2), torch.tensor([1.0, 0.1]))
)


def overriding(make):
    class Own(BayesianNetwork):
        def prior(self, name):
            return make(self.net.get_parameter(name))

    return Own


def whole(d):
    return lambda weight: d.expand(weight.shape).to_event(weight.ndim)


def small(kind=BayesianNetwork, **options):
    return kind(MLP(2, widths=[3]), "gaussian", 12, **options)


@pytest.mark.parametrize("name", NETWORK_GUIDES)
def test_one_prior_has_one_kl_however_it_is_stated(name):
    net, gaussian, laplace = convnet(), dist.Normal(0.0, 0.25), dist.Laplace(0.0, 0.25)

    def kl(kind=BayesianNetwork, **options):
        model = kind(net, num_data=24, **options)
        return elbo_terms(model, NETWORK_GUIDES[name](model), *images())[1].item()

    expected = pytest.approx(kl(prior_scale=0.25), rel=1e-5)
    assert kl(prior=gaussian) == expected
    assert kl(prior=torch.distributions.Normal(0.0, 0.25)) == expected
    assert kl(prior={"4": gaussian}, prior_scale=0.25) == expected
    assert kl(overriding(whole(gaussian))) == expected
    assert kl(prior=laplace) != expected
    assert kl(prior=laplace) == pytest.approx(kl(overriding(whole(laplace))), rel=1e-5)


@pytest.mark.parametrize("guide", [BernoulliGuide, ConcreteGuide])
@given(
    drop=st.floats(0.05, 0.9), prior=st.sampled_from([dist.Laplace(0.2, 0.5), dist.Normal(1.0, 2.0), MIXTURE])
)
def test_the_kl_of_masks_is_the_sum_over_every_mask(guide, drop, prior):
    model = BayesianNetwork(nn.Linear(2, 3, bias=False), "gaussian", 12, prior=prior)
    expected = 0.0
    for kept in itertools.product([0, 1], repeat=2):
        chance = math.prod(1 - drop if z else drop for z in kept)
        weight = model.net.weight * torch.tensor(kept) / (1 - drop)
        expected += chance * (math.log(chance) - prior.log_prob(weight).sum().item())
    kl = elbo_terms(model, guide(model, drop), X, Y.expand(-1, 3))[1]
    assert kl.item() == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_the_most_specific_name_wins_and_the_rest_keep_the_default():
    model = small(prior={"hidden.0.bias": dist.Cauchy(0.0, 1.0), "hidden": "learned"}, prior_scale=0.5)
    at_zero = {
        name: model.prior(name).log_prob(0 * w).item() / w.numel() for name, w in model.net.named_parameters()
    }
    gaussian = -math.log(0.5 * math.sqrt(2 * math.pi))
    assert at_zero == pytest.approx(dict.fromkeys(at_zero, gaussian) | {"hidden.0.bias": -math.log(math.pi)})
    assert model.learned_scales() == {"hidden.0": 0.5}


@pytest.mark.parametrize("guide", [PointGuide, MeanFieldGuide, autoguide.AutoDelta, autoguide.AutoNormal])
def test_with_no_information_the_weights_go_to_the_prior(guide):
    likelihood = GaussianLikelihood(noise=1e4, learn=False)
    model = BayesianNetwork(nn.Linear(2, 1), likelihood, prior=dist.Laplace(3.0, 0.05))
    posterior = quiet_fit(model, guide(model), (X, Y), epochs=150, lr=0.1, seed=0)
    assert (posterior.mean_network().weight - 3).abs().max() < 0.05


def test_nuts_samples_a_bounded_prior():
    model = BayesianNetwork(nn.Linear(2, 1), "gaussian", 12, prior=dist.Uniform(2.0, 3.0))
    mcmc = MCMC(NUTS(model, max_tree_depth=2), num_samples=5, warmup_steps=5, disable_progbar=True)
    mcmc.run(X, Y)
    assert all(((draws > 2) & (draws < 3)).all() for draws in mcmc.get_samples().values())


@pytest.mark.parametrize(
    "prior",
    [
        MIXTURE,
        dist.StudentT(3.0, 0.0, 0.5),
        "learned",
        {
            "hidden.0.weight": dist.Normal(torch.ones(3, 2), torch.tensor([1.0, 2.0])).to_event(2),
            "out": "learned",
        },
    ],
)
def test_a_prior_is_saved_resumes_and_follows_the_model(prior, tmp_path):
    def run(epochs):
        torch.manual_seed(0)
        model = small(prior=prior).double()
        guide = MeanFieldGuide(model, restrain=False)
        return quiet_fit(model, guide, (X, Y), epochs=epochs, checkpoint=tmp_path / "c", seed=0)

    run(2)
    posterior = run(3)
    posterior.save(tmp_path / "m")
    loaded = load(tmp_path / "m").model
    for name, weight in loaded.net.named_parameters():
        assert loaded.prior(name).sample().dtype == torch.float64
        torch.testing.assert_close(
            loaded.prior(name).log_prob(weight), posterior.model.prior(name).log_prob(weight)
        )
    assert 1.0 not in loaded.learned_scales().values()
    assert loaded.to("meta").prior("out.weight").log_prob(loaded.net.out.weight).is_meta


def test_the_model_samples_its_prior():
    model = small(prior={"out": dist.Laplace(1.0, 2.0)})
    draws = pyro.infer.Predictive(model, num_samples=2000, parallel=True)(None)["net.out.bias"].flatten()
    assert_same_mean((draws - 1).abs(), torch.full((2,), 2.0))


def test_two_guides_learn_their_own_scales():
    model = small(prior="learned")
    first = MeanFieldGuide(model, restrain=False)
    learned = quiet_fit(model, first, (X, Y), epochs=20).model.learned_scales()
    quiet_fit(model, MeanFieldGuide(model, restrain=False), (X, 9 * Y), epochs=1)
    assert model.learned_scales() != learned
    Posterior(model, first).predict(X)
    assert model.learned_scales() == learned


def hierarchical(weight):
    return whole(dist.Normal(0.0, pyro.sample(f"scale {id(weight)}", dist.HalfNormal(1.0))))(weight)


def correlated(weight):
    size = weight.shape[-1]
    return dist.MultivariateNormal(torch.zeros(weight.shape), torch.eye(size) + 1).to_event(weight.ndim - 1)


@pytest.mark.parametrize(
    ("make_model", "guide", "message"),
    [
        *(
            (lambda: small(prior="learned"), guide, "cannot learn a prior")
            for guide in (PointGuide, BernoulliGuide, ConcreteGuide, autoguide.AutoDelta, LaplaceGuide)
        ),
        (lambda: small(prior="learned"), lambda m: LaplaceGuide(m, tune_prior=False), "Leave out"),
        (lambda: small(prior=dist.Laplace(0.0, 1.0)), LaplaceGuide, "needs independent Gaussian priors"),
        (lambda: small(prior={"hidden": MIXTURE}), LaplaceGuide, "hidden.0.weight is a MixtureSameFamily"),
        (lambda: small(overriding(whole(dist.Cauchy(0.0, 1.0)))), LaplaceGuide, "is a Cauchy"),
        (lambda: small(prior=dist.Uniform(-1.0, 1.0)), MeanFieldGuide, "rules out some values"),
        (lambda: small(overriding(correlated)), BernoulliGuide, "ties its numbers together"),
        (lambda: small(overriding(hierarchical)), MeanFieldGuide, "samples the site"),
        (lambda: small(overriding(lambda _: dist.Normal(0.0, 1.0))), PointGuide, "to_event"),
    ],
)
def test_a_guide_refuses_a_prior_that_it_cannot_honour(make_model, guide, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        quiet_fit(model, guide(model), (X, Y), epochs=1)


def test_nuts_refuses_scales_that_nothing_has_learned():
    with pytest.raises(ValueError, match="cannot learn the prior's scales"):
        MCMC(NUTS(small(prior="learned")), num_samples=1, disable_progbar=True).run(X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": 0.1}, "must be a distribution"),
        ({"prior": "wide"}, "must be a distribution"),
        ({"prior": dist.Normal}, "must be a distribution"),
        ({"prior": {"head": "learned"}}, "named 'head'"),
        ({"prior": dist.Normal(torch.zeros(5), 1.0)}, "does not broadcast"),
        ({"prior": dist.Poisson(1.0)}, "discrete"),
        ({"prior": dist.MultivariateNormal(torch.zeros(2), torch.eye(2))}, "override prior"),
        ({"prior": dist.Normal(0.0, nn.Parameter(torch.ones(())))}, "requires a gradient"),
        ({"prior": dist.Normal(0.0, 1.0), "prior_scale": 2.0}, "Leave out `prior_scale`"),
        ({"prior": ("enable_validation", {})}, "no distribution named"),
    ],
)
def test_bad_priors(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)
