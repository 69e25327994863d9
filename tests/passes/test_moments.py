"""`predict_by_moments`, against closed forms and against sampling."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pyrobcnn import BayesianRegressor, Ensemble, Posterior
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, LaplaceGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import DSN, MLP, NIN, BayesianNetwork, FastNet, LeNet
from pyrobcnn.passes.moments.points import points
from pyrobcnn.passes.moments.rules import RULES
from pyrobcnn.passes.moments.unsure import Unsure
from tests.cases import assert_same_mean, classifier, gp_case, images, quiet_fit

GUIDES = {
    "bernoulli": lambda model: BernoulliGuide(model, 0.1),
    "channel": lambda model: BernoulliGuide(model, 0.05, by="channel", on="input"),
    "concrete": ConcreteGuide,
    "meanfield": lambda model: MeanFieldGuide(model, init_scale=0.02),
}


def apply(function, h, *args, **kwargs):
    return RULES[function](function, h, *args, **kwargs)


def draws_of(h, count=20_000):
    values = h.mean + (0 if h.variance is None else h.variance.sqrt()) * torch.randn(count, *h.mean.shape)
    shape = (*values.shape[:3], 1, 1) if h.by_channel else values.shape
    return values * (torch.rand(shape) >= h.drop_prob) / (1 - h.drop_prob)


def assert_describes(h, draws):
    assert_same_mean(draws, h.mean.expand(2, *h.mean.shape))
    assert_same_mean((draws - h.mean) ** 2, h.total_variance().expand(2, *h.mean.shape))


@given(drop_prob=st.floats(0.05, 0.9), seed=st.integers(0, 99), side=st.sampled_from([2, 3]))
def test_pooling_masked_values_is_exact(drop_prob, seed, side):
    """Over every mask of each window. With a side of 3, the windows at the edge are cut short."""
    mean = torch.randn(1, 6, side, side, generator=torch.Generator().manual_seed(seed)).double() - 0.5
    kept = torch.tensor([*product([0.0, 1.0], repeat=side**2)], dtype=torch.float64)
    chance = (kept * (1 - drop_prob) + (1 - kept) * drop_prob).prod(1)[:, None, None, None]
    pooled = F.max_pool2d(mean * kept.view(-1, 1, side, side) / (1 - drop_prob), 2, ceil_mode=True)
    first, second = ((chance * values).sum(0, keepdim=True) for values in (pooled, pooled**2))
    found = apply(F.max_pool2d, Unsure(mean, None, drop_prob), 2, ceil_mode=True)
    torch.testing.assert_close([found.mean, found.variance], [first, second - first**2])


@pytest.mark.parametrize("drop_prob", [0.0, 0.3])
@pytest.mark.parametrize("function", [F.relu, F.gelu, F.silu, torch.tanh, torch.sigmoid, torch.cos])
def test_an_activation_of_a_masked_gaussian(function, drop_prob):
    h = Unsure(torch.randn(2, 4), 0.3 * torch.rand(2, 4), drop_prob)
    assert_describes(apply(function, h), function(draws_of(h)))


STATISTICS = {
    "weight": torch.tensor([2.0, -1.0]),
    "bias": torch.ones(2),
    "training": False,
    "momentum": 0.1,
    "eps": 0.1,
}


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "masks"),
    [
        (F.max_pool2d, [(1, 2)], {}, {}),
        (F.max_pool2d, [(1, 2)], {}, {"drop_prob": 0.3, "by_channel": True}),
        (F.avg_pool2d, [2], {}, {"drop_prob": 0.3}),
        (F.adaptive_avg_pool2d, [1], {}, {"drop_prob": 0.3, "by_channel": True}),
        (torch.mean, [(2, 3)], {}, {"drop_prob": 0.3}),
        (
            F.conv2d,
            [torch.linspace(-1, 1, 24).view(3, 2, 2, 2), torch.ones(3)],
            {"padding": 1},
            {"drop_prob": 0.3},
        ),
        (F.batch_norm, [torch.tensor([0.5, 0.0]), torch.tensor([2.0, 0.3])], STATISTICS, {"drop_prob": 0.3}),
        (torch.Tensor.div, [3.0], {}, {"drop_prob": 0.3}),
        (torch.Tensor.sub, [torch.ones(2, 1, 1)], {}, {"drop_prob": 0.3}),
        (torch.flatten, [1], {}, {"drop_prob": 0.3}),
    ],
)
def test_rules_that_are_exact_for_independent_values(function, args, kwargs, masks):
    h = Unsure(torch.randn(1, 2, 2, 2), torch.rand(1, 2, 2, 2), **masks)
    assert_describes(
        apply(function, h, *args, **kwargs), function(draws_of(h)[:, 0], *args, **kwargs)[:, None]
    )


def test_a_dense_layer_with_unsure_weights_and_inputs():
    h, weight, bias = (Unsure(torch.randn(*shape), torch.rand(*shape)) for shape in ((2, 5), (3, 5), (3,)))
    draws = draws_of(h) @ draws_of(weight).mT + draws_of(bias)[:, None]
    assert_describes(apply(F.linear, h, weight, bias), draws)


@pytest.mark.parametrize("outputs", [1, 10, 64])
def test_the_points_have_the_covariance_of_the_last_layer(outputs):
    weight, spread = torch.randn(outputs, 7), torch.rand(3, 7)
    f = apply(F.linear, Unsure(torch.randn(3, 7), spread), weight, None)
    found = points(f)
    torch.testing.assert_close(found.mean(0), f.mean)
    for row in range(3):
        covariance = found[:, row].T.cov(correction=0).view(outputs, outputs)
        torch.testing.assert_close(covariance, weight * spread[row] @ weight.T, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("guide", GUIDES)
def test_a_regressor_with_noise_in_its_head_has_the_sampled_moments_whatever_its_body(guide):
    net = nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.Mish(), nn.Linear(8, 2))
    model, x = BayesianNetwork(net, "gaussian", layers=["3"]), torch.randn(3, 2)
    posterior = Posterior(model, GUIDES[guide](model))
    found = posterior.predict_by_moments(x)
    draws = posterior.predict(x, 20_000, return_samples=True).samples
    assert_describes(Unsure(found.mean, found.epistemic_std**2), draws)


class Linear(nn.Module):
    """Two layers and nothing but linear steps around them, so that the backward pass is exact."""

    def __init__(self, steps, first, last):
        super().__init__()
        self.steps, self.first, self.last = steps, first, last
        self.shift = nn.Parameter(torch.randn(4))
        nn.init.uniform_(first.weight, 0, 0.3)  # weights of one sign make the units move together
        nn.init.uniform_(last.weight, 0, 0.3)

    def forward(self, x):
        return self.steps(self, x)


def plainly(net, x):
    return net.last(net.first(x)).flatten(2).mean(2)


def twice_used(net, x):
    h = net.first(x)
    skip = torch.cat([h[:, 2:], h[:, :2] / 2], 1)
    h += net.last(h) - skip
    return F.avg_pool2d(h, 2).mean((2, 3))


def tokens(net, x):
    return net.last(net.first(x) + net.shift + x * net.shift).transpose(1, 2).mean(2)


def time_first(net, x):
    h = net.last(net.first(x.transpose(0, 1)))
    return h[0] + h[-1]


def folded(net, x):
    return net.last(net.first(x.reshape(-1, 4))).view(len(x), 3, 2).permute(0, 2, 1).mean(2)


LINEAR = {
    "strided": lambda: (plainly, nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(4, 2, 2, 2, groups=2), (2, 9, 6)),
    "same": lambda: (plainly, nn.Conv1d(2, 4, 2), nn.Conv1d(4, 2, 4, padding="same", dilation=3), (2, 9)),
    "volumes": lambda: (plainly, nn.Conv3d(1, 2, 2), nn.Conv3d(2, 2, 2, padding="valid"), (1, 4, 4, 3)),
    "twice used": lambda: (twice_used, nn.Conv2d(2, 4, 1), nn.Conv2d(4, 4, 3, padding=1), (2, 4, 4)),
    "tokens": lambda: (tokens, nn.Linear(4, 4), nn.Linear(4, 2), (3, 4)),
    "time first": lambda: (time_first, nn.Linear(4, 4), nn.Linear(4, 2), (3, 4)),
    "folded": lambda: (folded, nn.Linear(4, 4), nn.Linear(4, 2), (3, 4)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("guide", ["bernoulli", "meanfield"])
@pytest.mark.parametrize("case", LINEAR)
def test_the_covariance_between_units_is_counted(case, guide):
    *parts, shape = LINEAR[case]()
    model, x = BayesianNetwork(Linear(*parts), "gaussian"), 1 + torch.randn(3, *shape)
    by = "element" if len(shape) == 2 and case != "same" else "channel"
    masks = BernoulliGuide(model, 0.2, layers=["first"], by=by)
    posterior = Posterior(model, masks if guide == "bernoulli" else GUIDES[guide](model))
    found = posterior.predict_by_moments(x)
    draws = posterior.predict(x, 4000, return_samples=True).samples
    assert_describes(Unsure(found.mean, found.epistemic_std**2), draws)


@pytest.mark.parametrize("drop_prob", [0.0, 0.4])
@pytest.mark.parametrize("coherent", [False, True])
@pytest.mark.parametrize("function", [F.relu, F.gelu, torch.tanh, F.max_pool2d, torch.amax])
def test_a_rules_slope_is_that_of_its_mean(function, coherent, drop_prob):
    """Stein's lemma: the best linear fit has the slope E[g′], which is the gradient of E[g] in the mean."""
    mean = (1 + torch.randn(2, 3, 3, 3, dtype=torch.float64).abs()).requires_grad_()
    h = Unsure(mean, torch.full_like(mean, 0.01 if drop_prob else 0.1), drop_prob, coherent=coherent)
    arguments = {F.max_pool2d: [2, 1, 1], torch.amax: [(2, 3)]}.get(function, [])
    found = apply(function, h, *arguments)
    adjoint = torch.randn_like(found.mean)
    ((_, pullback),) = found.deviation.links
    (expected,) = torch.autograd.grad(found.mean, mean, adjoint)
    # Clark's later steps leave out how the mean of a maximum moves its variance.
    is_clark = bool(arguments) and not (coherent or drop_prob)
    torch.testing.assert_close(pullback(adjoint), expected, atol=0.15 if is_clark else 1e-4, rtol=0)


