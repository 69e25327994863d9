"""Classes for rows, pixels and tokens, and yes-or-no labels, against torch's losses."""

import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Predictive
from torch import nn

from pyrobcnn import ClassPrediction, Posterior, load
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide, MeanFieldGuide, PointGuide
from pyrobcnn.latent import Points
from pyrobcnn.likelihoods.class_summary import ClassSummary
from pyrobcnn.models import MLP, BayesianNetwork, CategoricalLikelihood, Likelihood
from pyrobcnn.training.elbo import elbo_terms
from tests.cases import assert_same_mean, quiet_fit


def segmenter(classes=3):
    return nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, classes, 1))


@pytest.mark.parametrize("likelihood", ["categorical", "binary"])
def test_one_logit_gives_two_columns_and_takes_floats(likelihood):
    model, x = BayesianNetwork(MLP(2, 1, widths=[8]), likelihood), torch.randn(200, 2)
    y = (x[:, 0] > 0).float()
    posterior = quiet_fit(model, BernoulliGuide(model, 0.1), (x, y), epochs=30, lr=0.05, seed=0)
    p = posterior.predict(x, 20, return_samples=True)
    yes = p.samples.sigmoid().mean(0)
    torch.testing.assert_close(p.probs, torch.cat([1 - yes, yes], 1))
    assert scores.error(p, y) < 0.05
    expected = F.binary_cross_entropy_with_logits(model.net(x)[:, 0], y, reduction="sum")
    torch.testing.assert_close(elbo_terms(model, PointGuide(model), x, y)[0], expected)


def test_several_labels_each_have_a_probability_and_a_doubt():
    model, x, y = BayesianNetwork(MLP(2, 4), "binary"), torch.randn(6, 2), torch.randint(2, (6, 4))
    p = Posterior(model, BernoulliGuide(model)).predict(x, 9, return_samples=True)
    draws, mixture = dist.Bernoulli(logits=p.samples), dist.Bernoulli(p.samples.sigmoid().mean(0))
    torch.testing.assert_close(
        [p.probs, p.labels, p.entropy, p.mutual_information, p.log_prob(y)],
        [
            mixture.probs,
            mixture.probs.round().long(),
            mixture.entropy(),
            mixture.entropy() - draws.entropy().mean(0),
            mixture.log_prob(y.float()).sum(1),
        ],
    )
    assert scores.nll(p, y) == pytest.approx(F.binary_cross_entropy(p.probs, y.float()).item())


@given(
    shape=st.sampled_from([(), (5,), (4, 5)]),
    smoothing=st.sampled_from([0.0, 0.2]),
    weights=st.sampled_from([None, [0.5, 2.0, 0.0]]),
    ignored=st.sampled_from([255, -100, 1]),
    last=st.booleans(),
)
def test_the_objective_is_torchs_cross_entropy(shape, smoothing, weights, ignored, last):
    f, y = torch.randn(6, 3, *shape), torch.randint(3, (6, *shape))
    y = y.masked_fill(torch.rand(y.shape) < 0.3, ignored)
    options = {"label_smoothing": smoothing, "ignore_index": ignored}
    likelihood = CategoricalLikelihood(class_weights=weights, class_dim=-1 if last else 1, **options)
    expected = F.cross_entropy(f, y, weights and torch.tensor(weights), reduction="none", **options)
    found = likelihood.log_likelihood(f.movedim(1, -1) if last else f, y)
    torch.testing.assert_close(found, -expected.reshape(6, -1).sum(1))


@pytest.mark.parametrize("make_guide", [BernoulliGuide, MeanFieldGuide])
def test_a_class_for_each_pixel(make_guide, tmp_path, monkeypatch):
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 5000)
    x = torch.randn(12, 2, 4, 5)
    y = (x[:, 0] > 0).long().masked_fill(x[:, 1] > 1, 255).byte()
    model = BayesianNetwork(segmenter(), CategoricalLikelihood(ignore_index=255))
    guide = make_guide(model)
    quiet_fit(model, guide, (x, y), epochs=60, lr=0.03, validation=(x, y)).calibrate(x, y).save(
        tmp_path / "m"
    )
    posterior = load(tmp_path / "m", net=segmenter())
    p, draws = (posterior.predict(x, 7, seed=0, return_samples=keep) for keep in (False, True))
    probs = (draws.samples / posterior.calibration).softmax(2).mean(0)
    torch.testing.assert_close([p.probs, p.labels], [probs, probs.argmax(1)])
    torch.testing.assert_close(p.entropy, torch.special.entr(probs).sum(1))
    assert scores.nll(p, y) == pytest.approx(F.nll_loss(probs.log(), y.long(), ignore_index=255).item())
    assert scores.error(p, y) == pytest.approx((p.labels != y)[y != 255].double().mean().item())
    assert scores.error(p, y) < 0.15
    assert len(scores.error_by_share_kept(p, y, uncertainty=p.entropy).error) == (y != 255).sum()
    assert posterior.predict(x, 12, adaptive=True).probs.shape == (12, 3, 4, 5)
    drawn = Predictive(model, guide=guide, num_samples=2, parallel=True)(x)
    assert (drawn["f"].shape, drawn["y"].shape) == ((2, 12, 3, 4, 5), (2, 12, 4, 5))


