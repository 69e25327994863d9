"""The vector that stands for an image or a text when `novelty` compares it with the training rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.hooks import RemovableHandle

from pyrobcnn.guides.base import Guide
from pyrobcnn.models.networks.backbone import Pretrained
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.trial import DROPOUT
from pyrobcnn.prediction.distances import narrowed
from pyrobcnn.rows import Inputs

_FAINT = 0.01  # a change between standardised pixels that can hardly be seen


class Tap:
    """Collects features from a network's passes. This is the base of the two kinds, and `of` picks one."""

    last: str  # the last layer. The features are those of the mean weights if only it is random

    def __init__(self) -> None:
        self.parts: list[Tensor] = []

    @staticmethod
    def of(guide: Guide, x: Inputs) -> "Tap":
        """The kind that suits the guide's network, for rows like those of `x`."""
        net = getattr(guide.model, "net", None)
        return _Stages(net) if isinstance(net, Pretrained) and net.stages() else _LastLayers(guide, x)

    @contextmanager
    def watching(self, num_rows: int) -> Iterator[None]:
        """Keep the features of the passes that run inside, which must all give the same."""
        seen: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for hook in self._hooks(seen):
                stack.enter_context(hook)
            yield
        self.parts.append(self._features(seen)[:num_rows])

    def features(self) -> Tensor:
        """Those of all the rows so far."""
        return torch.cat(self.parts)

    def _hooks(self, seen: dict[str, Tensor]) -> Iterator[RemovableHandle]:
        raise NotImplementedError

    def _features(self, seen: Mapping[str, Tensor]) -> Tensor:
        raise NotImplementedError


def side_by_side(stages: Sequence[Tensor]) -> Tensor:
    """The directions of S stages' features, each [N, its width], as [N, S, F], filled out with zeros."""
    directions = [F.normalize(narrowed(h.float())) for h in stages]
    width = max(h.shape[1] for h in directions)
    return torch.stack([F.pad(h, (0, width - h.shape[1])) for h in directions], 1)


def pixel_statistics(images: Tensor) -> Tensor:
    """Of standardised images, [N, C, H, W]: each channel's mean, then contrast, colour and grain, [N, C + 3].

    A network learns to overlook these, so its features can make a blank or a negative look familiar.
    """
    images = images.detach().double()
    means = images.mean((2, 3), keepdim=True)
    centred = images - means
    changes = [centred, centred - centred.mean(1, keepdim=True), centred - centred.roll((1, 1), (2, 3))]
    sizes = torch.stack([change.abs().mean((1, 2, 3)) for change in changes], 1)
    return torch.cat([means.flatten(1), (1 + sizes / _FAINT).log()], 1)


class _Stages(Tap):
    """The directions of the outputs of a pretrained body's last stages, [N, S, F]."""

    last = "head"

    def __init__(self, net: Pretrained) -> None:
        super().__init__()
        self.net = net
        self.has_channels_last = getattr(net.body, "output_fmt", None) == "NHWC"

    def _hooks(self, seen: dict[str, Tensor]) -> Iterator[RemovableHandle]:
        def note(name: str, _: nn.Module, args: object, output: object) -> None:
            if isinstance(output, Tensor):  # a few bodies pass several tensors from stage to stage
                seen[name] = self._pooled(output.detach())

        for name in self.net.stages():
            yield self.net.get_submodule(name).register_forward_hook(partial(note, name))

    def _features(self, seen: Mapping[str, Tensor]) -> Tensor:
        return side_by_side(list(seen.values()))

    def _pooled(self, h: Tensor) -> Tensor:
        """The mean over any pixels or tokens."""
        if h.ndim < 4 or self.has_channels_last:
            h = h.movedim(-1, 1)
        return h.reshape(*h.shape[:2], -1).mean(2)


class _LastLayers(Tap):
    """The inputs of a network's last two layers, and the last one's output at its mean weights, [N, F + 1].

    The last column is the strength of the network's response.
    """

    def __init__(self, guide: Guide, x: Inputs) -> None:
        super().__init__()
        self.guide = guide
        self.row_dims = _last_two(guide.model, x) if isinstance(guide.model, BayesianNetwork) else {}
        if not self.row_dims:
            raise ValueError(
                "novelty needs rows that are vectors, or a network with a conv or dense layer that keeps the "
                "rows in a dimension of their own. Flatten x, or add such a layer."
            )
        self.last = next(iter(self.row_dims))

    def _hooks(self, seen: dict[str, Tensor]) -> Iterator[RemovableHandle]:
        def note(name: str, _: nn.Module, args: tuple[Tensor, ...], kwargs: Mapping[str, Tensor]) -> None:
            seen[name] = [*args, *kwargs.values()][0].detach()

        for name in self.row_dims:
            yield self._layer(name).register_forward_pre_hook(partial(note, name), with_kwargs=True)

    @torch.no_grad()
    def _features(self, seen: Mapping[str, Tensor]) -> Tensor:
        prefix = f"net.{self.last}." if self.last else "net."
        means = {
            key.removeprefix(prefix): w for key, w in self.guide.means().items() if key.startswith(prefix)
        }
        output = self._pooled(self.last, functional_call(self._layer(self.last), means, seen[self.last]))
        inputs = [self._pooled(name, seen[name]) for name in self.row_dims]
        # Directions tell most. The length shows a slip such as pixels that were not scaled.
        directions = [F.normalize(narrowed(h)) for h in inputs]
        length = inputs[0].norm(dim=1, keepdim=True).clamp_min(1e-6).log() / 4
        if output.shape[1] <= 2:  # then an odd or weak output only means that a row lies between two classes
            return torch.cat([*directions, length, torch.ones_like(length)], 1)
        return torch.cat(
            [*directions, F.normalize(narrowed(output)), length, output.norm(dim=1, keepdim=True)], 1
        )

    def _pooled(self, name: str, h: Tensor) -> Tensor:
        """The mean over any pixels or tokens."""
        channel_dim = -1 - len(getattr(self._layer(name), "kernel_size", ()))
        h = h.movedim((self.row_dims[name], channel_dim), (0, 1))
        return h.reshape(*h.shape[:2], -1).float().mean(2)

    def _layer(self, name: str) -> nn.Module:
        return self.guide.model.get_submodule("net").get_submodule(name)


def _last_two(model: BayesianNetwork, x: Inputs) -> dict[str, int]:
    """The last layer first, each with the dimension of its input that counts the rows."""
    found = model.survey(x)
    dims = {name: found.layer_rows.get((name, True)) for name, _ in reversed(found.calls) if name != DROPOUT}
    return dict([(name, own[0]) for name, own in dims.items() if own and len(own) == 1][:2])
