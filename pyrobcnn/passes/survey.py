"""What trial passes on one, two and three rows show about a network."""

import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.devices import is_out_of_memory
from pyrobcnn.locks import cached_property
from pyrobcnn.passes.borrowing import Borrowed
from pyrobcnn.passes.trial import DROPOUT, Call, Trial
from pyrobcnn.rows import Inputs

# The dimensions of an activation that count the rows. None if the rows are folded into a longer one.
RowDims = tuple[int, ...] | None

_FAILURES = (RuntimeError, IndexError, ValueError, AssertionError, TypeError, KeyError)


@dataclass(frozen=True)
class Survey:
    """What a pass of one network needs to know, for rows of one shape."""

    output_shape: torch.Size  # of one row
    ending: str | None  # the layer whose output is the network's, or "<softmax>" or "<sigmoid>"
    calls: list[tuple[str, int]]  # each layer or DROPOUT as it ran, with its widest tensor's size per row
    layer_rows: dict[tuple[str, bool], RowDims]  # for each layer's input (True) and output (False)
    dropout_rows: list[RowDims]  # for each call of dropout, in order
    dense: dict[str, list[str]]  # each weight that meets a row once in a dense layer, and its bias if so
    convolved: frozenset[str]  # the kernels that meet each row once
    vector_norms: frozenset[str]  # the BatchNorms that one row cannot give a variance
    channels_last: bool  # whether images may take that faster layout; `.view` refuses it
    takes_one_row: bool  # whether one row keeps its dimension, which `.squeeze()` removes
    overwrites_input: bool
    ignores_dropout: bool  # whether an in-place dropout's result goes unread

    @cached_property
    def num_calls(self) -> Counter[str]:
        """How often each layer ran in one pass."""
        return Counter(name for name, _ in self.calls)

    @property
    def has_dropout(self) -> bool:
        """Whether the network calls a dropout of its own."""
        return bool(self.dropout_rows)


