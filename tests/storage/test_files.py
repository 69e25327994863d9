import errno
import stat
from collections import Counter

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pyrobcnn import Posterior, load
from pyrobcnn.guides import PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, Likelihood
from pyrobcnn.storage import container
from pyrobcnn.storage.atomic import atomic_path
from tests.cases import classifier, convnet, quiet_fit, regressor

KEYS = st.text(max_size=3) | st.integers()
TREES = st.recursive(
    st.none() | st.booleans() | KEYS | st.floats(allow_nan=False) | st.lists(KEYS).map(Counter),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(tree=TREES)
def test_plain_values_come_back_as_they_were(tree, tmp_path_factory):
    path = tmp_path_factory.mktemp("tree") / "f"
    container.write(path, {"tree": tree})
    assert repr(container.read(path)) == repr({"tree": tree})


@pytest.fixture
def saved(tmp_path):
    Posterior(*regressor()).save(tmp_path / "m")
    return tmp_path / "m"


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file(saved, share):
    saved.write_bytes(saved.read_bytes()[: int(share * saved.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        load(saved)


@given(share=st.floats(0, 0.999), bit=st.integers(0, 7))
def test_a_flipped_bit_anywhere_is_refused(share, bit, tmp_path_factory):
    path, posterior = tmp_path_factory.mktemp("bit") / "m", Posterior(*regressor(widths=[300]))
    posterior.save(path)
    data = bytearray(path.read_bytes())
    data[int(share * len(data))] ^= 1 << bit
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"damaged|not a pyrobcnn|newer"):
        load(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("widths", [10**5] * 2),
        ("widths", [1] * 10**5),
        ("widths", "many"),
        ("input_shape", None),
        ("depth", 3),
    ],
)
def test_an_altered_description_is_refused_before_anything_large_is_built(saved, key, value, monkeypatch):
    tree, sizes, empty = container.read(saved), [], torch.nn.init.kaiming_uniform_
    tree["description"]["model"]["parts"]["net"]["settings"][key] = value
    container.write(saved, tree)
    monkeypatch.setattr(
        torch.nn.init, "kaiming_uniform_", lambda w, **k: sizes.append(w.numel()) or empty(w, **k)
    )
    with pytest.raises(ValueError, match="is damaged"):
        load(saved)
    assert sum(sizes) + 100 * len(sizes) < 2_000_000


def test_foreign_missing_and_newer_files(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
        Posterior(*regressor()).save(saved)
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        load(saved)
    for save in (torch.save, safetensors.torch.save_file):
        save({"w": torch.zeros(1)}, saved)
        with pytest.raises(ValueError, match="not a pyrobcnn"):
            load(saved)
    with pytest.raises(FileNotFoundError, match="no model file"):
        load(saved.with_name("absent"))


def test_a_file_cannot_name_code_to_run(saved):
    tree = container.read(saved)
    tree["description"]["model"]["class"] = "builtins.print"
    container.write(saved, tree)
    with pytest.raises(ValueError, match="needs a class"):
        load(saved)


def test_your_own_network_must_be_given_and_must_match(tmp_path):
    Posterior(*classifier()).save(tmp_path / "m")
    with pytest.raises(ValueError, match=r"Sequential.*net=MyNet"):
        load(tmp_path / "m")
    with pytest.raises(ValueError, match="not saved from a network like"):
        load(tmp_path / "m", net=nn.Sequential(nn.Linear(2, 2)))


def test_your_own_guide_precision_frozen_layers_and_metadata(tmp_path):
    class Mine(PointGuide):
        pass

    def net():
        return nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 1))

    frozen = net().double()
    frozen[0].requires_grad_(False)
    model, x = BayesianNetwork(frozen, "gaussian", prior_scale=0.3), torch.randn(9, 1)
    posterior = quiet_fit(model, Mine(model), (x, x), epochs=2)
    posterior.metadata["columns"] = ["a", "b"]
    posterior.save(tmp_path / "m")
    with pytest.raises(ValueError, match=r"classes=\[Mine\]"):
        load(tmp_path / "m", net=net())
    loaded = load(tmp_path / "m", net=net(), classes=[Mine])
    assert (loaded.metadata, loaded.model.prior_scale) == ({"columns": ["a", "b"]}, 0.3)
    assert not loaded.model.net[0].weight.requires_grad
    assert torch.equal(loaded.model.net[1].weight, posterior.guide.mean_weights()["1.weight"])


def test_a_guide_and_a_likelihood_of_your_own_keep_their_arguments(tmp_path):
    class Scaled(PointGuide):
        def __init__(self, model, factor=1.0):
            super().__init__(model)
            self.factor = factor

    class Trials(Likelihood):
        def __init__(self, count, link=torch.sigmoid):
            super().__init__()
            self.count, self.link = count, link

        def forward(self, f):
            return torch.distributions.Binomial(self.count, self.link(f))

    model = BayesianNetwork(MLP(1), Trials(7))
    Posterior(model, Scaled(model, 10.0)).save(tmp_path / "m")
    loaded = load(tmp_path / "m", classes=[Scaled, Trials])
    assert (loaded.guide.factor, loaded.model.likelihood.count) == (10, 7)
    model = BayesianNetwork(MLP(1), Trials(7, link=lambda f: f.exp()))
    with pytest.raises(ValueError, match=r"Cannot save.*link"):
        Posterior(model, PointGuide(model)).save(tmp_path / "m")


def test_adopted_dropout_must_have_the_saved_rate(tmp_path):
    Posterior(*classifier("adopted")).save(tmp_path / "m")
    other = convnet()
    other[6].p = 0.6
    with pytest.raises(ValueError, match=r"rates \[0.3\], and not \[0.6\]"):
        load(tmp_path / "m", net=other)


def test_a_failed_write_keeps_the_old_file(saved):
    def write_half():
        with atomic_path(saved) as scratch:
            scratch.write_text("half")
            raise OSError("disk full")

    before = saved.read_bytes()
    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_saving_over_a_file_keeps_its_mode(saved, mode):
    saved.chmod(mode)
    with atomic_path(saved) as scratch:
        scratch.write_text("secret")
        assert stat.S_IMODE(scratch.stat().st_mode) == 0o600
    assert stat.S_IMODE(saved.stat().st_mode) == mode
    Posterior(*regressor()).save(saved)
    assert stat.S_IMODE(saved.stat().st_mode) == mode


def test_a_new_file_has_the_usual_mode(saved):
    (other := saved.with_name("other")).touch()
    assert saved.stat().st_mode == other.stat().st_mode


def test_a_full_disk_names_the_file(saved, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match=rf"Cannot write .*{saved.name} \(No space left.*Free some") as caught:
        Posterior(*regressor()).save(saved)
    assert caught.value.errno == errno.ENOSPC


def test_too_much_metadata_is_refused_before_anything_is_written(tmp_path):
    posterior = Posterior(*regressor())
    posterior.metadata["notes"] = "a" * 100_000_000
    with pytest.raises(ValueError, match=r"metadata.*the limit is 100 MB"):
        posterior.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())
