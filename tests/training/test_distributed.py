"""Two real gloo processes on the loopback interface."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from pyrobcnn import load
from tests.cases import convnet
from tests.training.distributed_job import one_step, validated


def torchrun(root, folder, stage):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *launcher, "-m", "tests.training.distributed_job", folder, stage]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        command, cwd=root, env=os.environ | loopback, capture_output=True, text=True, timeout=280
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_two_processes_take_one_processs_step_and_resume_after_a_kill(tmp_path, pytestconfig):
    killed = torchrun(pytestconfig.rootpath, tmp_path, "first")
    assert "SIGKILL" in killed.stderr, killed.stderr
    ranks = [torch.load(tmp_path / f"first-{rank}.pt") for rank in range(2)]

    for name, alone in {
        "network": one_step("network"),
        "gp": one_step("gp"),
        "single rows": one_step("gp", 1),
    }.items():
        for rank in ranks:
            torch.testing.assert_close(rank[name][0], alone[0], rtol=1e-9, atol=1e-12)
    # Each rank read its own rows, once to check them and once to train.
    first, second = (rank["network"][1] for rank in ranks)
    assert (len(first), len(second)) == (26, 24)
    assert sorted(first[13:] + second[12:]) == list(range(25))
    assert ranks[0]["masks"].shape == ranks[1]["masks"].shape
    assert not torch.equal(ranks[0]["masks"], ranks[1]["masks"])
    assert [rank["validated"][1] for rank in ranks] == [5, 4]
    assert ranks[0]["validated"][0] == ranks[1]["validated"][0] == pytest.approx(validated()[0])

    assert len(load(tmp_path / "checkpoint-0", net=convnet()).history.nll) == 2
    resumed = torchrun(pytestconfig.rootpath, tmp_path, "resume")
    assert resumed.returncode == 0, resumed.stderr
    assert not (tmp_path / "checkpoint-1").exists()
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"resumed-{rank}.pt"), ranks[0]["whole"], rtol=0, atol=0
        )
