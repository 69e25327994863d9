"""The processes of one training job. Outside `torchrun` there is one, and all of this does nothing."""

import atexit
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's `rank` among `size` of them."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        """The process group that exists already, or the one that `torchrun` describes."""
        if not dist.is_available():
            return cls()
        if device.type == "cuda" and (dist.is_initialized() or dist.is_torchelastic_launched()):
            torch.cuda.set_device(device)  # or NCCL sends every rank's messages through the first GPU
        if not dist.is_initialized() and dist.is_torchelastic_launched():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def leads(self) -> bool:
        """Whether this is the process that shows progress and writes files."""
        return self.rank == 0

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one message."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            message = tensor.detach().contiguous()
            dist.broadcast(message, 0)
            tensor.detach().copy_(message)

    def agree(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
