"""What a GPU needs, checked without one: by the `meta` device, or by watching the calls."""

import copy
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from pyrobcnn import BayesianRegressor, Posterior, fit
from pyrobcnn.data.images.augment import Augmentation, Augmented
from pyrobcnn.devices import CPU, resolve_device, sized_for
from pyrobcnn.guides import BernoulliGuide, MeanFieldGuide
from pyrobcnn.latent import Group, Request
from pyrobcnn.models import BayesianNetwork, FastNet
from pyrobcnn.passes.bits import scaled_mask
from pyrobcnn.seeding import generators
from pyrobcnn.training.batches import Batches
from pyrobcnn.training.ranks import Ranks
from tests.cases import assert_same_state, classifier, convnet, gp_case, images, quiet_fit, table

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Failing(TorchFunctionMode):
    """Fails, as a GPU or an older torch would, where `is_bad` meets a tensor that has draws."""

    def __init__(self, is_bad):
        super().__init__()
        self.is_bad = is_bad

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert not (self.is_bad(func, args) and torch._C._functorch.is_batchedtensor(args[0]))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("drop_prob", [0.5, 0.2])
def test_masks_never_read_bits_as_another_type_under_vmap(drop_prob):
    with Failing(lambda func, args: func is torch.Tensor.view and isinstance(args[1], torch.dtype)):
        inner = torch.vmap(
            lambda _: scaled_mask((3, 40), drop_prob, torch.float32, CPU), randomness="different"
        )
        masks = torch.vmap(inner, randomness="different")(torch.empty(2, 5))
    assert len(masks.flatten(0, 1).unique(dim=0)) == 10


def fastnet():
    model = BayesianNetwork(FastNet((3, 8, 8), widths=(24, 24, 24)))
    return model, BernoulliGuide(model, 0.1)


def test_batch_norm_of_many_draws_cannot_reach_cudnn():
    (_, guide), x = fastnet(), torch.randn(2, 3, 8, 8)
    with Failing(lambda func, _: func in (torch.nn.functional.batch_norm, torch.batch_norm)):
        assert guide.draw(x, Group(range(3), 3, False)).shape == (3, 2, 10)


def test_chunks_are_larger_off_the_cpu():
    (model, guide), (spectral, factorised, *_) = fastnet(), gp_case("fvssgp")

    def sizes(device):
        for part in (model, guide, spectral):
            part.to(device)
        footprint = guide.footprint(torch.zeros(2, 3, 8, 8, device=device), joint=False)
        draws = footprint.draws_at_once(100, model.anchor, joint=False)
        return np.array([draws * footprint.rows_at_once(draws, model.anchor), factorised.chunk_rows])

    assert (10 * sizes("cpu") < sizes("meta")).all()


def test_augmentation_takes_whole_batches_on_the_models_device():
    (_, guide), pairs = classifier(), TensorDataset(*images())
    batches = Batches.of(Augmented(pairs, Augmentation(True, 1, 0.1)), None, 8, guide, Ranks(), 0)
    batches.device, seen = torch.device("meta"), []
    batches._batch = lambda data, share: seen.append(data)
    with mock.patch.object(TensorDataset, "__getitem__", side_effect=AssertionError):
        list(batches.epoch(0))
    assert [(x.device.type, len(x), y.device.type) for x, y in seen] == 3 * [("meta", 8, "meta")]


def test_an_estimator_is_pickled_from_the_cpu_and_goes_back_to_any_gpu():
    (x, y), moves = table(), []
    fitted = BayesianRegressor("exact", epochs=1, verbose=False).fit(x.numpy(), y.numpy())
    with (
        mock.patch.object(Posterior, "device", torch.device("cuda", 0)),
        mock.patch.object(
            Posterior, "to", lambda p, device: moves.append((p is fitted.posterior_, device)) or p
        ),
    ):
        twin = pickle.loads(pickle.dumps(fitted))
    assert moves == [(False, "cpu"), (False, "auto")]
    assert vars(twin).keys() == vars(fitted).keys()


