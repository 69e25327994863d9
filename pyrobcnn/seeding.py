"""Seeded randomness that leaves the caller's random stream as it was."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Torch's generators and Pyro's stack of handlers belong to the whole process, and a pass lends its
# weights to a network that other threads can see. So threads take turns at all three.
TURN = threading.RLock()


def derive(*parts: int | str) -> int:
    """A seed for one purpose, such as `derive(seed, "step", 12)`, unrelated to its neighbours."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def fresh_seed() -> int:
    """A seed from torch's own stream, so that `torch.manual_seed` repeats unseeded calls."""
    with TURN:
        return int(torch.randint(2**31, (), device="cpu"))


def reseed(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and that of `device`, and no other."""
    for generator in _generators(device):
        generator.manual_seed(seed)


@contextmanager
def rewound(device: torch.device) -> Iterator[None]:
    """Put the generators back after a block. Other threads may take turns meanwhile."""
    with TURN:
        states = [(generator, generator.get_state()) for generator in _generators(device)]
    try:
        yield
    finally:
        with TURN:
            for generator, state in states:
                generator.set_state(state)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run a block from `seed` in one turn, then put the generators back."""
    with TURN, rewound(device):
        reseed(seed, device)
        yield


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]