@given(drop_prob=st.floats(0.05, 0.9), seed=st.integers(0, 99))
def test_windows_that_overlap_share_their_masks(drop_prob, seed):
    """The slope in each mask is its covariance with the maximum over its variance, over every mask."""
    generator = torch.Generator().manual_seed(seed)
    mean, adjoint = (torch.rand(1, 1, *size, generator=generator).double() for size in ((2, 3), (1, 2)))
    kept = torch.tensor([*product([0.0, 1.0], repeat=6)], dtype=torch.float64)
    chance = (kept * (1 - drop_prob) + (1 - kept) * drop_prob).prod(1)
    masks = kept / (1 - drop_prob)
    sums = (F.max_pool2d(mean * masks.view(-1, 1, 2, 3), 2, 1) * adjoint).sum((1, 2, 3))
    expected = (chance * sums) @ (masks - 1) * (1 - drop_prob) / drop_prob
    ((_, pullback),) = apply(F.max_pool2d, Unsure(mean).masked(drop_prob, False), 2, 1).deviation.links
    torch.testing.assert_close(pullback(adjoint).flatten(), expected)


@pytest.mark.parametrize("drop_prob", [0.1, 0.5, 0.8])
def test_the_third_cumulant_of_masked_gaussians(drop_prob):
    h, direction = Unsure(1 + torch.rand(2, 5), torch.rand(2, 5), drop_prob), torch.rand(2, 5)
    variance, third = h.merged().deviation.along(direction)
    centred = ((draws_of(h, 200_000) - h.mean) * direction).sum(2)
    assert_same_mean(centred**2, variance.expand(2, -1))
    assert_same_mean(centred**3, third.expand(2, -1))


