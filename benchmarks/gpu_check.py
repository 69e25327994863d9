"""The first thing to run on a GPU: the CUDA tests, the docs' examples, the benchmarks, and FastNet.

It downloads nothing. A stage that fails is recorded, and the others go on.
"""

import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.__main__ import CASES
from experiments import cifar10_fast, datasets, images
from experiments.harness import Experiment
from pyrobcnn.evaluation import scores

ROOT = Path(__file__).parents[1]
_SECONDS = 420  # after which no further stage starts
SETTINGS = cifar10_fast.Settings((64, 256, 256), epochs=8, draws=10, micro_batch_size=None)


def cuda_tests() -> dict:
    return _pytest("-k", "cuda", *map(str, _test_files()))


def docs_examples(run: Experiment) -> dict:
    """They take the default device, as a reader's copy of them would."""
    return _pytest("tests/test_docs.py", "-k", run.size("examples", "examples and networks"))


def _pytest(*arguments: str) -> dict:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    if done.returncode:
        raise RuntimeError(done.stdout[-4000:] + done.stderr[-1000:])
    return {"summary": done.stdout.splitlines()[-1]}


def _test_files() -> list[Path]:
    """Others may need packages that this machine lacks."""
    return [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "needs a GPU" in path.read_text("utf-8")
    ]


def fastnet(run: Experiment) -> dict:
    """On CIFAR-10 if --data has it. Otherwise on as many made-up images, which gives the time alone."""
    is_real = any((run.data / name).exists() for name in ("cifar10", "cifar-10-batches-py"))
    if is_real:
        data = images.by_channel(datasets.cifar10(run.data))
    else:
        y, held = torch.arange(run.size(60_000, 24)) % 10, run.size(10_000, 4)
        x = torch.randn(len(y), 3, 32, 32) + torch.randn(10, 3, 1, 1)[y]
        data = datasets.Split(x[held:], y[held:], x[:held], y[:held])
    run.settings, run.bfloat16 = SETTINGS, run.device != "cpu"
    (run.runs / "fastnet.safetensors").unlink(missing_ok=True)
    posterior = cifar10_fast.train(run, data)
    prediction = posterior.predict(data.x_test, run.size(SETTINGS.draws, 2))
    about = {"data": "CIFAR-10" if is_real else "made up", "train_seconds": posterior.history.seconds[-1]}
    return about | scores.summary(prediction, data.y_test)


def attempt(name: str, stage: Callable[[], dict], deadline: float) -> dict:
    if time.monotonic() > deadline:
        return {"failure": "It was not started, for lack of time."}
    print(f"Running: {name}", flush=True)
    try:
        return stage()
    except Exception:
        traceback.print_exc()
        return {"failure": traceback.format_exc(limit=-2).replace(str(ROOT), ".")}


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("gpu_check", __doc__, argv, results=Path(__file__).parent / "results")
    if run.device == "cpu" and not run.smoke:
        sys.exit("torch finds no CUDA device. To try this script without one, pass --smoke.")
    stages = {
        "CUDA tests": cuda_tests,
        "Examples": partial(docs_examples, run),
        "FastNet": partial(fastnet, run),
    }
    stages |= {name: partial(case, run) for name, case in [*CASES.items()][: run.size(None, 1)]}
    deadline = time.monotonic() + _SECONDS
    results = {name: attempt(name, stage, deadline) for name, stage in stages.items()}
    run.save({"stages": results})
    if failed := [name for name, result in results.items() if "failure" in result]:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
