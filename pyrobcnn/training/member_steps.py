"""SVI for all the members of a `MembersGuide` on a `TableModel`, with the gradient written out.

Tracing a step through Pyro and `vmap` costs more than its arithmetic. A test holds this to
the stock ELBO's gradient.
"""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.models.table import TableModel
from pyrobcnn.passes.bits import scaled_mask
from pyrobcnn.seeding import Stream


class MemberSteps:
    """The loss of each member on its own share of the rows.

    Args:
        guide: Holds the members.
        stream: Where their masks come from.

    Attributes:
        weights: The guide's, each with a leading dimension of members.
    """

    def __init__(self, guide: MembersGuide, stream: Stream) -> None:
        self.stream = stream
        self.model = cast(TableModel, guide.model)
        self.weights = guide.mean_weights()
        self.drop_probs = guide.drop_probs
        self.size = self.model.num_data or 1
        self.sparse_prior = self.model.prior(self.model.sparse_weight)

    def decay(self, name: str) -> float:
        """The Gaussian prior and the masks' share of the KL, as the weight decay of a mean loss."""
        drop_prob = self.drop_probs.get(name.rpartition(".")[0], 0.0)
        shares = drop_prob / (1 - drop_prob) + (name != self.model.sparse_weight)
        return shares / (self.model.prior_scale**2 * self.size)

    def backward(self, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        """Add the gradient of all but the decay.

        Args:
            x: N rows.
            y: Their targets.
            shares: How much each row counts for each member, [N, members].

        Returns:
            The sum over the members of the NLL per row.
        """
        nll = -(self._log_likelihoods(x, y) * shares.T).sum() / len(x)
        log_prior = self.sparse_prior.log_prob(self.weights[self.model.sparse_weight]).sum()
        (nll - log_prior / self.size).backward()
        return nll.detach()

    def _log_likelihoods(self, x: Tensor, y: Tensor) -> Tensor:
        """Of each row under each member, [members, N]."""
        layers = [partial(self._dense, name) for name in self.model.layer_names]
        f = self.model.net.apply_with(x, self.weights, layers)
        targets = y.expand(len(f), *y.shape)
        return self.model.likelihood.log_likelihood(f.flatten(0, 1), targets.flatten(0, 1)).view(f.shape[:2])

    def _dense(self, name: str, h: Tensor) -> Tensor:
        h = torch.baddbmm(self.weights[f"{name}.bias"][:, None], h, self.weights[f"{name}.weight"].mT)
        if not self.drop_probs.get(name):
            return h
        with self.stream:
            mask = scaled_mask(h.shape, self.drop_probs[name], h.dtype, h.device)
        return h * mask
