"""Networks as people write and wrap them, under each guide, with plain torch as the oracle."""

import copy
import dataclasses
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.infer import Predictive
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset

from pyrobcnn import Posterior, load
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import BayesianNetwork
from pyrobcnn.passes.noise import Noise
from tests.cases import NETWORK_GUIDES, assert_same_moments, assert_same_state, convnet, images, quiet_fit


class Net(nn.Module):
    """Rows of shape [4, 3] go through `body`, then a dense head."""

    def __init__(self, body, width, **layers):
        super().__init__()
        for name, module in layers.items():
            self.add_module(name, module)
        self.body, self.head = body, nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.body(self, x).reshape(len(x), -1).tanh())


def layer(module, width):
    return Net(lambda m, x: m.a(x), width, a=module)


def dense(wrap):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return Net(lambda m, x: m.a(x.flatten(1)), 5, a=wrap(nn.Linear(12, 5)))


def packed(m, x):
    lengths = 2 + (x[:, 0, 0] > 0).long()
    sequence = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return m.b(sequence._replace(data=m.drop(m.a(sequence.data))))[1][-1]


def attention(m, x):
    q = m.a(x)[:, None]
    return F.scaled_dot_product_attention(q, q, q, dropout_p=0.4 * m.training)


def tokens(m, x):
    return m.a((x.abs() * 3).long().clamp_max(4).flatten(1))


def linear():
    return nn.Linear(3, 3)


