"""Timing that a noisy machine cannot skew: contenders take turns, and only their ratios are reported."""

import time
from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import Any, TypeVar

import torch
from tqdm.auto import trange

T = TypeVar("T")
OURS = "pyrobcnn"


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def turn(work: Callable[[], object]) -> float:
    """The mean time of as many calls as fill a tenth of a second, so that a cold cache counts for little."""
    times = [seconds(work)]
    while sum(times) < 0.1:
        times.append(seconds(work))
    return sum(times) / len(times)


def fastest(settings: Iterable[T], cost: Callable[[T], float]) -> T:
    """The setting of lowest cost. Each is tried twice, since the first try warms it up."""
    settings = list(settings)
    passes = [[cost(setting) for setting in settings] for _ in range(2)]
    return settings[min(range(len(settings)), key=lambda i: min(costs[i] for costs in passes))]


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Any]:
    """Each contender's median time, and its time over pyrobcnn's in the same round: median, least, most."""
    contenders[OURS]()  # the others are warm from their tuning
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in trange(rounds, desc="rounds", leave=False):
        for name, work in contenders.items():
            times[name].append(turn(work))
    ratios = {name: [a / b for a, b in zip(own, times[OURS], strict=True)] for name, own in times.items()}
    return {
        name: {"seconds": median(times[name]), "ratio": median(own), "range": [min(own), max(own)]}
        for name, own in ratios.items()
    }


def peak_tensor_bytes(work: Callable[[], object], device: str) -> int:
    """The most memory that tensors made by `work` held at one time."""
    if device.startswith("cuda"):
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"
    )
    return int(torch.tensor([change for _, change in events]).cumsum(0).max())
