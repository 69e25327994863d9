"""What every script shares: its options, and a result file with its settings, time and hardware."""

import argparse
import dataclasses
import json
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import psutil
import torch
from matplotlib.figure import Figure

from pyrobcnn.devices import resolve_device
from pyrobcnn.evaluation import plots
from pyrobcnn.storage.atomic import atomic_path


class Experiment:
    """One run of a script. With `--smoke` it takes a few steps, only to show that the script works.

    `presets` maps "cpu" and "paper" to a dataclass of settings each. The chosen one is `settings`.
    """

    def __init__(
        self,
        name: str,
        description: str | None,
        argv: Sequence[str] | None,
        presets: Mapping[str, Any] | None = None,
        results: Path = Path(__file__).parent / "results",
    ) -> None:
        parser = argparse.ArgumentParser(description=description)
        if presets:
            parser.add_argument("--preset", choices=presets, default="cpu", help="paper needs a GPU")
            parser.add_argument("--bfloat16", action="store_true", help="train with mixed precision")
        parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of data sets")
        parser.add_argument("--out", type=Path, help="the folder for results")
        parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder to resume from")
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--device", default="auto")
        parser.add_argument("--smoke", action="store_true", help="take only a few steps")
        args = parser.parse_args(argv)
        self.data, self.seed, self.smoke = args.data, args.seed, args.smoke
        self.preset = args.preset if presets else None
        self.bfloat16 = bool(presets and args.bfloat16)
        self.settings: Any = presets[args.preset] if presets else None
        self.name = name + "_paper" * (self.preset == "paper")
        self.device = str(resolve_device(args.device))
        length = "smoke" if args.smoke else "full"
        self.runs = args.runs / (f"{self.name}-{length}-{args.seed}" + "-bfloat16" * self.bfloat16)
        self.out = args.out or (self.runs if args.smoke else results)
        self.began = time.perf_counter()
        torch.manual_seed(args.seed)

    def size(self, full: Any, smoke: Any) -> Any:
        return smoke if self.smoke else full

    def fit_options(self, key: str) -> dict[str, Any]:
        options = {"seed": self.seed, "device": self.device, "mixed_precision": self.bfloat16}
        return options | {"checkpoint": self.runs / f"{key}.safetensors"}

    def part(self, key: str, compute: Callable[[], Any]) -> Any:
        """The result of `compute`, kept under `--runs` so that a stopped script carries on from it."""
        path, began = self.runs / f"{key}.json", time.perf_counter()
        if not path.exists():
            _write_json(path, {"result": compute(), "seconds": time.perf_counter() - began})
        else:
            self.began -= json.loads(path.read_text())["seconds"]
        result = json.loads(path.read_text())["result"]
        print(key, json.dumps(result)[:200], flush=True)
        return result

    def parts(self, pattern: str) -> list[Any]:
        """The results so far of the parts whose keys match."""
        return [json.loads(path.read_text())["result"] for path in self.runs.glob(f"{pattern}.json")]

    def save(self, results: dict[str, Any], figure: Figure | None = None) -> None:
        about = {"preset": self.preset, "settings": dataclasses.asdict(self.settings)} if self.preset else {}
        about |= {"bfloat16": True} if self.bfloat16 else {}
        about |= {"seed": self.seed, "minutes": (time.perf_counter() - self.began) / 60}
        about |= {"hardware": hardware(self.device), "torch": torch.__version__}
        _write_json(self.out / f"{self.name}.json", results | about)
        if figure is not None:
            plots.save(figure, self.out / f"{self.name}.png")
        print(f"Wrote {self.out / self.name}.json")


def mean_and_spread(runs: Sequence[dict[str, float]]) -> dict[str, list[float]]:
    """Each score's mean and standard deviation over repeated runs."""
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    return {name: [mean(values), stdev(values) if len(runs) > 1 else 0.0] for name, values in columns.items()}


def peak_megabytes() -> float:
    """The most resident memory that this process has had."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    memory = psutil.Process().memory_info()
    return (
        getattr(memory, "peak_wset", memory.rss) / 1e6
    )  # macOS keeps no peak, so there it is the current one


def hardware(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    threads = torch.get_num_threads()
    return f"{name}, {threads} thread{'s' * (threads > 1)}"


def _write_json(path: Path, value: Any) -> None:
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.5g}"))
    # A list of numbers stays on one line.
    text = re.sub(r"\[[^][{}\"]*]", lambda match: "".join(match[0].split()), json.dumps(rounded, indent=1))
    with atomic_path(path) as scratch:
        scratch.write_text(text + "\n", "utf-8")