@pytest.mark.parametrize("class_dim", [None, 1])
def test_the_points_are_skewed_as_the_masks_are(class_dim):
    h, weight = Unsure(1 + torch.rand(1, 30)).masked(0.1, False), torch.rand(1, 30)
    weight = weight if class_dim is None else torch.cat([weight, -weight])
    found, drawn = points(apply(F.linear, h, weight), class_dim), draws_of(h, 100_000) @ weight.T
    ours, theirs = (((f - f.mean(0)) / f.std(0)).pow(3).mean(0) for f in (found, drawn))
    assert theirs[0, 0] < -0.5
    # The points stop at 2.4 standard deviations, which costs a skewness about a fifth.
    torch.testing.assert_close(ours, theirs, rtol=0.25, atol=0)


def test_many_outputs_share_the_variance_that_the_forward_pass_misses():
    layers = nn.Linear(2, 30), nn.Linear(30, 30), nn.Linear(30, 20)
    for layer in layers:
        nn.init.uniform_(layer.weight, 0, 0.3)
    layers[2].weight.data *= 2 * torch.randint(2, (20, 1)) - 1
    model, x = BayesianNetwork(nn.Sequential(*layers), "gaussian"), 1 + torch.rand(3, 2)
    posterior = Posterior(model, BernoulliGuide(model, {"0": 0.2}))
    ratios = posterior.predict_by_moments(x).epistemic_std / posterior.predict(x, 2000).epistemic_std
    assert ((ratios - 1).abs() < 0.25).all()


