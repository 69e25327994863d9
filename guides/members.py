"""An equal mixture of several Bernoulli posteriors, which train side by side."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count, product
from typing import cast

import pyro
import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor

from pyrobcnn import checks, rows
from pyrobcnn.devices import CPU, sized_for
from pyrobcnn.footprint import ENOUGH_ROWS, Footprint
from pyrobcnn.guides.bernoulli import BernoulliGuide
from pyrobcnn.guides.masked import gaussian_factor
from pyrobcnn.guides.network import NamedTensors
from pyrobcnn.guides.prior_checks import check_covers_weights
from pyrobcnn.latent import Draws, Group, Latent, Points, Request
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.models.table import TableNet
from pyrobcnn.passes.bits import scaled_mask
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.side_by_side import Dense, masked_layers
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream, derive
from pyrobcnn.sites import HANDLERS

_BALANCED_DRAWS = 3  # of each member. Their mean errs less than that of twenty independent ones
_CACHED = 2**19  # values in a pass's widest tensor, so that it stays in a CPU's cache


class MembersGuide(BernoulliGuide):
    """The guide of a `TableModel`. A draw takes one member, and then its masks.

    Args:
        model: The model to guide.
        drop_prob: As for `BernoulliGuide`.
        members: How many there are. Each weight has a leading dimension of them.
        balanced: In prediction, give each member's masks exactly their expected mean, and sum up its draws by
            their moments. Far fewer draws then do, though they are not independent.
    """

    def __init__(
        self,
        model: BayesianNetwork,
        drop_prob: float | Mapping[str, float],
        *,
        members: int,
        balanced: bool = False,
    ) -> None:
        super().__init__(model, drop_prob)
        self.members = checks.count("members", members)
        self.balanced = balanced
        self._together = False
        stacked = {name: w.expand(members, *w.shape) for name, w in self.mean_weights().items()}
        self.loc = NamedTensors(stacked)

    def check_prior(self) -> None:
        check_covers_weights(self.model)
        if self.model.priors.described() is not None:
            raise ValueError(
                "The members train by a weight decay, so they take `prior_scale` and no `prior`."
            )

    def masking_cost(self, name: str, mean: Tensor, drop_prob: float | Tensor) -> Tensor:
        """That under N(0, prior_scale²), also for the table's group lasso, which has no closed form."""
        return gaussian_factor(drop_prob, self.model.prior_scale) * mean.square().sum()

    def member(self, index: int) -> dict[str, Tensor]:
        """One member's mean weights, under their names in the network."""
        return {name: stacked[index] for name, stacked in self.mean_weights().items()}

    @contextmanager
    def together(self) -> Iterator[None]:
        """A plate in which one step of SVI trains every member, as one batched pass."""
        self._together = True
        try:
            with HANDLERS, pyro.plate("members", self.members, dim=-2):
                yield
        finally:
            self._together = False

    def distributions(self) -> dict[str, TorchDistribution]:
        index: Tensor | tuple[slice, None] = (slice(None), None)
        if not self._together:
            index = self._sample_component("member", self.members)
        stacked = self.mean_weights()
        return {
            name: Delta(w[index], event_dim=w.ndim - 1, validate_args=False) for name, w in stacked.items()
        }

    def extra_kl(self) -> Tensor:
        """The mean over the members, which a plate of them multiplies back up."""
        return super().extra_kl() / self.members

    def drawn_weights(self, x: Inputs, joint: bool) -> dict[str, TorchDistribution]:
        return {}

    def draw(self, x: Inputs, group: Group) -> Tensor:
        """The members take turns, so each gets its share of the draws. All the rows share a draw's masks."""
        owners = [(group.first_component + index) % self.members for index in group.indices]
        per_member = max(Counter(owners).values())
        f = self._side_by_side(rows.single(x, "A table's model"), self._dense_layers(per_member), slice(None))
        turns = [count(member * per_member) for member in range(self.members)]
        return f[[next(turns[member]) for member in owners]]

    def predict_over(self, versions: Tensor, request: Request) -> Latent:
        """The posterior over f at K versions of N rows, [K, N, Q], as K × N rows that are to be pooled.

        Each version meets one member, so it costs a member's share of a row.
        """
        seed = request.joint_seed
        with (request.stream or nullcontext()) if seed is None else Stream(derive(seed, 0), portable=True):
            layers = self._dense_layers(_BALANCED_DRAWS)
            parts = [
                self._side_by_side(own.flatten(0, 1), layers, slice(member, member + 1))
                for member, own in enumerate(versions.tensor_split(self.members))
            ]
        return Points(torch.cat(parts, 1), num_clusters=1)

    def by_moments(self, x: Inputs) -> Tensor:
        return torch.cat([self.carry(x, self.member(index), {}) for index in range(self.members)])

    def at_mean(self, x: Inputs) -> Tensor:
        """f under each member's mean weights, since weights from different members cannot be averaged."""
        outputs = [self.model.run(x, self.member(index), Noise())[0] for index in range(self.members)]
        return torch.stack(outputs)

    def means(self) -> dict[str, Tensor]:
        return {f"net.{name}": weight for name, weight in self.member(0).items()}

    def num_draws(self, wanted: int | None) -> int:
        return (wanted or _BALANCED_DRAWS * self.members) if self.balanced else super().num_draws(wanted)

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        """`draw` cuts the rows into smaller chunks of its own, and gives back only f."""
        usual = super().footprint(x, joint=joint)
        outputs = self.model.output_shape(x).numel()
        return Footprint(usual.per_row, outputs, per_draw=ENOUGH_ROWS * usual.per_row_and_draw)

    def settings(self) -> dict[str, object]:
        return {"drop_prob": self.start_probs, "members": self.members, "balanced": self.balanced}

    def _draws(self, x: Inputs, request: Request) -> Draws:
        draws = super()._draws(x, request)
        is_even = request.subset is None and self.num_draws(request.num_samples) % self.members == 0
        return replace(draws, num_clusters=self.members) if self.balanced and is_even else draws

    def _side_by_side(self, x: Tensor, layers: list[Dense], members: slice) -> Tensor:
        """f under the D draws of each of those M members in turn, [M · D, N, outputs]."""
        net = cast(TableNet, self.model.net)
        weights = {name: stacked[members] for name, stacked in self.mean_weights().items()}
        layers = [layer.of(members) for layer in layers]
        num_members, per_member, _ = layers[0].is_dropped.shape
        functions = masked_layers(layers, balanced=self.balanced)
        widest = num_members * max(x.shape[1], per_member * max(net.widths, default=0))
        pieces = x.split(max(ENOUGH_ROWS, sized_for(x.device, _CACHED) // widest))
        f = torch.cat([net.apply_with(piece, weights, functions).mT for piece in pieces], 2).mT
        return f if net.widths else f.repeat_interleave(per_member, 0)

    def _dense_layers(self, per_member: int) -> list[Dense]:
        weights = self.mean_weights()
        rates = {name: self.start_probs.get(name, 0.0) for name in self.model.layer_names}
        shapes = {name: (per_member, weights[f"{name}.bias"].shape[1]) for name in rates}
        masks = {
            name: torch.ones(self.members, *shape, dtype=torch.float64) for name, shape in shapes.items()
        }
        for member, name in product(range(self.members), rates):
            if rates[name]:
                masks[name][member] = scaled_mask(shapes[name], rates[name], torch.float64, CPU)
        return [
            Dense(weights[f"{name}.weight"], weights[f"{name}.bias"], rate, (masks[name] == 0).double())
            for name, rate in rates.items()
        ]
