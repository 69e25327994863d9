"""The vector that stands for an image or a text when `novelty` compares it with the training rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyrobcnn.inference.novelty import narrowed
from pyrobcnn.models.base import Model
from pyrobcnn.models.network import BayesianNetwork
from pyrobcnn.passes.trial import DROPOUT
from pyrobcnn.rows import Inputs


@dataclass
class Tap:
    """Collects the input of a network's last layer, averaged over any pixels or tokens, at unit length."""

    net: nn.Module
    last: str
    row_dim: int
    parts: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model, x: Inputs) -> Self:
        if isinstance(model, BayesianNetwork):
            found = model.survey(x)
            for name, _ in reversed(found.calls):
                if name != DROPOUT and (dims := found.layer_rows.get((name, True))) and len(dims) == 1:
                    return cls(model.net, name, dims[0])
        raise ValueError(
            "novelty needs rows that are vectors, or a network with a conv or dense layer that keeps the "
            "rows in a dimension of their own. Flatten x, or add such a layer."
        )

    @contextmanager
    def watching(self, num_rows: int) -> Iterator[None]:
        """Keep the features of the pass that runs inside."""
        seen: list[Tensor] = []

        def note(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            seen[:] = [self._pooled(layer, [*args, *kwargs.values()][0].detach())]

        with self.net.get_submodule(self.last).register_forward_pre_hook(note, with_kwargs=True):
            yield
        self.parts.append(seen[0][:num_rows])

    def features(self) -> Tensor:
        return torch.cat(self.parts)

    def _pooled(self, layer: nn.Module, h: Tensor) -> Tensor:
        h = h.movedim((self.row_dim, -1 - len(getattr(layer, "kernel_size", ()))), (0, 1))
        h = h.reshape(*h.shape[:2], -1).float().mean(2)
        return F.normalize(narrowed(h))