def survey(network: Borrowed, x: Inputs, output: str | int | None) -> Survey:
    """Run the trial passes on the first rows of `x`. `output` names f among what the network returns."""
    x = rows.each(Tensor.detach, x)
    last = rows.count(x) - 1
    try:
        two = Trial(network, rows.take(x, [0, 0]), output)
        three = Trial(network, rows.take(x, [0, min(1, last), min(2, last)]), output)
    except _FAILURES as error:
        if str(error).startswith("The network") or is_out_of_memory(error):
            raise
        raise ValueError(
            f"The network cannot take rows of {_described(x)}. "
            f"Reshape or convert x, or build the network for it. Torch says: {error}"
        ) from error
    _check_weights_are_reached(network.net, two)
    _warn_if_rows_interact(three.output, Trial(network, rows.take(x, [0, 0, 0]), output).output)
    dense, convolved = _met_once(two, three)
    layer_rows, dropout_rows = _rows_of_calls(two.calls, three.calls)
    return Survey(
        output_shape=two.output.shape[1:],
        ending=two.ending,
        calls=[(c.name, max(c.input.numel(), c.output.numel()) // 2) for c in two.calls],
        layer_rows=layer_rows,
        dropout_rows=dropout_rows,
        dense=dense,
        convolved=convolved,
        vector_norms=frozenset(two.vector_norms),
        channels_last=_has_images(network.net, x)
        and _like(two, network, to_channels_last(rows.take(x, [0, 0])), output),
        takes_one_row=_like(two, network, rows.take(x, [0]), output),
        overwrites_input=two.overwrites_input,
        ignores_dropout=bool(two.unread),
    )


def to_channels_last(x: Inputs) -> Inputs:
    """Unlike `contiguous`, this also marks a one-channel image, so that convolutions keep the layout."""

    def convert(h: Tensor) -> Tensor:
        if h.ndim != 4:
            return h
        return h.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)

    return rows.each(convert, x)


def _has_images(net: nn.Module, x: Inputs) -> bool:
    return any(t.ndim == 4 for t in rows.tensors(x)) and any(isinstance(m, nn.Conv2d) for m in net.modules())


def _like(usual: Trial, network: Borrowed, x: Inputs, output: str | int | None) -> bool:
    """Whether `x` gets through the network, with as many dimensions at each layer as usual."""
    try:
        trial = Trial(network, x, output)
    except _FAILURES:
        return False
    ranks = [[(c.name, len(c.input)) for c in t.calls] for t in (trial, usual)]
    return ranks[0] == ranks[1] and trial.output.shape[1:] == usual.output.shape[1:]


def _rows_of_calls(
    two: list[Call], three: list[Call]
) -> tuple[dict[tuple[str, bool], RowDims], list[RowDims]]:
    same_path = [c.name for c in two] == [c.name for c in three]
    layers: dict[tuple[str, bool], RowDims] = {}
    dropouts: list[RowDims] = []
    for index, call in enumerate(two):
        of_input = _row_dims(call.input, three[index].input) if same_path else None
        of_output = _row_dims(call.output, three[index].output) if same_path else None
        if call.name == DROPOUT:
            dropouts.append(of_input)
            continue
        for key, dims in (((call.name, True), of_input), ((call.name, False), of_output)):
            layers[key] = dims if layers.get(key, dims) == dims else None
    return layers, dropouts


def _row_dims(two: torch.Size, three: torch.Size) -> RowDims:
    if len(two) != len(three):
        return None
    dims = tuple(dim for dim in range(len(two)) if two[dim] != three[dim])
    return dims if all((two[dim], three[dim]) == (2, 3) for dim in dims) else None


def _met_once(two: Trial, three: Trial) -> tuple[dict[str, list[str]], frozenset[str]]:
    """The parameters whose only use is a product with the rows first: the dense ones, and the kernels."""
    again = {product.weight for product in three.products}
    products = [p for p in two.products if p.weight in again and two.uses[p.weight] == 1]
    dense = {p.weight: [p.bias] if p.bias and two.uses[p.bias] == 1 else [] for p in products if p.is_dense}
    return dense, frozenset(p.weight for p in products if not p.is_dense)


def _check_weights_are_reached(net: nn.Module, trial: Trial) -> None:
    """A lambda or a plain list can keep hold of weights that the copy's sampled ones never replace."""
    named = dict(net.named_parameters())
    missed = [name for name, p in named.items() if id(p) in trial.strays]
    if trial.strays and (
        missed := missed or [n for n, p in named.items() if p.requires_grad and not trial.uses[n]]
    ):
        raise ValueError(
            f"The network reaches weights such as {missed[0]} through a lambda, a list or another stored "
            "reference, which sampled weights cannot replace. Read them from their module in forward."
        )


def _warn_if_rows_interact(beside_others: Tensor, beside_copies: Tensor) -> None:
    """Compare the first row's output in two batches of one size.

    Batches of two sizes would meet different kernels, whose rounding under TF32 or bfloat16 is coarse.
    """
    if beside_others.is_meta or beside_others.shape != beside_copies.shape:
        return
    rounding = 1e-3 * (1 + beside_copies.abs().max())
    is_deterministic = (beside_copies[1] - beside_copies[0]).abs().max() < rounding / 100
    if is_deterministic and (beside_others[0] - beside_copies[0]).abs().max() > rounding:
        warnings.warn(
            "The network's output for a row depends on the other rows of its batch, so predictions depend on "
            "how rows are grouped. Look for a sequence layer without batch_first=True, or a statistic over "
            "dimension 0.",
            stacklevel=2,
        )


def _described(x: Inputs) -> str:
    if isinstance(x, Tensor):
        return f"shape {list(x.shape[1:])} and type {x.dtype}"
    if isinstance(x, tuple):
        return f"the arguments ({'; '.join(map(_described, x))})"
    return f"the keywords ({'; '.join(f'{key}: {_described(part)}' for key, part in x.items())})"
