import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal
from torch.utils.data import DataLoader, Subset, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from pyrobcnn import Posterior
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import BayesianNetwork
from tests.cases import classifier, convnet, images, quiet_fit, regressor


@pytest.mark.parametrize("chunk", [1200, 2**24])
def test_class_summaries_are_those_of_the_draws(chunk, monkeypatch):
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", chunk)
    posterior, (x, _) = Posterior(*classifier()), images(7)
    prediction = posterior.predict(x, 30, seed=0)
    draws = Categorical(logits=posterior.predict(x, 30, seed=0, return_samples=True).samples)
    mixture = Categorical(draws.probs.mean(0))
    assert prediction.samples is None
    torch.testing.assert_close(prediction.probs, mixture.probs)
    torch.testing.assert_close(prediction.entropy, mixture.entropy())
    torch.testing.assert_close(prediction.mutual_information, mixture.entropy() - draws.entropy().mean(0))


def test_regression_summaries_are_those_of_the_draws_even_far_from_zero():
    model, guide = regressor(outputs=2)
    guide.mean_weights()["out.bias"].data += 1e3
    x = torch.randn(5, 1)
    prediction = Posterior(model, guide).predict(x, 30, return_samples=True)
    mean, spread = prediction.samples.mean(0), prediction.samples.double().std(0, correction=0).float()
    torch.testing.assert_close(
        (prediction.epistemic_std, prediction.std), (spread, (spread**2 + 0.09).sqrt())
    )
    components, y = Normal(prediction.samples.double(), 0.3), mean + 1
    reached = components.cdf(prediction.interval(0.8)[1]).mean(0)
    assert (reached - 0.9).abs().max() < 3e-5  # float32 holds 1,000 to 3e-5, and the density is below 1
    expected = components.log_prob(y).sum(2).exp().mean(0).log()
    torch.testing.assert_close(prediction.log_prob(y), expected.float())


def test_rows_keep_their_order_in_any_container(monkeypatch):
    monkeypatch.setattr("pyrobcnn.prediction.inputs._BLOCK", 200)
    posterior, (x, y) = Posterior(*classifier("point")), images()
    expected, dataset = posterior.model.net.eval()(x).softmax(-1).detach(), TensorDataset(x, y)
    for data in (x, x.double().numpy(), dataset, Subset(x, range(24)), DataLoader(dataset, 5)):
        torch.testing.assert_close(posterior.predict(data, 2).probs, expected)


@pytest.mark.parametrize("guide", [BernoulliGuide, MeanFieldGuide])
def test_layers_before_the_first_draw_see_each_row_once(guide):
    model, (x, _) = BayesianNetwork(convnet(), layers=["7"]), images()
    posterior = Posterior(model, guide(model))
    posterior.predict(x, 1)
    with FlopCounterMode(display=False) as counter:
        assert (posterior.predict(x, 100).mutual_information > 0).all()
    assert counter.get_flop_counts()["Global"][torch.ops.aten.convolution] == 24 * 2 * (4 * 3 * 3) * (
        2 * 3 * 3
    )


def test_adaptive_draws_go_to_the_doubtful_rows():
    x, y = images(300)
    posterior = quiet_fit(*classifier(rows=300), (x, y), epochs=60, lr=0.03, seed=0)
    x = torch.cat([x, (x[:-1] + x[1:])[:60] / 2])
    full, adaptive = posterior.predict(x, 1000), posterior.predict(x, 100, adaptive=True)
    top = full.probs.topk(2).values
    gap = top[:, 0] - top[:, 1]
    assert (adaptive.labels == full.labels)[gap > 0.25].float().mean() > 0.99
    assert (
        adaptive.num_samples[gap > 0.8].float().mean()
        < 10
        < 50
        < adaptive.num_samples[gap < 0.1].float().mean()
    )
    assert adaptive.num_samples.max() == 100
    torch.testing.assert_close(adaptive.probs.sum(1), torch.ones(len(x)))


@given(seed=st.integers(0, 100), rows=st.integers(1, 20), guide=st.sampled_from(["bernoulli", "point"]))
def test_calibration_is_never_worse_on_its_own_rows(seed, rows, guide):
    posterior, x = Posterior(*classifier(guide)), images(rows)[0]
    y = torch.randint(3, (rows,), generator=torch.Generator().manual_seed(seed))
    before = scores.nll(posterior.predict(x, seed=0), y)
    assert scores.nll(posterior.calibrate(x, y).predict(x, seed=0), y) <= before + 1e-6


def test_calibration_recovers_a_known_temperature_and_scale():
    posterior, x = Posterior(*classifier("point")), images(4000)[0]
    y = Categorical(logits=posterior.predict(x, 1, return_samples=True).samples[0] / 0.25).sample()
    assert posterior.calibrate(x, y).calibrate(x, y).calibration == pytest.approx(0.25, rel=0.12)

    posterior, x = Posterior(*regressor(PointGuide)), torch.randn(4000, 1)
    y = posterior.predict(x).mean + 0.9 * torch.randn(4000, 1)
    assert posterior.calibrate(TensorDataset(x, y)).predict(x).std[0] == pytest.approx(0.9, rel=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, x: p.predict(x[0]), "cannot take rows"),
        (lambda p, x: p.predict(x[:0]), "empty"),
        (lambda p, x: p.predict(x / 0), "NaN or infinite"),
        (lambda p, x: p.predict(DataLoader(x, shuffle=True)), "shuffle"),
        (lambda p, x: p.predict(x, 0), "num_samples"),
        (lambda p, x: p.predict(x, adaptive=True, joint=True), "adaptive"),
        (lambda p, x: p.predict(x).log_prob([0, 1]), "24 predictions but 2 targets"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(Posterior(*classifier()), images()[0])


def test_a_few_rows_without_an_error_do_not_make_a_classifier_certain():
    posterior, (x, _) = Posterior(*classifier("point")), images(5)
    assert 0.4 < posterior.calibrate(x, posterior.predict(x).labels).calibration < 1
