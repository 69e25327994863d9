import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import MultiStepLR, OneCycleLR
from torch.utils.data import DataLoader, Dataset

from pyrobcnn import Muon, load
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork
from tests.cases import assert_same_state, classifier, convnet, images, quiet_fit


class Jittered(Dataset):
    """Random augmentation, and something that happens at a chosen read."""

    def __init__(self, at=None, event=None):
        self.x, self.y = images()
        self.reads, self.at, self.event = 0, at, event

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.reads += 1
        if self.reads == self.at:
            self.event(self)
        return self.x[row] + 0.1 * torch.randn(2, 5, 5), self.y[row]


def interrupt(_):
    raise KeyboardInterrupt


def run(data, **options):
    return quiet_fit(*classifier("concrete"), data, **{"epochs": 4, "batch_size": 8, "seed": 0} | options)


@pytest.mark.parametrize("seconds", [0, 60], ids=["within an epoch", "between epochs"])
@pytest.mark.parametrize(
    "wrap", [lambda d: d, partial(DataLoader, batch_size=8, shuffle=True)], ids=["set", "loader"]
)
@pytest.mark.parametrize(
    "options",
    [
        {"validation": images(9), "patience": 9},
        {"schedule": lambda o, steps: OneCycleLR(o, 0.01, steps)},
        {
            "optimizer": partial(torch.optim.SGD, momentum=0.9),
            "schedule": lambda o, _: MultiStepLR(o, [3, 10]),
        },
    ],
    ids=["default", "one cycle", "sgd"],
)
def test_an_interrupted_run_resumes_exactly(tmp_path, seconds, wrap, options):
    saving = {"checkpoint": tmp_path / "c", "checkpoint_seconds": seconds} | options
    with pytest.raises(KeyboardInterrupt):
        run(wrap(Jittered(24 * 3 + 12, interrupt)), **saving)
    data = Jittered()
    resumed, whole = run(wrap(data), **saving | {"seed": None}), run(wrap(Jittered()), **options)
    assert data.reads <= 24 * 3  # the check, and two epochs
    assert_same_state(resumed, whole)
    assert (resumed.history.nll, resumed.history.kl) == (whole.history.nll, whole.history.kl)


@pytest.mark.parametrize(
    "optimizer", [None, partial(torch.optim.SGD, lr=0.01, momentum=0.9, fused=True), Muon]
)
def test_a_channels_last_network_resumes_exactly(tmp_path, optimizer):
    def run(epochs, **options):
        torch.manual_seed(0)
        model = BayesianNetwork(convnet().to(memory_format=torch.channels_last))
        options |= {"epochs": epochs, "optimizer": optimizer, "schedule": "constant", "seed": 0}
        return quiet_fit(model, BernoulliGuide(model), images(), **options)

    run(2, checkpoint=tmp_path / "c")
    assert_same_state(run(4, checkpoint=tmp_path / "c"), run(4))


def test_four_epochs_equal_two_and_two_more(tmp_path):
    run(images(), epochs=2, schedule="constant", checkpoint=tmp_path / "c")
    assert_same_state(
        run(images(), schedule="constant", checkpoint=tmp_path / "c"), run(images(), schedule="constant")
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_process_resumes_exactly(tmp_path, pytestconfig):
    script = (
        "import os, sys, torch; from tests.training.test_checkpoints import *; torch.set_num_threads(1);"
        "run(Jittered(84, lambda _: os.kill(os.getpid(), signal.SIGKILL)), checkpoint=sys.argv[1])"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "c"], cwd=pytestconfig.rootpath)
    assert killed.returncode == -signal.SIGKILL
    assert len(load(tmp_path / "c", net=convnet()).history.nll) == 2
    assert_same_state(run(Jittered(), checkpoint=tmp_path / "c"), run(Jittered()))


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_non_finite_loss_stops_and_keeps_the_last_good_checkpoint(tmp_path, seconds):
    poisoned = Jittered(24 * 3 + 12, lambda data: data.x.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match=r"non-finite.*epoch 3.*last good checkpoint"):
        run(poisoned, checkpoint=tmp_path / "c", checkpoint_seconds=seconds)
    assert load(tmp_path / "c", net=convnet()).predict(images()[0]).probs.isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed"),
        ({"batch_size": 4}, "batch size"),
        ({"lr": 0.5}, "learning rate"),
        ({"epochs": 1}, "epochs"),
        ({"sample_weight": torch.arange(24)}, "row weights"),
        ({"data": (images()[0], images()[1].flip(0))}, "data set"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(tmp_path, change, message):
    run(images(), epochs=2, checkpoint=tmp_path / "c")
    before = (tmp_path / "c").read_bytes()
    with pytest.raises(ValueError, match=f"another run.*{message}"):
        run(**{"data": images(), "checkpoint": tmp_path / "c"} | change)
    assert (tmp_path / "c").read_bytes() == before


def test_a_finished_model_is_never_overwritten_as_a_checkpoint(tmp_path):
    run(images(), epochs=1).save(tmp_path / "m")
    with pytest.raises(ValueError, match="not a checkpoint"):
        run(images(), checkpoint=tmp_path / "m")
