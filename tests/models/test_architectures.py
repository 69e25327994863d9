import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from pyrobcnn import Posterior, load
from pyrobcnn.guides import PointGuide
from pyrobcnn.models import (
    DSN,
    MLP,
    NIN,
    BayesianNetwork,
    CategoricalLikelihood,
    FastNet,
    HingeLikelihood,
    LeNet,
)
from pyrobcnn.training.elbo import elbo_terms

SMALL = {
    "mlp": lambda shape, classes: MLP(shape, classes, widths=[5, 4], activation="cos"),
    "lenet": lambda shape, classes: LeNet(shape, classes, widths=[2, 3, 4], padding=2),
    "fast": lambda shape, classes: FastNet(shape, classes, widths=[5, 3, 4]),
    "nin": lambda shape, classes: NIN(shape, classes, widths=[3] * 8),
    "dsn": lambda shape, classes: DSN(shape, classes, widths=range(2, 10)),
}


@pytest.mark.parametrize("name", SMALL)
@given(shape=st.tuples(st.integers(1, 3), st.integers(4, 19), st.integers(4, 19)), classes=st.integers(2, 5))
def test_any_input_shape_and_number_of_classes(name, shape, classes):
    assume(name != "fast" or min(shape[1:]) >= 8)
    output = SMALL[name](shape, classes)(torch.randn(2, *shape))
    heads = (output.scores, *output.companions) if name == "dsn" else (output,)
    assert {head.shape for head in heads} == {(2, classes)}


@pytest.mark.parametrize("name", SMALL)
def test_a_built_in_network_loads_from_the_file_alone(name, tmp_path):
    model, x = BayesianNetwork(SMALL[name]((2, 9, 8), 4)), torch.randn(3, 2, 9, 8)
    posterior = Posterior(model, PointGuide(model))
    posterior.save(tmp_path / "m")
    assert torch.equal(load(tmp_path / "m").predict_at_mean(x).probs, posterior.predict_at_mean(x).probs)


def test_the_talks_sizes():
    counts = [sum(p.numel() for p in net.parameters()) for net in (LeNet(), LeNet.cifar10(), NIN())]
    assert counts == [431_080, 13_235_394, 966_986]


def test_fastnet_whitens_patches():
    x = torch.randn(200, 3, 16, 16).cumsum(-1).cumsum(-2) + 3 * torch.randn(200, 1, 16, 16)
    positive, negative = (
        F.conv2d(x, FastNet((3, 16, 16)).whiten(x).whitening).transpose(0, 1).flatten(1).chunk(2)
    )
    torch.testing.assert_close(positive @ positive.T / positive.shape[1], torch.eye(12), atol=0.01, rtol=0)
    torch.testing.assert_close(negative, -positive)
    with pytest.raises(ValueError, match="must have shape"):
        FastNet().whiten(x[:, :1])


def test_images_too_small_name_the_fix():
    with pytest.raises(ValueError, match=r"at least 16 × 16.*padding=2"):
        LeNet((1, 8, 8))


def test_dsn_sums_the_squared_hinge_loss_of_four_heads():
    net, x, y = SMALL["dsn"]((1, 8, 8), 3), torch.randn(4, 1, 8, 8), torch.tensor([0, 1, 2, 1])
    model, signs = BayesianNetwork(net, "hinge", 4), 2 * F.one_hot(y) - 1
    scores, companions = net(x)
    losses = [(1 - signs * head).clamp_min(0).square().sum() for head in (scores, *companions)]
    torch.testing.assert_close(elbo_terms(model, PointGuide(model), x, y)[0], sum(losses))
    model.net.supervise = False
    torch.testing.assert_close(elbo_terms(model, PointGuide(model), x, y)[0], losses[0])


def test_the_best_hinge_scores_give_back_the_probabilities():
    probs = torch.tensor([0.7, 0.2, 0.1])
    torch.testing.assert_close(HingeLikelihood()(2 * probs - 1).probs, probs)


def test_label_smoothing_is_torchs():
    net, x, y = MLP(2, 3), torch.randn(5, 2), torch.arange(5) % 3
    model = BayesianNetwork(net, CategoricalLikelihood(label_smoothing=0.2), 50)
    expected = 50 * F.cross_entropy(net(x), y, label_smoothing=0.2)
    torch.testing.assert_close(elbo_terms(model, PointGuide(model), x, y)[0], expected)
