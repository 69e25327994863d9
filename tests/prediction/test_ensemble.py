import pytest
import torch
from torch.distributions import Categorical, Normal

from pyrobcnn import BayesianRegressor, Ensemble, Posterior, load
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, ExactGP
from pyrobcnn.prediction.units import Units
from tests.cases import classifier, convnet, images, quiet_fit, regressor

X = torch.linspace(-2, 2, 30)[:, None]


def point(net, likelihood="categorical"):
    model = BayesianNetwork(net, likelihood)
    return Posterior(model, PointGuide(model))


def test_classifiers_mix_their_probabilities_and_their_disagreement_counts():
    members, (x, _) = [point(convnet()) for _ in range(3)], images()
    members[0].calibration = 0.5
    p, shares = Ensemble(members, [1, 2, 5]).predict(x, 2), torch.tensor([1, 2, 5]) / 8
    each = Categorical(torch.stack([member.predict(x).probs for member in members], 1))
    mixture = Categorical(shares @ each.probs)
    torch.testing.assert_close([p.probs, p.entropy], [mixture.probs, mixture.entropy()])
    torch.testing.assert_close(p.mutual_information, mixture.entropy() - each.entropy() @ shares)
    assert p.num_samples.tolist() == [6] * 24


@pytest.fixture
def mixed():
    gp = quiet_fit(
        model := ExactGP(1, average=False),
        BaselineGuide(model, restarts=1),
        (X, X.sin() + 0.2 * torch.randn(30, 1)),
        epochs=1,
    )
    scaled = point(MLP(1), "gaussian")
    scaled.units = Units.of(X, 3 * X + 1)
    return [gp, scaled, point(MLP(1), "gaussian")]


def test_a_gp_and_networks_in_their_own_units_mix_as_distributions(mixed):
    p, shares = Ensemble(mixed, [2, 1, 1]).predict(X), torch.tensor([0.5, 0.25, 0.25]).double()
    parts = [member.predict(X) for member in mixed]
    each = Normal(*(torch.cat([getattr(q, name).double() for q in parts], 1) for name in ("mean", "std")))
    mean = each.mean @ shares
    torch.testing.assert_close(
        [p.mean[:, 0], p.std[:, 0] ** 2, p.log_prob(X), each.cdf(p.quantile(0.2)) @ shares],
        [
            mean,
            (each.variance + each.mean**2) @ shares - mean**2,
            (each.log_prob(X).exp() @ shares).log(),
            0 * mean + 0.2,
        ],
        atol=1e-5,
        rtol=1e-5,
    )


def test_calibration_finds_the_best_factor_and_leaves_the_members_alone(mixed):
    x = 4 * torch.rand(1500, 1) - 2
    y, ensemble = x.sin() + torch.randn(1500, 1), Ensemble(mixed)
    best = ensemble.calibrate(x, y, num_samples=1).calibration
    losses = []
    for ensemble.calibration in (best, 0.97 * best, 1.03 * best):
        losses.append(scores.nll(ensemble.predict(x, 1), y))
    assert losses[0] < min(losses[1:])
    assert [member.calibration for member in mixed] == [1, 1, 1]


def test_an_ensemble_saves_with_its_own_networks_and_draws_whole_functions(tmp_path):
    (x, y), built_in = images(), point(MLP((2, 5, 5), 3))
    ensemble = Ensemble([Posterior(*classifier()), Ensemble([built_in, Posterior(*classifier())])], [1, 3])
    ensemble.calibrate(x, y, num_samples=3).metadata["note"] = "kept"
    ensemble.save(tmp_path / "m")
    expected = ensemble.predict(x, 3, seed=0, joint=True, return_samples=True)
    assert not torch.equal(expected.samples[:3], expected.samples[6:])
    for net in (convnet(), [convnet(), convnet()]):
        loaded = load(tmp_path / "m", net=net)
        torch.testing.assert_close(
            loaded.predict(x, 3, seed=0, joint=True, return_samples=True).tensors(), expected.tensors()
        )
        assert loaded.metadata == {"note": "kept"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ensemble([]), "list of posteriors"),
        (lambda: Ensemble([Posterior(*regressor())], [1, 2]), "weights must be 1 number"),
        (
            lambda: Ensemble([Posterior(*regressor()), point(MLP(1), "poisson")]).predict(X),
            "counts.*real numbers",
        ),
        (lambda: Ensemble([point(MLP(1, 2)), point(MLP(1, 3))]).predict(X), "different things"),
        (
            lambda: Ensemble([point(MLP(1, 1), "gaussian"), point(MLP(1, 3), "gaussian")]).predict(X),
            "different things",
        ),
    ],
)
def test_bad_members(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_estimators_of_whole_and_real_numbers_are_refused_at_once_with_a_way_out():
    x = torch.randn(30, 2)
    y = (10 + 3 * x[:, 0]).round()
    named, whole, real = (
        BayesianRegressor(epochs=1, widths=[2], verbose=False, **options).fit(x, y)
        for options in ({"method": "bernoulli"}, {}, {"likelihood": "gaussian"})
    )
    with pytest.raises(ValueError, match="likelihood='gaussian'"):
        Ensemble([named, whole])
    assert Ensemble([named, real]).predict(x[:2]).mean.shape == (2, 1)