NETS = {
    "mlp": lambda: MLP((2, 8, 8), 3, widths=(64, 64)),
    "lenet": lambda: LeNet((2, 8, 8), 3, widths=(12, 12, 48), padding=2),
    "nin": lambda: NIN((2, 8, 8), 3, widths=[24] * 8),
    "dsn": lambda: DSN((2, 8, 8), 3, widths=[24] * 8),
    "fast": lambda: FastNet((2, 8, 8), 3, widths=(24, 24, 24)),
}


@pytest.mark.parametrize("guide", GUIDES)
@pytest.mark.parametrize("net", NETS)
def test_the_built_in_networks_come_close_to_sampling(net, guide):
    model, y = BayesianNetwork(NETS[net](), "hinge" if net == "dsn" else "categorical"), torch.arange(24) % 3
    smooth = F.interpolate(torch.randn(24, 2, 3, 3), 8, mode="bilinear")  # as the rules take images to be
    x = smooth + 0.5 * (y[:, None, None, None] - 1)
    posterior = quiet_fit(model, GUIDES[guide](model), (x[:18], y[:18]), epochs=12, lr=0.003)
    found, sampled = posterior.predict_by_moments(x), posterior.predict(x, 400, seed=0)
    assert (found.probs - sampled.probs).abs().mean() < 0.04
    # With masks after every one of their layers, the units of the deep networks are far from Gaussian.
    least, most = {"nin": (0.6, 1.33), "dsn": (0.6, 1.33), "fast": (0.75, 2)}.get(net, (0.75, 1.33))
    assert least < found.mutual_information.mean() / sampled.mutual_information.mean() < most


def test_it_is_repeatable_calibrated_and_the_same_in_any_chunks(monkeypatch):
    (x, _), members = images(), [Posterior(*classifier(name)) for name in ("adopted", "meanfield", "point")]
    ensemble = Ensemble(members).fit_novelty(x)
    state, whole = torch.get_rng_state(), ensemble.predict_by_moments(x)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(whole.novelty, ensemble.predict(x, 2).novelty)
    with torch.inference_mode():
        torch.testing.assert_close(ensemble.predict_by_moments(x.clone()).tensors(), whole.tensors())
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 1)
    torch.testing.assert_close(ensemble.predict_by_moments(x).tensors(), whole.tensors())
    ensemble.calibration = 3.0
    assert (ensemble.predict_by_moments(x).entropy > whole.entropy).all()


