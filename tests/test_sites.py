"""The behaviour of Pyro that the library leans on."""

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import SGD
from torch import nn

from pyrobcnn.models.priors import IsotropicNormal
from pyrobcnn.sites import Received, expose, publish, record, sample_with_hint
from pyrobcnn.training.elbo import SingleOptim


def test_svi_trains_an_exposed_channels_last_parameter_and_spares_the_users_store():
    weight = nn.Parameter(torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last))

    def model():
        expose("mine", [("w", weight)])
        pyro.factor("y", -weight.sum())

    with pyro.get_param_store().scope():
        pyro.param("mine.w", torch.tensor(7.0))
        SVI(model, lambda: None, SGD({"lr": 0.25}), Trace_ELBO()).step()
        assert dict(pyro.get_param_store().items()) == {"mine.w": 7.0}
    assert (weight == 0.75).all()

    gradients = []
    SVI(model, lambda: None, SingleOptim(lambda: gradients.append(weight.grad.sum())), Trace_ELBO()).step()
    assert gradients == [24]


def test_a_hint_passes_through_replay_and_a_published_value_through_predictive():
    def model():
        with Received(str) as received:
            pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.deterministic("seen", record("v", torch.zeros(2), 1))
        return received.hint

    def guide():
        sample_with_hint("w", dist.Normal(0.0, 1.0), "hint")
        publish("v", torch.ones(2))

    assert model() is None
    assert poutine.replay(model, trace=poutine.trace(guide).get_trace())() == "hint"
    assert (Predictive(model, guide=guide, num_samples=2)()["seen"] == 1).all()


def test_the_prior_is_a_normal():
    prior, value = IsotropicNormal(0.7, torch.empty(2, 3)).expand((4,)), torch.randn(4, 2, 3)
    torch.testing.assert_close(prior.log_prob(value), dist.Normal(0.0, 0.7).log_prob(value).sum((1, 2)))
    assert prior.sample().shape == (4, 2, 3)
