"""A network whose output is a GP's input."""

import torch
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.locks import Lock
from pyrobcnn.passes.layers import affine_layers
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.own_dropout import OwnDropout
from pyrobcnn.passes.runner import Runner
from pyrobcnn.passes.wrappers import forget_pass, private_copy
from pyrobcnn.rows import Inputs
from pyrobcnn.torch_internals import Conversion, Converting

_LEAST_BOUND = 3.0  # on a layer's spectral norm
_FIRST_ITERATIONS = 20


class Body(Converting):
    """Runs a copy of a user's network, in that network's own precision, with its layers' gain bounded.

    Left free, training stretches the directions that tell the training rows apart until all others count for
    nothing. Unlike rows then share their features, and the GP is as sure of one as of the other. So, as in
    SNGP, each conv and dense layer's spectral norm is held to 3, or to its first value if that was larger.

    Args:
        net: Any module with the rows first in its inputs, which gives a vector for each.
        width: The length of that vector.
        lock: The model's.
    """

    anchor: Tensor
    bounds: Tensor  # one for each layer
    directions: Tensor  # each layer's first left singular vector, end to end

    def __init__(self, net: nn.Module, width: int, lock: Lock) -> None:
        super().__init__()
        self.net = private_copy(net).train()
        self.width = width
        self.runner = Runner(self.net, None, _any_ending, lock)
        anchor = next(self.net.parameters(), torch.zeros(())).detach().new_zeros(())
        self.register_buffer("anchor", anchor, persistent=False)
        layers = affine_layers(self.net)
        self._layers = [name for name, layer in layers.items() if isinstance(layer.weight, nn.Parameter)]
        sizes = [len(weight) for weight in self._weights()]
        self.register_buffer("directions", torch.linspace(1, 2, sum(sizes)).to(anchor))
        for _ in range(_FIRST_ITERATIONS):
            norms = self._spectral_norms()
        self.register_buffer("bounds", norms.clamp_min(_LEAST_BOUND))

    def forward(self, x: Inputs, *, train: bool) -> Tensor:
        """The features, [N, width]. Only a training step has dropout, and changes the network's state."""
        x = rows.each(self._tensor, x)
        self.check(x)
        if train:
            self._bound_weights()
            return self.runner.run(x, {}, OwnDropout(False, shared=False), train=True)[0]
        widest = max([rows.row_size(x), *(size for _, size in self.runner.survey(x).calls)])
        chunks = rows.slices(rows.count(x), Footprint(widest, 0).rows_at_once(1, self.anchor))
        return torch.cat([self.runner.run(rows.take(x, some), {}, Noise())[0] for some in chunks])

    def check(self, x: Inputs) -> None:
        """Raise unless the network turns rows like those of `x` into vectors of the GP's width."""
        shape = self.runner.survey(rows.each(self._tensor, rows.take(x, slice(3)))).output_shape
        if shape != (self.width,):
            raise ValueError(
                f"The GP has {self.width} input(s), but its network gives rows of shape {list(shape)}. "
                f"End the network in nn.Linear(..., {self.width}), or change num_inputs."
            )

    def conversion(self, convert: Conversion) -> Conversion:
        """The GP is float64, which would halve the network's speed."""
        return lambda tensor: tensor.to(convert(tensor.new_zeros(())).device)

    def __getstate__(self) -> dict[str, object]:
        forget_pass(self.net)
        return super().__getstate__()

    def _tensor(self, values: Tensor) -> Tensor:
        return values.to(self.anchor) if values.is_floating_point() else values.to(self.anchor.device)

    def _weights(self) -> list[nn.Parameter]:
        return [self.net.get_submodule(name).get_parameter("weight") for name in self._layers]

    @torch.no_grad()
    def _spectral_norms(self) -> Tensor:
        """Estimate each layer's, by one more step of power iteration."""
        weights = self._weights()
        norms = self.anchor.new_zeros(len(weights))
        directions = self.directions.split([len(weight) for weight in weights]) if weights else ()
        for norm, weight, left in zip(norms, weights, directions, strict=True):
            matrix = weight.flatten(1)
            image = matrix @ nn.functional.normalize(left @ matrix, dim=0)
            norm.copy_(image.norm())
            left.copy_(torch.where(norm > 0, image / norm, left))
        return norms

    def _bound_weights(self) -> None:
        factors = (self.bounds / self._spectral_norms()).clamp_max(1)
        for weight, factor in zip(self._weights(), factors, strict=True):
            if weight.requires_grad:
                weight.data.mul_(factor)  # unseen by autograd, since an ELBO may run several passes in a step


def _any_ending(last: nn.Module | str | None, features: Tensor) -> None:
    """A GP takes features from any kind of layer."""
