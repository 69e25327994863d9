"""Passes of one network, on given weights and with a guide's noise."""

from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack, nullcontext

import torch
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.footprint import ENOUGH_ROWS
from pyrobcnn.locks import Lock
from pyrobcnn.passes.borrowing import Borrowed
from pyrobcnn.passes.draws import Weights, in_parallel, in_sequence
from pyrobcnn.passes.layers import is_frozen_norm
from pyrobcnn.passes.linearised import Linearised
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.norms import NormWithoutCudnn
from pyrobcnn.passes.outputs import as_rows, heads
from pyrobcnn.passes.own_dropout import DropoutSwitch, inner_dropout
from pyrobcnn.passes.pooling import PoolingWithoutIndices
from pyrobcnn.passes.recomputing import recomputes
from pyrobcnn.passes.survey import Survey, survey, to_channels_last
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream, rewound


class Runner:
    """Runs a user's network as a function of its weights.

    Args:
        net: The network.
        output: The key, field or position of f, if the network returns several tensors.
        check: Given the network's last layer and one row of its output, raises if they cannot be meant.
        lock: Held while the network has other weights than its own.
    """

    def __init__(
        self,
        net: nn.Module,
        output: str | int | None,
        check: Callable[[nn.Module | str | None, Tensor], None],
        lock: Lock,
    ) -> None:
        self.network = Borrowed(net, lock)
        self.output = output
        self._check = check
        self._surveys: dict[Hashable, Survey] = {}
        self._inner_dropout: frozenset[str] | None = None

    def survey(self, x: Inputs) -> Survey:
        """What trial passes on rows like those of `x` show. They run once for each shape."""
        key = rows.signature(x)
        if key not in self._surveys:
            with self.network.lock, Stream(0):
                self.network.recomputes = self.network.recomputes or recomputes(self.network, x)
                found = survey(self.network, x, self.output)
            last = self.network.modules.get(found.ending, found.ending) if found.ending is not None else None
            self._check(last, torch.zeros(1, *found.output_shape))
            self._surveys[key] = found
        return self._surveys[key]

    def inner_dropout(self, x: Inputs) -> frozenset[str]:
        """The modules that must be in training mode for all of the network's dropout to be on."""
        if self._inner_dropout is None:
            with self.network.lock:
                self._inner_dropout = inner_dropout(self.network, x)
        return self._inner_dropout

    def run(self, x: Inputs, weights: Weights, noise: Noise, *, train: bool = False) -> tuple[Tensor, ...]:
        """One pass.

        Args:
            x: N rows.
            weights: What takes the place of some of the network's parameters, by name.
            noise: What perturbs the activations.
            train: Whether this is a training step, which moves BatchNorm's statistics.

        Returns:
            f, [N, ...], and then the companion heads of a deeply supervised network in training.
        """
        found = self.survey(x)
        if isinstance(noise, Linearised):
            return (noise.expansion(lambda centre: self.run(x, centre, Noise())[0], weights),)
        awake = self.inner_dropout(x) if noise.inner_dropout else frozenset[str]()
        training = awake | self._in_training(found, x) if train else awake
        with self.network.lock:
            if not noise.shared or (noise.can_share(found) and not awake):
                return self._pass(x, weights, noise, found, training)
            outputs = []
            for row in range(rows.count(x)):
                is_last = row == rows.count(x) - 1
                with nullcontext() if is_last else rewound(rows.device(x)):  # all meet the same numbers
                    one = rows.take(x, slice(row, row + 1))
                    outputs.append(self._pass(one, weights, noise.alone(), found, training))
            return tuple(map(torch.cat, zip(*outputs, strict=True)))

    def run_many(
        self,
        x: Inputs,
        fixed: Weights,
        stacked: Weights,
        noise: Noise,
        num_draws: int,
        *,
        train: bool = False,
    ) -> tuple[Tensor, ...]:
        """T passes, with each of `run`'s results as [T, N, ...].

        `fixed` holds the weights that the passes share, and `stacked` those that differ, each as [T, ...].
        """
        self.survey(x)  # the trial passes cannot run under vmap
        has_inner_dropout = noise.inner_dropout and self.inner_dropout(x)

        def one_pass(drawn: Weights) -> tuple[Tensor, ...]:
            return self.run(x, {**fixed, **drawn}, noise, train=train)

        is_recurrent = bool(self.network.recurrent)
        moves_buffers = train and next(self.network.net.buffers(), None) is not None
        # Under vmap, a recurrent layer either fails or gives every draw the same inner dropout.
        needs_turns = moves_buffers or (is_recurrent and (train or has_inner_dropout))
        if needs_turns or (rows.count(x) >= ENOUGH_ROWS and self.takes_turns(x, stacked)):
            return in_sequence(one_pass, stacked, num_draws)
        with NormWithoutCudnn() if self.network.running_norms else nullcontext():
            return in_parallel(one_pass, stacked, num_draws, warn=not is_recurrent)

    def takes_turns(self, x: Inputs, drawn: Collection[str]) -> bool:
        """Whether, given `ENOUGH_ROWS`, a pass for each draw of those weights is faster than `vmap`.

        With the first kernel drawn there is no work to share, and many draws at once leave a CPU's cache.
        """
        found = self.survey(x)
        first = f"{found.calls[0][0]}.weight" if found.calls else ""
        return rows.device(x).type == "cpu" and first in drawn and first in found.convolved

    @torch.no_grad()
    def around(self, layer: str, x: Inputs, weights: Weights) -> tuple[Tensor, Tensor, Tensor | None]:
        """Look at one dense layer in a pass with no noise.

        Returns:
            The layer's input, [N, H]; f, [N, D]; and the Jacobian of f in the layer's output,
            [N, D, outputs]. That is None where f is the layer's output itself.
        """
        is_last = self.survey(x).ending == layer
        num_rows = rows.count(x)
        seen: list[Tensor] = []

        def note(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            torch.set_grad_enabled(not is_last)  # only what follows the layer needs a graph
            seen[:] = args[0], output.detach().requires_grad_(not is_last)
            return seen[1]

        with self.network.lock, self.network.modules[layer].register_forward_hook(note):
            f = self.run(x, weights, Noise())[0]
        features, output = seen
        if is_last:
            return features[:num_rows], f, None
        slopes = [torch.autograd.grad(column.sum(), output, retain_graph=True)[0] for column in f.unbind(1)]
        return features[:num_rows], f.detach(), torch.stack(slopes, 1)[:num_rows]

    def jacobian(self, x: Inputs, weights: Weights) -> Tensor:
        """The Jacobian of each row's f in those weights, laid end to end, [N, D, P], with no noise."""
        self.survey(x)  # the trial passes cannot run under vmap

        def of_one_row(parts: Weights) -> tuple[Tensor]:
            tensors = iter(parts.values())
            row = rows.each(lambda _: next(tensors)[None], x)
            slopes = torch.func.jacrev(lambda at: self.run(row, at, Noise())[0][0])(dict(weights))
            return (torch.cat([slope.reshape(len(slope), -1) for slope in slopes.values()], 1),)

        by_row = {str(place): tensor for place, tensor in enumerate(rows.tensors(x))}
        return in_parallel(of_one_row, by_row, rows.count(x), warn=False)[0]

    def _pass(
        self, x: Inputs, weights: Weights, noise: Noise, found: Survey, training: Collection[str]
    ) -> tuple[Tensor, ...]:
        num_rows = rows.count(x)
        if num_rows == 1 and not found.takes_one_row:
            twice = self._pass(rows.take(x, [0, 0]), weights, noise, found, training)
            return tuple(head[:1] for head in twice)
        if found.overwrites_input:
            x = rows.each(torch.clone, x)
        with ExitStack() as stack:
            if found.has_dropout or noise.inner_dropout:
                stack.enter_context(DropoutSwitch(noise, found))
            if found.channels_last:
                x = to_channels_last(x)
                if rows.device(x).type == "cpu" and not torch.is_grad_enabled():
                    stack.enter_context(PoolingWithoutIndices())
            stack.enter_context(noise.applied(self.network.net, weights, found, num_rows))
            result = self.network(x, weights, training)
        return tuple(as_rows(head, num_rows) for head in heads(result, self.output))

    def _in_training(self, found: Survey, x: Inputs) -> set[str]:
        """A frozen BatchNorm uses running statistics, as does one to which a lone row gives no variance."""
        training = {name for name, module in self.network.modules.items() if module.training}
        for name, norm in self.network.running_norms.items():
            if is_frozen_norm(norm) or (name in found.vector_norms and rows.count(x) == 1):
                training.discard(name)
        return training
