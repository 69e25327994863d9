"""An equal mixture of several Bernoulli posteriors, which train side by side."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyro
import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.guides.bernoulli import BernoulliGuide
from pyrobcnn.guides.masked import gaussian_factor
from pyrobcnn.guides.network import NamedTensors
from pyrobcnn.guides.prior_checks import check_covers_weights
from pyrobcnn.latent import Group
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import HANDLERS


class MembersGuide(BernoulliGuide):
    """Each weight has a leading dimension of members. A draw takes one member, and then its masks."""

    def __init__(
        self, model: BayesianNetwork, drop_prob: float | Mapping[str, float], *, members: int
    ) -> None:
        super().__init__(model, drop_prob)
        self.members = checks.count("members", members)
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
        """The members take turns, so each gets its share of the draws."""
        owners = (group.first_component + torch.tensor(group.indices)) % self.members
        noise = self.noise(joint=group.joint)
        members, counts = owners.unique(return_counts=True)
        parts = [
            self.model.run_many(x, self.member(index), {}, noise, count)
            for index, count in zip(members.tolist(), counts.tolist(), strict=True)
        ]
        return torch.cat(parts)[owners.argsort(stable=True).argsort()]

    def by_moments(self, x: Inputs) -> Tensor:
        return torch.cat([self.carry(x, self.member(index), {}) for index in range(self.members)])

    def at_mean(self, x: Inputs) -> Tensor:
        """f under each member's mean weights, since weights from different members cannot be averaged."""
        outputs = [self.model.run(x, self.member(index), Noise())[0] for index in range(self.members)]
        return torch.stack(outputs)

    def means(self) -> dict[str, Tensor]:
        return {f"net.{name}": weight for name, weight in self.member(0).items()}

    def settings(self) -> dict[str, object]:
        return {"drop_prob": self.start_probs, "members": self.members}