@pytest.mark.parametrize("guide", ["bernoulli", "meanfield"])
def test_it_has_a_gradient_with_respect_to_x(guide):
    model = BayesianNetwork(LeNet((1, 4, 4), 3, widths=(2, 2, 4), padding=2)).double()
    posterior, x = Posterior(model, GUIDES[guide](model)), torch.randn(1, 1, 4, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: posterior.predict_by_moments(x).entropy, x.requires_grad_())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.relu = nn.Linear(4, 4), nn.Linear(8, 3), nn.ReLU(inplace=True)

    def forward(self, x):
        h = self.first(x)
        self.relu(h)
        h += x
        h = x * h
        return {"scores": self.last(torch.cat([h.view(h.size(0), -1), x], 1))}


def test_work_in_place_and_an_output_in_a_dict():
    model, x = BayesianNetwork(Residual(), "gaussian", output="scores"), torch.randn(5, 4)
    posterior = Posterior(model, BernoulliGuide(model, 0.2))
    found, sampled = posterior.predict_by_moments(x), posterior.predict(x, 20_000, return_samples=True)
    assert_describes(Unsure(found.mean, found.epistemic_std**2), sampled.samples)


def test_a_closing_log_softmax_changes_nothing():
    layers, x = [nn.Linear(2, 4), nn.Linear(4, 3), nn.LogSoftmax(1)], torch.randn(5, 2)
    models = [BayesianNetwork(nn.Sequential(*layers[:count])) for count in (2, 3)]
    torch.testing.assert_close(
        *(Posterior(m, BernoulliGuide(m)).predict_by_moments(x).tensors() for m in models)
    )


def test_with_a_closed_form_or_no_noise_it_is_predict():
    model, guide, x, _ = gp_case("vssgp")
    network = BayesianNetwork(MLP(2, 3))
    for posterior in (Posterior(model, guide), Posterior(network, PointGuide(network))):
        torch.testing.assert_close(
            posterior.predict_by_moments(x).tensors(), posterior.predict(x, 1).tensors()
        )


@pytest.mark.parametrize("method", ["auto", "exact", "sgpr", "svgp", "series"])
def test_it_describes_the_functions_that_an_estimators_model_draws(method):
    x = torch.arange(40.0)[:, None] / 40 if method == "series" else torch.rand(40, 2)
    y = 3 * x.sum(1) + 0.3 * torch.randn(40)
    options = {"epochs": 30 if method == "auto" else 1, "random_state": 0, "verbose": False}
    posterior = BayesianRegressor(method, **options).fit(x, y).posterior_
    found = posterior.predict_by_moments(x[:9])
    assert_describes(Unsure(found.mean, found.epistemic_std**2), posterior.sample(x[:9], 1000, noise=False))


def test_a_layer_or_a_guide_with_no_rule_is_named():
    model = BayesianNetwork(nn.Sequential(nn.Linear(2, 4), nn.Sequential(nn.LayerNorm(4)), nn.Linear(4, 3)))
    with pytest.raises(ValueError, match=r"no rule for layer_norm.*'1\.0'.*LayerNorm.*Use predict"):
        Posterior(model, BernoulliGuide(model)).predict_by_moments(torch.randn(2, 2))
    squared = BayesianNetwork(Residual(), output="scores")
    squared.net.relu.register_forward_hook(lambda _, args, h: h * h)
    with pytest.raises(ValueError, match="no rule for mul with a noisy second operand"):
        Posterior(squared, BernoulliGuide(squared)).predict_by_moments(torch.randn(2, 4))
    with pytest.raises(ValueError, match=r"no rule for LaplaceGuide.*Use predict"):
        Posterior(model, LaplaceGuide(model)).predict_by_moments(torch.randn(2, 2))