ZOO = {
    "circular grouped conv": lambda: layer(
        nn.Conv1d(4, 4, 3, padding="same", groups=2, padding_mode="circular"), 12
    ),
    "transposed conv": lambda: layer(nn.ConvTranspose1d(4, 2, 2, stride=2, output_padding=1), 14),
    "conv3d": lambda: Net(lambda m, x: m.a(x.view(-1, 1, 2, 2, 3)), 4, a=nn.Conv3d(1, 2, 2, bias=False)),
    "norms and prelu": lambda: layer(
        nn.Sequential(linear(), nn.GroupNorm(2, 4), nn.PReLU(4), nn.InstanceNorm1d(4), nn.BatchNorm1d(4)), 12
    ),
    "bilinear": lambda: Net(lambda m, x: m.b(m.a(x[:, 0]), x[:, 1]), 2, a=linear(), b=nn.Bilinear(3, 3, 2)),
    "embedding": lambda: Net(
        lambda m, x: m.b(tokens(m, x)), 24, a=nn.Embedding(5, 2, max_norm=1), b=nn.Linear(2, 2)
    ),
    "sparse bag": lambda: Net(
        lambda m, x: m.b(tokens(m, x)), 3, a=nn.EmbeddingBag(5, 3, sparse=True), b=linear()
    ),
    "weight norm": lambda: dense(parametrizations.weight_norm),
    "old weight norm": lambda: dense(nn.utils.weight_norm),
    "spectral norm": lambda: dense(parametrizations.spectral_norm),
    "old spectral norm": lambda: dense(nn.utils.spectral_norm),
    "orthogonal": lambda: dense(partial(parametrizations.orthogonal, orthogonal_map="cayley")),
    "pruned": lambda: dense(lambda m: prune.l1_unstructured(m, "weight", 0.5)),
    "keyword call": lambda: Net(lambda m, x: m.b(input=m.a(x)), 12, a=linear(), b=linear()),
    "in place": lambda: layer(
        nn.Sequential(nn.ReLU(inplace=True), linear(), nn.Dropout(0.3, inplace=True)), 12
    ),
    "squeeze": lambda: Net(lambda m, x: m.drop(m.a(x[:, :1].squeeze())), 3, a=linear(), drop=nn.Dropout()),
    "time first": lambda: Net(
        lambda m, x: m.drop(m.b(m.a(x.transpose(0, 1)))[0]).sum(0),
        3,
        a=linear(),
        b=nn.GRU(3, 3),
        drop=nn.Dropout(),
    ),
    "folded": lambda: Net(
        lambda m, x: m.drop(m.a(x.transpose(0, 1).flatten(0, 1))).view(4, -1, 3).sum(0),
        3,
        a=linear(),
        drop=nn.Dropout(),
    ),
    "packed": lambda: Net(packed, 3, a=linear(), b=nn.GRU(3, 3), drop=nn.Dropout()),
    "stacked lstm": lambda: Net(
        lambda m, x: m.b(m.a(x))[0], 16, a=linear(), b=nn.LSTM(3, 3, 2, True, True, 0.5, True, proj_size=2)
    ),
    "cell": lambda: Net(lambda m, x: m.b(m.a(x[:, 1]), m.b(m.a(x[:, 0]))), 3, a=linear(), b=nn.GRUCell(3, 3)),
    "transformer": lambda: layer(nn.TransformerEncoderLayer(3, 1, 4, 0.3, batch_first=True), 12),
    "fused attention": lambda: Net(attention, 12, a=linear()),
    "guarded dropout": lambda: Net(lambda m, x: F.dropout(m.a(x)) if m.training else m.a(x), 12, a=linear()),
    "alpha dropout": lambda: layer(nn.Sequential(linear(), nn.SELU(), nn.AlphaDropout(0.3)), 12),
    "channel dropout": lambda: layer(nn.Sequential(linear(), nn.Dropout1d(0.4)), 12),
}
WITH_DROPOUT = [*list(ZOO)[14:20], *list(ZOO)[21:]]
X = torch.randn(8, 4, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _quiet_about_speed(monkeypatch):
    monkeypatch.setattr("pyrobcnn.guides.noise_level._MOST_STEPS", 10)
    warnings.filterwarnings("ignore", "torch.vmap cannot run|LSTM with projections")


def build(name):
    """One pass has given its norms their statistics."""
    torch.manual_seed(0)
    net = ZOO[name]()
    with torch.no_grad():
        net(X.clone())
    return net


def draws(model, guide, x, count, **options):
    return Posterior(model, guide).predict(x, count, return_samples=True, **options).samples


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("family", ["point", "bernoulli", "channel", "concrete", "meanfield"])
def test_any_network_trains_reloads_and_has_a_plain_mean_network(name, family, tmp_path):
    net, x = build(name), X.clone()
    model = BayesianNetwork(net, "gaussian")
    guide = BernoulliGuide(model, 0.5) if family == "bernoulli" else NETWORK_GUIDES[family](model)
    torch.testing.assert_close(Posterior(model, guide).predict_at_mean(x).mean, net.eval()(X.clone()))
    posterior = quiet_fit(model, guide, (x, X[:, 0, :2]), epochs=2, lr=0.05)
    torch.testing.assert_close(posterior.predict_at_mean(x).mean, posterior.mean_network()(X.clone()))
    assert not torch.allclose(posterior.predict_at_mean(x).mean, net(X.clone()))

    expected = posterior.predict(x[:1], 30, seed=0)
    assert bool((expected.epistemic_std > 0).all()) == (family != "point")
    equal_rows = posterior.predict(x[[0, 1, 0]], 3, joint=True, return_samples=True).samples
    torch.testing.assert_close(equal_rows[:, 0], equal_rows[:, 2])
    posterior.save(tmp_path / "m")
    for other in (load(tmp_path / "m", net=build(name)), copy.deepcopy(posterior)):
        torch.testing.assert_close(other.predict(x[:1], 30, seed=0).tensors(), expected.tensors())
    assert torch.equal(x, X)


@pytest.mark.parametrize("name", ZOO)
def test_mean_field_has_the_spread_of_weights_sampled_by_hand(name):
    net = build(name).eval()
    model = BayesianNetwork(net, "gaussian")
    guide, means = MeanFieldGuide(model, init_scale=0.2), copy.deepcopy(net.state_dict())

    @torch.no_grad()
    def by_hand():
        for key in model.weight_names:
            net.get_parameter(key).copy_(means[key] + 0.2 * torch.randn_like(means[key]))
        return net(X[:2].clone())

    oracle = torch.stack([by_hand() for _ in range(200)])
    assert_same_moments(draws(model, guide, X[:1], 200), oracle[:, :1])
    assert_same_moments(draws(model, guide, X[:2], 200), oracle)


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_adopted_dropout_has_plain_torchs_spread_and_draws_whole_functions(name):
    net = build(name)
    model = BayesianNetwork(net, "gaussian")
    guide, x = BernoulliGuide.from_dropout(model), X[[0, 0]]
    with torch.no_grad():
        oracle = net.train()(X[[0] * 3000])
    joint = draws(model, guide, x, 200, joint=True)
    stock = Predictive(model, guide=guide, num_samples=200, parallel=True)(x)["f"]
    for found in (draws(model, guide, x, 200), joint, stock):
        assert_same_moments(found[:, 0], oracle)
    torch.testing.assert_close([joint[:, 0], stock[:, 0]], [joint[:, 1], stock[:, 1]])
    torch.testing.assert_close(Posterior(model, guide).predict_at_mean(x).mean, net.eval()(x.clone()))


@pytest.mark.parametrize("by", ["element", "channel"])
@pytest.mark.parametrize("name", ["time first", "folded"])
def test_masks_find_the_rows_wherever_they_are(name, by):
    net = build(name).eval()
    model = BayesianNetwork(net, "gaussian")
    guide = BernoulliGuide(model, 0.5, layers=["a"], by=by)
    shape = (4, 1, 3) if by == "element" else (1, 1, 3)
    net.a.register_forward_hook(lambda *a: (a[2].view(4, 1, 3) * F.dropout(torch.ones(shape))).view_as(a[2]))
    with torch.no_grad():
        oracle = torch.cat([net(X[:1]) for _ in range(300)])
    for joint in (False, True):
        assert_same_moments(draws(model, guide, X[:2], 300, joint=joint)[:, 0], oracle)


class Recomputed(nn.Sequential):
    how = None

    def forward(self, x):
        if self.how == "sequential":
            return checkpoint_sequential(list(self), 2, x, use_reentrant=False)
        h = self[0](x)
        rest = nn.Sequential(*list(self)[1:])
        return rest(h) if self.how is None else checkpoint(rest, h, use_reentrant=self.how == "reentrant")


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "sequential"])
@pytest.mark.parametrize("family", NETWORK_GUIDES)
def test_checkpointing_changes_nothing(how, family):
    def fitted(how):
        torch.manual_seed(0)
        net = Recomputed(*convnet())
        net.how = how
        model = BayesianNetwork(net, layers=None)
        names = ["0", "4"] if family != "channel" else ["4", "7"]
        make = NETWORK_GUIDES[family]
        guide = make(model, layers=names) if family in ("bernoulli", "channel", "concrete") else make(model)
        return quiet_fit(model, guide, images(), epochs=2, seed=0)

    assert_same_state(fitted(how), fitted(None))


