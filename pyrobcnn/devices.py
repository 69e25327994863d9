"""Choosing a device, and sizing work for its memory."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from pyrobcnn.messages import option, warn

CPU = torch.device("cpu")
_GPU_FACTOR = 16  # a GPU's piece of work over a CPU's, where the memory allows
_PIECE_BYTES = 300_000_000  # that a piece of a CPU's size may need at its peak


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """A device ran out of memory. The message says how to need less."""


def resolve_device(device: str | torch.device) -> torch.device:
    """Turn a user's choice of device into one that works.

    Args:
        device: "auto", "cpu", "cuda" or a numbered GPU. "auto" is this process's GPU if there is one that
            works, and otherwise the CPU.

    Returns:
        The device. A GPU has its index.
    """
    if device == "auto":
        return _best_device()
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"There is no device {device!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:1'.") from None
    if device.type in ("cpu", "meta"):
        return device
    if device.type != "cuda":
        raise ValueError(
            f"The device {device.type!r} is not supported: predictions need float64, and seeds need a "
            "CPU's or CUDA's generator. Use 'cpu' or 'cuda'."
        )
    if not torch.cuda.is_available():
        raise ValueError("A CUDA device was asked for, but torch finds none. Use device='cpu' or 'auto'.")
    if device.index is None:
        device = _own_gpu()
    if fault := _fault_of(device):
        raise ValueError(f"{fault} Or pass " + option("device", "cpu") + ".")
    return device


def sized_for(device: torch.device, on_a_cpu: int) -> int:
    """Scale the size of a piece of work, such as a number of rows, from a CPU to `device`.

    A piece that fits a CPU's cache would leave a GPU waiting for Python. So a GPU's is larger, as far as
    its free memory allows.
    """
    if device.type == "cpu":
        return on_a_cpu
    factor: float = _GPU_FACTOR
    if device.type == "cuda":
        pieces = max(free_memory(device), 1) / _PIECE_BYTES
        # A power of two, so that a small change in the free memory seldom changes a seeded result.
        factor = min(factor, 2.0 ** math.floor(math.log2(pieces)))
    return max(1, int(factor * on_a_cpu))


def free_memory(gpu: torch.device) -> int:
    """The bytes that new tensors can take on a GPU, counting those that torch holds in its cache."""
    unclaimed, _ = torch.cuda.mem_get_info(gpu)
    return unclaimed + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def total_memory(device: torch.device) -> int:
    """The bytes that a device has in all."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a failed allocation. Torch reports a CPU's as a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def advising_on_memory(advice: str) -> Iterator[None]:
    """Turn a failed allocation within the block into one line, which ends in `advice`."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        message = "The computer ran out of memory. " + advice
        if "CUDA" in str(error):
            message = "The GPU ran out of memory. " + advice + " Or pass " + option("device", "cpu") + "."
        raise OutOfMemoryError(message) from None


def _best_device() -> torch.device:
    if not torch.cuda.is_available():
        return CPU
    gpu = _own_gpu()
    if fault := _fault_of(gpu):
        warn(f"{fault} The CPU is used instead.")
        return CPU
    return gpu


def _own_gpu() -> torch.device:
    """Under `torchrun`, each process on a machine has a GPU of its own."""
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device()))


def _fault_of(gpu: torch.device) -> str | None:
    """`torch.cuda.is_available()` is true even for a card that this build has no kernels for, so run one."""
    try:
        torch.ones(1, device=gpu).add(1).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        return f"torch cannot run on {gpu} ({cause}). Check that the card is free, and suits this torch."
    return None
