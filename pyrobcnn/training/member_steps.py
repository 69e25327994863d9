"""SVI for all the members of a `MembersGuide` on a `TableModel`, with the gradient written out.

Tracing a step through Pyro and `vmap` costs more than its arithmetic. A test holds this to
the stock ELBO's gradient.

The embeddings of levels train by mean field, and the guide keeps their means. Point estimates would learn
each level's noise, since the network could undo their prior by scaling them up.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.models.table import TableModel
from pyrobcnn.passes.bits import scaled_mask
from pyrobcnn.seeding import Stream

_START = -2.5  # of the log spreads. A wide q would hide an interaction before it is found
_TEMPERATURE = 0.25  # the weight of the embeddings' KL. In full, it leaves a level's slopes half learned
_SPARE = 2**18  # entries of a pool of noise, beyond those that one step takes


class MemberSteps:
    """The loss of each member on a batch of its own.

    Args:
        guide: Holds the members.
        stream: Where their masks come from.

    Attributes:
        weights: The guide's, each with a leading dimension of members.
        log_spreads: Of q for each number in the embeddings, if there are any.
    """

    def __init__(self, guide: MembersGuide, stream: Stream) -> None:
        self.stream = stream
        self.model = cast(TableModel, guide.model)
        self.weights = guide.mean_weights()
        self.drop_probs = guide.drop_probs
        self.size = self.model.num_data or 1
        self.sparse_prior = self.model.prior(self.model.sparse_weight)
        self.log_spreads = None
        if "embeddings" in self.weights:
            self.log_spreads = torch.full_like(self.weights["embeddings"], _START).requires_grad_()
        self._pools: dict[str, Tensor] = {}

    def decay(self, name: str) -> float:
        """The Gaussian prior and the masks' share of the KL, as the weight decay of a mean loss."""
        if name == "embeddings":
            return _TEMPERATURE / self.size
        drop_prob = self.drop_probs.get(name.rpartition(".")[0], 0.0)
        shares = drop_prob / (1 - drop_prob) + (name != self.model.sparse_weight)
        return shares / (self.model.scale_of(name) ** 2 * self.size)

    def backward(self, x: Tensor, y: Tensor) -> Tensor:
        """Add the gradient of all but the decay.

        Args:
            x: N rows for each member, [members, N, Q].
            y: Their targets, [members, N, ...].

        Returns:
            The sum over the members of the NLL per row.
        """
        layers = [partial(self._dense, name) for name in self.model.layer_names]
        weights = self.weights
        log_prior = self.sparse_prior.log_prob(weights[self.model.sparse_weight]).sum()
        if self.log_spreads is not None:
            spreads = self.log_spreads.exp()
            noise = self._window("embeddings", spreads, partial(torch.randn, device=x.device))
            weights = weights | {"embeddings": weights["embeddings"] + spreads * noise}
            log_prior = log_prior + _TEMPERATURE * (self.log_spreads - spreads.square() / 2).sum()
        f = self.model.net.apply_with(x, weights, layers)
        nll = -self.model.likelihood.log_likelihood(f.flatten(0, 1), y.flatten(0, 1)).sum() / x.shape[1]
        (nll - log_prior / self.size).backward()
        return nll.detach()

    def _dense(self, name: str, h: Tensor) -> Tensor:
        h = torch.baddbmm(self.weights[f"{name}.bias"][:, None], h, self.weights[f"{name}.weight"].mT)
        if not self.drop_probs.get(name):
            return h
        masks = partial(scaled_mask, drop_prob=self.drop_probs[name], dtype=h.dtype, device=h.device)
        return h * self._window(name, h, masks)

    def _window(self, name: str, like: Tensor, draw: Callable[[list[int]], Tensor]) -> Tensor:
        """Noise from a random place in one long draw. Drawing it anew would take a tenth of each step."""
        with self.stream:
            if name not in self._pools:
                self._pools[name] = draw([like.numel() + _SPARE])
            start = int(torch.randint(_SPARE, ()))
        return self._pools[name][start : start + like.numel()].view_as(like)