@pytest.mark.parametrize("method", ["auto", "exact", "svgp", "vssgp", "meanfield"])
def test_a_move_leaves_no_tensor_of_the_model_behind(method):
    x, y = table()
    fitted = BayesianRegressor(method, epochs=1, verbose=False).fit(
        x.numpy(), y.numpy(), sample_weight=np.arange(24) % 3 + 1
    )
    moved, devices = copy.deepcopy(fitted.posterior_).to("meta"), set()

    class Watching(pickle.Pickler):
        def persistent_id(self, value):
            return devices.add(value.device.type) or 1 if isinstance(value, torch.Tensor) else None

    for member in getattr(moved, "members", [moved]):
        for own in getattr(member, "members", [member]):
            Watching(mock.Mock()).dump([own.model, own.family])
    assert devices == {"meta"}


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_other_accelerators_are_refused_by_name(device):
    with pytest.raises(ValueError, match=f"'{device}' is not supported.*Use 'cpu' or 'cuda'"):
        fit(*classifier(), images(), device=device)


def test_a_process_group_of_the_users_own_gets_this_ranks_gpu():
    with (
        mock.patch.multiple(
            "torch.distributed", is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 2
        ),
        mock.patch("torch.cuda.set_device") as set_device,
    ):
        assert Ranks.join(torch.device("cuda", 1)) == Ranks(1, 2)
    set_device.assert_called_once_with(torch.device("cuda", 1))


@needs_a_gpu
def test_cuda_runs_fastnets_draws_together_and_its_estimator_pickles():
    model, guide = fastnet()
    posterior = Posterior(model, guide).to("cuda")
    assert posterior.predict(torch.randn(4, 3, 8, 8), 5).mutual_information.min() > 0  # a fallback would warn
    x, y = (values.numpy() for values in table())
    fitted = BayesianRegressor(epochs=2, device="cuda", verbose=False).fit(x, y)
    assert b"cuda:0" not in pickle.dumps(fitted)


@needs_a_gpu
def test_cuda_resumes_bit_for_bit_with_deterministic_algorithms(tmp_path, monkeypatch):
    def stop(posterior):
        raise KeyboardInterrupt

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options = {"epochs": 3, "seed": 0, "batch_size": 8, "device": "cuda"}
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(KeyboardInterrupt):
            quiet_fit(*classifier(), images(), checkpoint=tmp_path / "c", callback=stop, **options)
        resumed = quiet_fit(*classifier(), images(), checkpoint=tmp_path / "c", **options)
        assert_same_state(resumed, quiet_fit(*classifier(), images(), **options))
    finally:
        torch.use_deterministic_algorithms(False)


def test_fit_leaves_the_users_model_and_guide_where_they_were():
    model, guide = classifier()
    with (
        mock.patch.object(Posterior, "to", autospec=True) as move,
        mock.patch("pyrobcnn.training.fit.resolve_device", return_value=torch.device("cpu", 0)),
    ):
        fit(model, guide, images(), epochs=1, progress=False)
    assert [call.args[1] for call in move.call_args_list] == [torch.device("cpu", 0), torch.device("cpu")]
    assert all(call.args[0].model is model for call in move.call_args_list)


@pytest.mark.parametrize("wrapped_on", ["cpu", "meta"])
def test_the_mean_network_returns_to_the_cpu_if_it_came_from_there(wrapped_on):
    model = BayesianNetwork(convnet().to(wrapped_on))
    posterior = Posterior(model, BernoulliGuide(model)).to("meta")
    with mock.patch.object(nn.Module, "cpu", autospec=True, side_effect=lambda net: net) as to_cpu:
        net = posterior.mean_network()
    assert to_cpu.call_args_list == [mock.call(net)] * (wrapped_on == "cpu")


def test_a_guide_follows_the_model_that_moved_with_another_guide():
    (model, first), (x, y) = classifier(), images()
    second = MeanFieldGuide(model)
    Posterior(model, first).to("meta")
    second(x.to("meta"), y.to("meta"))
    assert {p.device.type for p in second.parameters()} == {"meta"}


