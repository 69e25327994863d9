"""Choosing a device, and sizing work for it."""

import os

import torch

_GPU_FACTOR = 16


def resolve_device(device: str | torch.device) -> torch.device:
    """Takes "auto" to this process's GPU if there is one, and to the CPU otherwise."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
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
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return device


def sized_for(device: torch.device, on_a_cpu: int) -> int:
    """The size of a piece of work. One that fits a CPU's cache would leave a GPU waiting for Python."""
    return on_a_cpu if device.type == "cpu" else _GPU_FACTOR * on_a_cpu