WRAPPERS = {
    "data parallel": nn.DataParallel,
    "compiled": torch.compile,
    "inner data parallel": lambda net: nn.Sequential(nn.DataParallel(net[0]), *net[1:]),
    "bfloat16": lambda net: net.bfloat16(),
    "float16": lambda net: net.half(),
    "channels last": lambda net: net.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("make_guide", [BernoulliGuide, MeanFieldGuide])
def test_a_wrapped_or_rounded_network_fits_as_the_plain_one(wrapper, make_guide):
    net, results = convnet().bfloat16().half().float(), []
    for own in (WRAPPERS[wrapper](copy.deepcopy(net)), net):
        model = BayesianNetwork(own)
        guide = make_guide(model)
        if "16" in wrapper and own is not net:
            model.bfloat16(), guide.half()
        posterior = quiet_fit(model, guide, images(), epochs=2, optimizer=torch.optim.SGD, lr=0.1, seed=0)
        results.append(posterior.predict_at_mean(images()[0]).tensors())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("data", [{"batch_size": 1}, {"micro_batch_size": 1}, {"loader": 8}])
def test_batchnorm_trains_through_a_batch_of_one(data):
    model = BayesianNetwork(nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))
    x, options = torch.randn(25, 2), dict(data)
    pairs = (x, (x[:, 0] > 0).long())
    pairs = DataLoader(TensorDataset(*pairs), options.pop("loader")) if "loader" in options else pairs
    history = quiet_fit(model, PointGuide(model), pairs, epochs=5, lr=0.05, **options).history
    assert history.nll[-1] < 0.8 * history.nll[0]


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    logits: torch.Tensor


