"""A model in use: exported to ONNX Runtime, behind the command line, and beside a busy process."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from sklearn.datasets import load_diabetes
from torch import Tensor

from benchmarks.timing import OURS, race
from experiments.harness import Experiment
from pyrobcnn import BayesianRegressor, Posterior, load
from pyrobcnn.guides import BernoulliGuide, FactorisedGuide, MeanFieldGuide
from pyrobcnn.models import BayesianNetwork, LeNet, SpectralGP
from pyrobcnn.prediction.predictor import Predictor

_TIMED = """
import timeit, torch
from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, LeNet

model, x = BayesianNetwork(LeNet()), torch.rand(32, 1, 28, 28)
posterior = Posterior(model, BernoulliGuide(model))
print(flush=True)
while input():
    print(timeit.timeit(lambda: posterior.predict(x, progress=False), number=1), flush=True)
"""
SETTINGS = {
    "the default": {},
    "OMP_WAIT_POLICY=PASSIVE": {"OMP_WAIT_POLICY": "PASSIVE"},
    "OMP_NUM_THREADS=1": {"OMP_NUM_THREADS": "1"},
}


def exported(run: Experiment, posterior: Predictor, x: Tensor) -> dict:
    path, draws, options = run.runs / "model.onnx", run.size(100, 2), onnxruntime.SessionOptions()
    posterior.export(path, x, draws)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it would slow torch's turn
    session, result = onnxruntime.InferenceSession(path, options), {"megabytes": path.stat().st_size / 1e6}
    for rows in (x[:1], x):
        contenders = {
            OURS: partial(posterior.predict, rows, draws, joint=True, progress=False),
            "onnx": partial(session.run, None, {"x": rows.numpy()}),
        }
        result[f"{len(rows)}"] = race(contenders, run.size(5, 1))
    return result


def lenet(run: Experiment, guide: type) -> dict:
    model = BayesianNetwork(LeNet())
    return exported(run, Posterior(model, guide(model)), torch.rand(64, 1, 28, 28))


def spectral(run: Experiment) -> dict:
    model, x = SpectralGP(8, num_features=400), torch.randn(64, 8, dtype=torch.float64)
    return exported(run, Posterior(model, FactorisedGuide(model)), x)


def table_model(run: Experiment) -> tuple[Path, Path]:
    """The default for 300 rows, which mixes networks with GPs, and a file of 64 more rows."""
    model, rows = run.runs / "table.safetensors", run.runs / "rows.csv"
    if not rows.exists():
        X, y = load_diabetes(return_X_y=True, as_frame=True)
        BayesianRegressor(epochs=run.size(None, 1), random_state=run.seed, device="cpu").fit(
            X[:300], y[:300]
        ).save(model)
        X[300:364].to_csv(rows, index=False)
    return model, rows


def table(run: Experiment) -> dict:
    model, rows = table_model(run)
    posterior = load(model)
    return exported(run, posterior, posterior.encoded(rows))


def start_up(run: Experiment) -> dict:
    def python(*arguments: object) -> None:
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    command = partial(python, "-m", "pyrobcnn", "predict", *table_model(run))
    return race({OURS: command, "import torch": partial(python, "-c", "import torch")}, 7)


def beside_a_busy_process() -> dict:
    """The median seconds of a prediction, alone and then not. OpenMP reads its settings only at the start."""
    with ExitStack() as stack:

        def started(code: str, settings: dict[str, str]) -> subprocess.Popen:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", code], env=os.environ | settings, **pipes)
            )
            stack.callback(process.kill)
            process.stdout.readline()
            return process

        def medians() -> list[float]:
            times = [[_timed(worker) for worker in workers] for _ in range(7)]
            return torch.tensor(times).median(0).values.tolist()

        workers = [started(_TIMED, settings) for settings in SETTINGS.values()]
        alone = medians()
        started("print(flush=True)\nwhile True: pass", {})
        return dict(zip(SETTINGS, zip(alone, medians(), strict=True), strict=True))


def _timed(worker: subprocess.Popen) -> float:
    print("go", file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("serving", __doc__, argv, results=Path(__file__).parent / "results")
    models = {
        "SpectralGP, 400 features": spectral,
        "The default model of a table of 300 rows": table,
        "lenet-all": partial(lenet, guide=BernoulliGuide),
        "Mean-field LeNet": partial(lenet, guide=MeanFieldGuide),
    }
    results = {
        "onnx": {name: run.part(name, partial(models[name], run)) for name in [*models][: run.size(None, 1)]}
    }
    if not run.smoke:
        results["start_up"] = run.part("start_up", partial(start_up, run))
        results["busy"] = run.part("busy", beside_a_busy_process)
    run.save(results)


if __name__ == "__main__":
    main()
