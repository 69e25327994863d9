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

_SPARE = 2**18  # entries of a layer's pool of masks, beyond those that one step takes


class MemberSteps:
    """The loss of each member on a batch of its own.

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
        self._pools: dict[str, Tensor] = {}

    def decay(self, name: str) -> float:
        """The Gaussian prior and the masks' share of the KL, as the weight decay of a mean loss."""
        drop_prob = self.drop_probs.get(name.rpartition(".")[0], 0.0)
        shares = drop_prob / (1 - drop_prob) + (name != self.model.sparse_weight)
        return shares / (self.model.prior_scale**2 * self.size)

    def backward(self, x: Tensor, y: Tensor) -> Tensor:
        """Add the gradient of all but the decay.

        Args:
            x: N rows for each member, [members, N, Q].
            y: Their targets, [members, N, ...].

        Returns:
            The sum over the members of the NLL per row.
        """
        layers = [partial(self._dense, name) for name in self.model.layer_names]
        f = self.model.net.apply_with(x, self.weights, layers)
        nll = -self.model.likelihood.log_likelihood(f.flatten(0, 1), y.flatten(0, 1)).sum() / x.shape[1]
        log_prior = self.sparse_prior.log_prob(self.weights[self.model.sparse_weight]).sum()
        (nll - log_prior / self.size).backward()
        return nll.detach()

    def _dense(self, name: str, h: Tensor) -> Tensor:
        h = torch.baddbmm(self.weights[f"{name}.bias"][:, None], h, self.weights[f"{name}.weight"].mT)
        return h * self._mask(name, h) if self.drop_probs.get(name) else h

    def _mask(self, name: str, h: Tensor) -> Tensor:
        """A window, at a random place, on one long mask. Drawing each anew would take a tenth of a step."""
        with self.stream:
            if name not in self._pools:
                self._pools[name] = scaled_mask(
                    [h.numel() + _SPARE], self.drop_probs[name], h.dtype, h.device
                )
            start = int(torch.randint(_SPARE, ()))
        return self._pools[name][start : start + h.numel()].view_as(h)
