"""Seeded randomness that leaves the caller's random stream as it was."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(*parts: int | str) -> int:
    """A seed for one purpose, such as `derive(seed, "step", 12)`, unrelated to its neighbours."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def fresh_seed() -> int:
    """A seed from torch's own stream, so that `torch.manual_seed` repeats unseeded calls."""
    return int(torch.randint(2**31, (), device="cpu"))


def reseed(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and that of `device`, and no other."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run a block from `seed`, then put the generators back."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else [], device_type="cuda"):
        reseed(seed, device)
        yield
