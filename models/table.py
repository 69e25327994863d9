"""The default network for tables, and its prior."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.models.networks.bayesian import BayesianNetwork

_STEPS = 16  # soft steps along each numeric column
_MIXED = 4  # features that they are mixed down to
_SHARPNESS = 4.0  # a step's tanh runs from −2 to 2 between two neighbouring quantiles
_CLIP = 4.0  # inputs level off at this many spreads
_EMBEDDING = 8  # numbers that stand for a level
_NONE = 3.0  # what marks a level that has no embedding, well outside their prior
_INPUT_SCALE = 3.0  # of the prior on the scales and the steps, which must be free to grow sharp
_SPARSITY = 3.0  # nats that a unit of an input's weight norm costs
_CLASS_SPARSITY = 5.0


class TableNet(nn.Module):
    """An MLP that also sees soft steps along the `numeric` columns, which let it cut a column as a tree does.

    Its inputs are standardised, and each has a learned scale. The last `num_embedded` are instead positions
    among `num_slots` embeddings, where 0 stands for none. Their scale is that of the embeddings' prior.
    """

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int,
        *,
        numeric: Sequence[int],
        widths: Sequence[int],
        num_embedded: int = 0,
        num_slots: int = 0,
    ) -> None:
        super().__init__()
        self.numeric = list(numeric)
        self.widths = [checks.count("each width", width) for width in widths]
        self.scale = nn.Parameter(torch.ones(num_inputs))
        self.slopes = nn.Parameter(torch.zeros(len(numeric), _STEPS))
        self.offsets = nn.Parameter(torch.zeros(len(numeric), _STEPS))
        self.mixing = nn.Parameter((2 * torch.rand(len(numeric), _STEPS, _MIXED) - 1) / math.sqrt(_STEPS))
        self.num_embedded = num_embedded
        self.embeddings = None
        if num_embedded:  # from zero, they would be slow to find what they do together with another input
            self.embeddings = nn.Parameter(0.7 * torch.randn(num_slots, _EMBEDDING))
        sizes = [len(self.columns()), *self.widths]
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.out = nn.Linear(sizes[-1], num_outputs)

    @torch.no_grad()
    def start(self, x: Tensor, output: Tensor) -> None:
        """Put the steps at the quantiles of `x`, and begin near a constant `output`."""
        columns = _clipped(x[:, self.numeric].to(self.scale)).sort(0).values
        knots = columns[torch.linspace(0, len(x) - 1, _STEPS + 1).round().long()].T
        self.slopes.copy_(_SHARPNESS / (knots.diff() + 0.05))
        self.offsets.copy_(-self.slopes * (knots[:, 1:] + knots[:, :-1]) / 2)
        self.out.weight.mul_(0.3)
        self.out.bias.copy_(output)

    def forward(self, x: Tensor) -> Tensor:
        """Map standardised rows, [N, Q], to f, [N, num_outputs]."""
        return self.apply_with(x, {}, [*self.hidden, self.out])

    def apply_with(
        self, x: Tensor, weights: Mapping[str, Tensor], layers: Sequence[Callable[[Tensor], Tensor]]
    ) -> Tensor:
        """The network's function, on other parameters. They may have a leading dimension of members.

        Args:
            x: Standardised inputs, [N, Q], or rows of its own for each member, [members, N, Q].
            weights: What stands for the parameters before the dense layers, by name. Others are its own.
            layers: What stands for each dense layer, in order.
        """
        names = ("scale", "slopes", "offsets", "mixing", "embeddings")
        scale, slopes, offsets, mixing, embeddings = (
            weights.get(name, getattr(self, name)) for name in names
        )
        split = len(self.scale) - self.num_embedded
        columns = _clipped(x[..., :split]).mT.contiguous()
        steps = torch.addcmul(
            offsets[..., None], slopes[..., None], columns[..., self.numeric, None, :]
        ).tanh()
        mixed = (mixing * scale[..., self.numeric, None, None]).mT @ steps
        features = [columns * scale[..., :split, None], mixed.flatten(-3, -2)]
        for column in range(split, len(self.scale)):
            slots = x[..., column, None].long().expand(*embeddings.shape[:-2], -1, _EMBEDDING)
            has_none = slots[..., :1] == 0
            vectors = torch.cat([embeddings.gather(-2, slots) * ~has_none, has_none * _NONE], -1)
            features.append(vectors.mT * scale[..., column, None, None])
        h = torch.cat(features, -2).mT
        for layer in layers[:-1]:
            h = F.silu(layer(h))
        return layers[-1](h)

    def columns(self) -> Tensor:
        """The input that each of the first layer's features comes from."""
        inputs = torch.arange(len(self.scale))
        plain, embedded = inputs.tensor_split([len(inputs) - self.num_embedded])
        stepped = inputs[self.numeric].repeat_interleave(_MIXED)
        return torch.cat([plain, stepped, embedded.repeat_interleave(_EMBEDDING + 1)])

    def settings(self) -> dict[str, object]:
        """The arguments that rebuild this network."""
        sizes = {"num_inputs": len(self.scale), "num_outputs": self.out.out_features}
        if self.embeddings is not None:
            sizes |= {"num_embedded": self.num_embedded, "num_slots": len(self.embeddings)}
        return sizes | {"numeric": self.numeric, "widths": self.widths}


