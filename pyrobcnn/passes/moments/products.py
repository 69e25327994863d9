"""The rules of dense layers and convolutions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.passes.moments.deviation import Cumulants, Deviation, Source, broadcast, independent, unchanged
from pyrobcnn.passes.moments.unsure import Unsure

Size = int | list[int] | tuple[int, ...]

_TRANSPOSES = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
_SLOPES_AT_ONCE = 2**19  # values, in the rows' slopes in a weight


class Dense:
    """The product of a dense layer, and what a backward pass needs of it."""

    num_dims = 0  # of pixels, which follow the channels
    groups = 1

    def __call__(self, h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(h, weight, bias)

    def transposed(self, weight: Tensor, adjoint: Tensor) -> Tensor:
        """The adjoint of the input."""
        return adjoint @ weight

    def patches(self, h: Tensor) -> Tensor:
        """What meets the weight at each place, [*places, groups, *kernel, inputs]."""
        return h.unsqueeze(-2)


@dataclass
class Convolution(Dense):
    """The same for a convolution. `margins` holds the padding before and after each dimension of `size`."""

    function: Callable[..., Tensor]
    size: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Size | str
    dilation: Sequence[int]
    groups: int

    def __post_init__(self) -> None:
        self.num_dims = len(self.kernel)
        self.spans = [gap * (taps - 1) + 1 for gap, taps in zip(self.dilation, self.kernel, strict=True)]
        if self.padding == "same":
            self.margins = [((span - 1) // 2, span // 2) for span in self.spans]
        else:
            widths = each_dim(0 if isinstance(self.padding, str) else self.padding, self.num_dims)
            self.margins = [(width, width) for width in widths]

    def __call__(self, h: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.function(h, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def transposed(self, weight: Tensor, adjoint: Tensor) -> Tensor:
        before = [margin for margin, _ in self.margins]
        dims = zip(self.size, self.margins, self.spans, self.stride, strict=True)
        unreached = [(size + sum(margins) - span) % step for size, margins, span, step in dims]
        transpose = _TRANSPOSES[self.num_dims]
        found = transpose(adjoint, weight, None, self.stride, before, unreached, self.groups, self.dilation)
        for dim, size in enumerate(self.size):
            found = found.narrow(2 + dim, 0, size)
        return found

    def patches(self, h: Tensor) -> Tensor:
        h = F.pad(h.movedim(1, -1), [0, 0, *chain(*reversed(self.margins))]).contiguous()
        for dim, (span, step, gap) in enumerate(zip(self.spans, self.stride, self.dilation, strict=True)):
            h = h.unfold(1 + dim, span, step)[..., ::gap]
        channels = 1 + self.num_dims
        return h.unflatten(channels, (self.groups, -1)).movedim(channels + 1, -1)


def dense(
    function: Callable[..., Tensor],
    h: Unsure | Tensor,
    weight: Unsure | Tensor,
    bias: Unsure | Tensor | None = None,
) -> Unsure:
    """The rule of `F.linear`."""
    return _affine(Dense(), as_unsure(h).merged(), as_unsure(weight).merged(), bias)


def convolution(
    function: Callable[..., Tensor],
    h: Unsure | Tensor,
    weight: Unsure | Tensor,
    bias: Unsure | Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Unsure:
    """The rule of `F.conv1d` to `F.conv3d`."""
    h = as_unsure(h).merged()
    weight = as_unsure(weight).merged()
    kernel = weight.mean.shape[2:]
    steps = each_dim(stride, len(kernel))
    gaps = each_dim(dilation, len(kernel))
    product = Convolution(function, h.mean.shape[2:], kernel, steps, padding, gaps, groups)
    result = _affine(product, h, weight, bias)
    return result._replace(coherent=h.coherent or weight.variance is not None)


def _affine(product: Dense, h: Unsure, weight: Unsure, bias: Unsure | Tensor | None) -> Unsure:
    """For independent h and W, Var[Wh] = E[W]² Var[h] + Var[W] E[h²]."""
    offset, offset_variance = (None, None) if bias is None else as_unsure(bias)[:2]
    mean = product(h.mean, weight.mean, offset)
    terms = []
    sources = []
    if h.variance is not None:
        terms.append(product(h.variance, weight.mean.square()))
    if weight.variance is not None:
        squares = h.mean.square() if h.variance is None else h.variance.addcmul(h.mean, h.mean)
        terms.append(product(squares, weight.variance))
        sources.append(_weight_noise(product, h, weight.variance, terms[-1]))
    if offset_variance is not None:
        terms.append(offset_variance.view(-1, *[1] * product.num_dims))
        sources.append(broadcast(terms[-1], unchanged))
    variance = reduce(torch.add, terms).expand_as(mean)
    deviation = Deviation(h.links(partial(product.transposed, weight.mean)), sources)
    source = (weight.mean, h.variance) if mean.ndim == 2 and h.variance is not None else None
    return Unsure(mean, variance, source=source, deviation=deviation)


def _weight_noise(product: Dense, h: Unsure, variance: Tensor, of_outputs: Tensor) -> Source:
    """The noise δW (E[h] + δh), of variance `of_outputs`. All the places in a row share one draw of δW."""
    mean = h.mean.clone()  # the network may yet overwrite its own
    channels = -1 - product.num_dims

    def source(adjoint: Tensor, num_rows: int) -> Cumulants:
        if adjoint.numel() == num_rows * len(variance):  # each row has one place
            return independent(of_outputs)(adjoint, num_rows)
        laid_out = variance.movedim(1, -1).flatten()  # as the patches are
        outputs = adjoint.movedim(channels, -1).reshape(
            num_rows, -1, product.groups, len(variance) // product.groups
        )
        inputs = mean.reshape(num_rows, -1, *mean.shape[channels:])
        width = max(variance.numel(), outputs.shape[1] * variance[0].numel())
        total = adjoint.new_zeros(num_rows)
        for some in rows.slices(num_rows, max(1, _SLOPES_AT_ONCE // width)):
            patches = product.patches(inputs[some].flatten(0, 1)).reshape(*outputs[some].shape[:3], -1)
            slopes = outputs[some].permute(0, 2, 3, 1) @ patches.transpose(1, 2)
            total[some] = slopes.square_().flatten(1) @ laid_out
        if h.variance is not None:
            total = total + independent(product(h.variance, variance))(adjoint, num_rows).variance
        return Cumulants(total)

    return source


def each_dim(size: Size, num_dims: int) -> tuple[int, ...]:
    """A size for each dimension of pixels, from one for all or one for each."""
    sizes = (size,) if isinstance(size, int) else tuple(size)
    return sizes * (num_dims // len(sizes))


def as_unsure(value: Unsure | Tensor) -> Unsure:
    """A tensor counts as values with no variance."""
    return value if isinstance(value, Unsure) else Unsure(value)