@pytest.mark.parametrize("name", ["bernoulli", "channel", "adopted", "meanfield"])
def test_joint_draws_take_the_same_random_numbers_on_every_device(name, monkeypatch):
    """The `meta` device has no generator, so the CPU's ends in the same state only if it made them all."""
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 30_000)
    states = {"cpu": [], "meta": []}
    for device, seen in states.items():
        guide = Posterior(*classifier(name)).to(device).family

        def draw(x, group, draw=guide.draw, seen=seen):
            f = draw(x, group)
            seen.append(generators(CPU)[0].get_state())
            return f

        guide.draw = draw
        with torch.no_grad():
            list(guide.predict_f(images(1)[0].to(device), Request(1000, joint_seed=1)).marginals())
    assert len(states["cpu"]) > 1
    torch.testing.assert_close(states["cpu"], states["meta"])


@pytest.fixture
def old_card():
    fault = RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore.")
    with (
        mock.patch.multiple("torch.cuda", is_available=lambda: True, current_device=lambda: 0),
        mock.patch("torch.ones", side_effect=fault),
    ):
        yield


@pytest.mark.usefixtures("old_card")
def test_a_card_without_kernels_is_passed_over_by_auto_and_refused_by_name():
    with pytest.warns(UserWarning, match="no kernel image.*The CPU is used"):
        assert resolve_device("auto") == torch.device("cpu")
    with pytest.raises(ValueError, match=r"no kernel image.*device='cpu'"):
        resolve_device("cuda")


@pytest.mark.parametrize(("free", "rows"), [(80e9, 1600), (1.5e9, 400), (1e8, 25), (0, 1)])
def test_pieces_of_work_fit_a_gpus_free_memory(free, rows):
    with mock.patch("pyrobcnn.devices.free_memory", return_value=free):
        assert sized_for(torch.device("cuda", 0), 100) == rows


def on_the_cpu():
    torch.empty(2**60, dtype=torch.uint8)


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")


@pytest.mark.parametrize(("allocate", "place"), [(on_the_cpu, "computer"), (on_a_gpu, "GPU")])
@pytest.mark.parametrize("from_rows", [0, 10])
def test_running_out_of_memory_is_one_line_with_a_way_out(allocate, place, from_rows):
    class Greedy(nn.Linear):
        def forward(self, x):
            return allocate() if len(x) > from_rows else super().forward(x)

    model, x = BayesianNetwork(Greedy(1, 1), "gaussian"), torch.randn(20, 1)
    guide = MeanFieldGuide(model)
    with pytest.raises(MemoryError, match=rf"^The {place} ran out of memory\. .*batch_size.*$"):
        quiet_fit(model, guide, (x, x))
    with pytest.raises(torch.OutOfMemoryError, match=rf"^The {place} ran out of memory\. .*fewer draws.*$"):
        Posterior(model, guide).predict(x)


@pytest.mark.parametrize(("device", "expected"), [("cpu", True), ("meta", False)])
def test_off_the_cpu_only_recurrent_layers_do_without_cudnn(device, expected):
    seen = {}

    class Watched(nn.GRU):
        def forward(self, x):
            seen["rnn"] = torch.backends.cudnn.enabled
            return super().forward(x)[0][:, -1]

    class Head(nn.Linear):
        def forward(self, x):
            seen["head"] = torch.backends.cudnn.enabled
            return super().forward(x)

    model = BayesianNetwork(nn.Sequential(Watched(2, 3, batch_first=True), Head(3, 2))).to(device)
    model(torch.zeros(4, 5, 2, device=device))
    assert seen == {"rnn": expected, "head": True}


def test_rounding_that_depends_on_the_size_of_the_batch_is_not_taken_for_rows_that_interact():
    class Coarse(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 0.01 * (len(x) % 2)

    model = BayesianNetwork(Coarse(2, 3))
    with warnings.catch_warnings(action="error"):
        assert model.output_shape(torch.randn(5, 2)) == (3,)