class TableModel(BayesianNetwork):
    """A `TableNet` with a group-lasso prior on its first layer, which switches off useless inputs."""

    net: TableNet

    @property
    def sparse_weight(self) -> str:
        """The name of the first layer's weight, which has the group-lasso prior."""
        return "hidden.0.weight" if self.net.widths else "out.weight"

    def scale_of(self, name: str) -> float:
        """The standard deviation of a weight's Gaussian prior. `prior_scale` is that of the dense layers."""
        if name == "embeddings":  # before their column's own scale
            return 1.0
        return self.prior_scale if name.endswith((".weight", ".bias")) else _INPUT_SCALE

    def prior(self, name: str) -> TorchDistribution:
        weight = self.net.get_parameter(name)
        if name != self.sparse_weight:
            return self.priors(name, weight, self.scale_of(name))
        rate = _CLASS_SPARSITY if isinstance(self.likelihood, CategoricalLikelihood) else _SPARSITY
        return GroupLasso(weight, self.net.columns().to(weight.device), len(self.net.scale), rate)


class GroupLasso(TorchDistribution):
    """The density falls as exp(−rate · norm) of each group of columns. Its constant is left out."""

    arg_constraints = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self, like: Tensor, groups: Tensor, num_groups: int, rate: float, batch_shape: Sequence[int] = ()
    ) -> None:
        self.like = like
        self.groups = groups
        self.num_groups = num_groups
        self.rate = rate
        super().__init__(torch.Size(batch_shape), like.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "GroupLasso":
        return GroupLasso(self.like, self.groups, self.num_groups, self.rate, batch_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A uniform direction for each group, times a Gamma length."""
        direction = self.like.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        norms = self._norms(direction)
        sizes = self.groups.bincount().to(self.like) * len(self.like)
        lengths = torch.distributions.Gamma(sizes.expand_as(norms), self.rate).sample()
        return direction * (lengths / norms)[..., None, self.groups]

    def log_prob(self, value: Tensor) -> Tensor:
        return -self.rate * self._norms(value).sum(-1)

    def _norms(self, value: Tensor) -> Tensor:
        squares = value.square().sum(-2)
        floor = squares.new_full((*squares.shape[:-1], self.num_groups), 1e-8)
        return floor.index_add(-1, self.groups, squares).sqrt()


def _clipped(x: Tensor) -> Tensor:
    return x * (1 + (x / _CLIP).square()).rsqrt()
