"""Passes of one network, on given weights and with a guide's noise."""

from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.passes.calling import as_rows, call, heads, in_modes
from pyrobcnn.passes.cpu import PoolingWithoutIndices
from pyrobcnn.passes.dense import DenseByOneDnn
from pyrobcnn.passes.draws import Weights, in_parallel, in_sequence
from pyrobcnn.passes.layers import RUNNING_NORMS, is_frozen_norm
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.norms import NormWithoutCudnn
from pyrobcnn.passes.own_dropout import DropoutSwitch, inner_dropout
from pyrobcnn.passes.survey import Survey, survey, to_channels_last
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import TURN, rewound

ENOUGH_ROWS = 32  # to pay for drawing a set of weights


@dataclass
class Runner:
    net: nn.Module
    output: str | int | None  # which part of what the network returns
    check: Callable[
        [nn.Module | str | None, Tensor], None
    ]  # of the network's ending, and a row of its output
    _surveys: dict[Hashable, Survey] = field(default_factory=dict)
    _inner_dropout: frozenset[str] | None = None

    def survey(self, x: Inputs) -> Survey:
        """What trial passes on rows like these show. They run once for each shape."""
        key = (*(x if isinstance(x, dict) else ()), *((t.shape[1:], t.dtype) for t in rows.tensors(x)))
        if key not in self._surveys:
            with TURN, rewound(rows.device(x)), in_modes(dict.fromkeys(self.net.modules(), False)):
                found = survey(self.net, x, self.output)
            last = dict(self.net.named_modules()).get(found.ending, found.ending)
            self.check(last, torch.zeros(1, *found.output_shape))
            self._surveys[key] = found
        return self._surveys[key]

    def inner_dropout(self, x: Inputs) -> frozenset[str]:
        """The modules that must be in training mode for all of the network's dropout to be on."""
        if self._inner_dropout is None:
            with TURN:
                self._inner_dropout = inner_dropout(self.net, x)
        return self._inner_dropout

    def run(self, x: Inputs, weights: Weights, noise: Noise, *, train: bool = False) -> Tensor:
        """One pass, as [heads, N, ...]. Only a deeply supervised network in training has several heads."""
        found, awake = self.survey(x), self.inner_dropout(x) if noise.inner_dropout else frozenset[str]()
        with TURN, in_modes(self._modes(found, awake, rows.count(x), train)):
            if not noise.shared or (noise.can_share(found) and not awake):
                return self._pass(x, weights, noise, found)
            outputs = []
            for row in range(rows.count(x)):
                with ExitStack() as stack:
                    if row < rows.count(x) - 1:  # so that the next row meets the same random numbers
                        stack.enter_context(rewound(rows.device(x)))
                    outputs.append(
                        self._pass(rows.take(x, slice(row, row + 1)), weights, noise.alone(), found)
                    )
            return torch.cat(outputs, dim=1)

    def run_many(
        self,
        x: Inputs,
        fixed: Weights,
        stacked: Weights,
        noise: Noise,
        num_draws: int,
        *,
        train: bool = False,
    ) -> Tensor:
        """Many passes, as [T, heads, N, ...]. `stacked` holds the weights that differ between them."""
        self.survey(x)  # the trial passes cannot run under vmap
        if noise.inner_dropout:
            self.inner_dropout(x)

        def one_pass(drawn: Weights) -> Tensor:
            return self.run(x, {**fixed, **drawn}, noise, train=train)

        # Under vmap, a recurrent layer either fails or gives every draw the same inner dropout.
        is_recurrent = any(isinstance(m, nn.RNNBase | nn.RNNCellBase) for m in self.net.modules())
        moves_buffers = train and next(self.net.buffers(), None) is not None
        is_faster = rows.count(x) >= ENOUGH_ROWS and self.takes_turns(x, stacked)
        with TURN:
            if (
                is_faster
                or moves_buffers
                or (is_recurrent and (train or (noise.inner_dropout and self._inner_dropout)))
            ):
                return in_sequence(one_pass, stacked, num_draws)
            has_norms = any(isinstance(m, RUNNING_NORMS) for m in self.net.modules())
            with NormWithoutCudnn() if has_norms else nullcontext():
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
        """From one plain pass: a dense layer's input, f, and the Jacobian of f in that layer's output.

        The Jacobian is None where f is that output itself.
        """
        is_last, num_rows, seen = self.survey(x).ending == layer, rows.count(x), list[Tensor]()

        def note(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            torch.set_grad_enabled(not is_last)  # only what follows the layer needs a graph
            seen[:] = args[0], output.detach().requires_grad_(not is_last)
            return seen[1]

        with self.net.get_submodule(layer).register_forward_hook(note):
            f = self.run(x, weights, Noise())[0]
        features, output = seen
        if is_last:
            return features[:num_rows], f, None
        slopes = [torch.autograd.grad(column.sum(), output, retain_graph=True)[0] for column in f.unbind(1)]
        return features[:num_rows], f.detach(), torch.stack(slopes, 1)[:num_rows]

    def _pass(self, x: Inputs, weights: Weights, noise: Noise, found: Survey) -> Tensor:
        num_rows = given = rows.count(x)
        if given == 1 and not found.takes_one_row:
            x, num_rows = rows.take(x, [0, 0]), 2
        if found.overwrites_input:
            x = rows.each(torch.clone, x)
        predicts_on_cpu = rows.device(x).type == "cpu" and not torch.is_grad_enabled()
        with ExitStack() as stack:
            if predicts_on_cpu:
                stack.enter_context(DenseByOneDnn())
            if found.has_dropout or noise.inner_dropout:
                stack.enter_context(DropoutSwitch(noise, found))
            if found.channels_last:
                x = to_channels_last(x)
                if predicts_on_cpu:
                    stack.enter_context(PoolingWithoutIndices())
            stack.enter_context(noise.applied(self.net, weights, found, num_rows))
            result = call(self.net, weights, x)
        output = torch.stack([as_rows(head, num_rows) for head in heads(result, self.output)])
        return output if num_rows == given else output[:, :given]

    def _modes(
        self, found: Survey, awake: frozenset[str], num_rows: int, train: bool
    ) -> dict[nn.Module, bool]:
        """A frozen BatchNorm uses running statistics, as does one to which a lone row gives no variance."""
        lone = found.vector_norms if num_rows == 1 else ()
        return {
            module: name in awake
            or (train and module.training and name not in lone and not is_frozen_norm(module))
            for name, module in self.net.named_modules()
        }