def test_a_class_for_each_token_must_say_where_its_classes_are():
    net, x = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)), torch.randint(9, (6, 5))
    with pytest.raises(ValueError, match="class_dim=-1"):
        BayesianNetwork(net)(x)
    model = BayesianNetwork(net, CategoricalLikelihood(class_dim=-1))
    p = Posterior(model, PointGuide(model)).predict(x)
    torch.testing.assert_close([p.probs, p.labels], [net(x).softmax(2), net(x).argmax(2)])


def test_one_logit_for_each_pixel_is_two_classes():
    model, x = BayesianNetwork(net := segmenter(1), "binary"), torch.randn(3, 2, 4, 5)
    p = Posterior(model, PointGuide(model)).predict(x)
    torch.testing.assert_close(p.probs[:, 1:], net(x).sigmoid())
    assert scores.error(p, net(x) > 0) == 0


def test_a_categorical_likelihood_of_your_own_predicts_classes():
    class Ordered(Likelihood):
        def forward(self, f):
            below = torch.sigmoid(torch.tensor([-torch.inf, -1, 1, torch.inf]) - f)
            return dist.Categorical(below.diff())

    draws = torch.randn(5, 4, 1)
    torch.testing.assert_close(Ordered().predict(draws).probs, Ordered()(draws).probs.mean(0))


def test_another_models_probabilities():
    assert scores.summary(ClassPrediction.from_probs([0.2, 0.9]), [1, 1])["error"] == 0.5
    with pytest.raises(ValueError, match="take the softmax"):
        ClassPrediction.from_probs([[2.0, -1.0]])


@pytest.mark.parametrize(
    ("net", "likelihood", "y", "message"),
    [
        (
            nn.Sequential(nn.Linear(2, 1), nn.Sigmoid(), nn.Flatten(0)),
            "categorical",
            [0, 1],
            "Remove the sigmoid",
        ),
        (nn.Sequential(nn.Linear(2, 3), nn.Sigmoid()), "binary", [[0] * 3] * 2, "Remove the sigmoid"),
        (nn.Linear(2, 1), "categorical", [0.3, 1.7], "Label 0.3"),
        (nn.Linear(2, 2), "binary", [[0, 1], [2, 0]], "Label 2"),
        (nn.Linear(2, 3), CategoricalLikelihood(class_weights=[1, 2]), [0, 1], "2 class_weights, but 3"),
    ],
)
def test_bad_input(net, likelihood, y, message):
    model = BayesianNetwork(net, likelihood)
    with pytest.raises(ValueError, match=message):
        quiet_fit(model, PointGuide(model), (torch.randn(2, 2), y))


def adaptively(f):
    """From draws of logits that are at hand, [T, N, C]."""

    def redraw(rows, draws):
        return [(rows, Points(f[draws][:, rows]))]

    summary = ClassSummary(lambda logits: logits, 1.0, f.dtype)
    return summary.predict_adaptively(redraw, torch.arange(f.shape[1]), len(f)), summary.predict(Points(f))


def test_stopping_early_does_not_bias_the_mutual_information():
    """Every row here stops at six draws, whose own mutual information is a sixth too low."""
    early, full = adaptively(torch.tensor([3.0, 0.0, 0.5]) + 0.2 * torch.randn(100, 4000, 3).double())
    assert (early.num_samples == 6).all()
    assert_same_mean(early.mutual_information[:, None] * 100, full.mutual_information[:, None] * 100)


@given(st.integers(0, 999), st.integers(7, 60), st.floats(0.1, 30))
def test_the_mutual_information_stays_below_the_entropy_and_is_plain_at_the_cap(seed, most, spread):
    torch.manual_seed(seed)
    early, full = adaptively(spread * (2 * torch.randn(50, 3) + torch.randn(most, 50, 3)).double())
    assert ((early.mutual_information >= 0) & (early.mutual_information <= early.entropy)).all()
    at_cap = early.num_samples == most
    torch.testing.assert_close(early.mutual_information[at_cap], full.mutual_information[at_cap])
