"""SVI for all the members of a `MembersGuide` on a `TableModel`, with the gradient written out.

Tracing a step through Pyro and `vmap` costs more than its arithmetic. A test holds this to
the stock ELBO's gradient.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.models.table import TableModel
from pyrobcnn.passes.bits import scaled_mask


class MemberSteps:
    def __init__(self, guide: MembersGuide) -> None:
        self.model, self.weights = cast(TableModel, guide.model), guide.mean_weights()
        self.drop_probs, self.size = guide.drop_probs, self.model.num_data or 1
        self.sparse_prior = self.model.prior(self.model.sparse_weight)

    def decay(self, name: str) -> float:
        """The Gaussian prior and the masks' share of the KL, as the weight decay of a mean loss."""
        drop_prob = self.drop_probs.get(name.rpartition(".")[0], 0.0)
        shares = drop_prob / (1 - drop_prob) + (name != self.model.sparse_weight)
        return shares / (self.model.prior_scale**2 * self.size)

    def backward(self, x: Tensor, y: Tensor, shares: Tensor) -> Tensor:
        """Set the gradient of all but the decay.

        `shares` is [rows, members]. Returns the members' summed NLL.
        """
        nll = -(self._log_likelihoods(x, y) * shares.T).sum() / len(x)
        (
            nll - self.sparse_prior.log_prob(self.weights[self.model.sparse_weight]).sum() / self.size
        ).backward()
        return nll.detach()

    def _log_likelihoods(self, x: Tensor, y: Tensor) -> Tensor:
        """[members, rows]."""
        w, layers = self.weights, [f"hidden.{index}" for index in range(len(self.model.net.widths))]
        parts = (
            w.get(name, getattr(self.model.net, name)) for name in ("scale", "slopes", "offsets", "mixing")
        )
        h = self.model.net.features(x, *parts)  # with no numeric columns, the last three are empty
        for layer in [*layers, "out"]:
            h = torch.baddbmm(w[f"{layer}.bias"][:, None], h, w[f"{layer}.weight"].mT)
            if self.drop_probs.get(layer):
                h = h * scaled_mask(h.shape, self.drop_probs[layer], h)
            h = h if layer == "out" else F.silu(h)
        targets = y.expand(len(h), *y.shape).flatten(0, 1)
        return self.model.likelihood.log_likelihood(h.flatten(0, 1), targets).view(h.shape[:2])