class TwoInputs(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack, self.words, self.mix, self.out = pack, nn.Embedding(5, 3), nn.Linear(5, 6), nn.Linear(6, 2)

    def forward(self, ids, extra):
        hidden = self.mix(torch.cat([self.words(ids).mean(1), extra], 1)).relu()
        return self.pack(hidden, self.out(hidden))


@pytest.mark.parametrize(
    ("pack", "output"),
    [
        (Output, "logits"),
        (lambda hidden, logits: {"hidden": hidden, "logits": logits}, "logits"),
        (lambda hidden, logits: {"loss": None, "logits": logits}, None),
        (lambda hidden, logits: (hidden, logits), 1),
    ],
)
def test_several_inputs_and_outputs_in_any_container(pack, output, tmp_path):
    ids, extra, y = torch.randint(5, (20, 4)), torch.randn(20, 2), torch.arange(20) % 2
    named, net = {"extra": extra.numpy(), "ids": ids}, TwoInputs(pack)
    forms = [
        ((ids, extra), y),
        (named, y),
        StackDataset(StackDataset(ids=ids, extra=extra), y),
        StackDataset(Subset(TensorDataset(ids, extra), range(20)), y),
    ]
    fits = []
    for data in forms:
        model = BayesianNetwork(net, output=output)
        fits.append(
            quiet_fit(
                model, guide := ConcreteGuide(model), data, epochs=2, batch_size=8, validation=data, seed=0
            )
        )
        assert_same_state(fits[0], fits[-1])
    fits[0].calibrate(named, y).save(tmp_path / "m")
    loaded, plain = load(tmp_path / "m", net=net), fits[0].mean_network()
    plain.pack = lambda hidden, logits: logits / loaded.calibration
    for x in (named, (ids, extra), forms[2], DataLoader(forms[3], 7), StackDataset(ids=ids, extra=extra)):
        torch.testing.assert_close(loaded.predict_at_mean(x).probs, plain(ids, extra).softmax(1))
    assert Predictive(model, guide=guide, num_samples=3)({"ids": ids, "extra": extra})["f"].shape == (
        3,
        20,
        2,
    )


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean, self.noise = nn.Linear(2, 4), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        h = self.body(x).relu()
        return torch.cat([self.mean(h), self.noise(h)], 1)


def test_the_default_masks_spare_every_head():
    assert list(BernoulliGuide(BayesianNetwork(TwoHeads(), "heteroscedastic")).drop_probs) == ["body"]


def test_a_noise_of_your_own_reaches_predictive():
    class Jitter(Noise):
        def applied(self, net, weights, survey, num_rows):
            return net.register_forward_hook(lambda layer, args, output: output + torch.randn(()))

    class JitterGuide(PointGuide):
        def noise(self, *, joint):
            return Jitter()

    model, x = BayesianNetwork(net := nn.Linear(3, 1), "gaussian"), X[:1, 0]
    f = Predictive(model, guide=JitterGuide(model), num_samples=500, parallel=True)(x)["f"]
    assert_same_moments(f, net(x).detach() + torch.randn(5000, 1, 1))
    stale = poutine.trace(JitterGuide(model)).get_trace(x).nodes["noise"]["value"]
    with pytest.raises(ValueError, match="another model"):
        poutine.condition(BayesianNetwork(net), {"noise": stale})(x)


class Stored(nn.Module):
    def __init__(self, in_lambda):
        super().__init__()
        self.layer = nn.Linear(12, 2)
        self.run, self.weights = (lambda x: self.layer(x)) if in_lambda else None, [self.layer.weight]

    def forward(self, x):
        return self.run(x.flatten(1)) if self.run else x.flatten(1) @ self.weights[0].T


def unread(m, x):
    h = m.a(x)
    m.drop(h)
    return h


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.jit.script(nn.Linear(3, 2)), "TorchScript.*Python module"),
        (lambda: nn.Linear(3, 2, dtype=torch.cfloat), "complex"),
        (
            lambda: layer(nn.BatchNorm1d(4, track_running_stats=False), 12),
            "layer a .*track_running_stats=True",
        ),
        (lambda: Stored(in_lambda=True), "layer.weight through a lambda"),
        (lambda: Stored(in_lambda=False), "layer.weight through a lambda"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 2), nn.Flatten(0)), "rows must come first"),
        (lambda: nn.GRU(3, 2, batch_first=True), "tensors 0, 1.*output=0"),
        (lambda: TwoInputs(Output), "missing 1 required"),
    ],
)
def test_what_cannot_work_is_refused_with_a_way_out(make, message):
    def predict():
        model = BayesianNetwork(make(), "gaussian")
        Posterior(model, PointGuide(model)).predict(X)

    with pytest.raises(ValueError, match=message):
        predict()


def test_dropout_whose_result_is_ignored_is_refused():
    model = BayesianNetwork(Net(unread, 12, a=linear(), drop=nn.Dropout(inplace=True)))
    with pytest.raises(ValueError, match=r"h = dropout\(h\)"):
        Posterior(model, BernoulliGuide.from_dropout(model)).predict(X)


def test_rows_that_depend_on_each_other_are_pointed_out():
    model = BayesianNetwork(Net(lambda m, x: m.a(x, x, x)[0], 12, a=nn.MultiheadAttention(3, 1)))
    with pytest.warns(UserWarning, match="batch_first=True"):
        Posterior(model, PointGuide(model)).predict(X)
