"""One step of SVI, with one optimiser and no read back to the host."""

import math
from contextlib import nullcontext
from typing import cast

import torch
from pyro.infer import SVI
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream, fresh_seed
from pyrobcnn.sites import HANDLERS
from pyrobcnn.torch_internals import norms
from pyrobcnn.training.batches import Batch
from pyrobcnn.training.elbo import SingleOptim, elbo_terms
from pyrobcnn.training.ranks import Ranks
from pyrobcnn.training.untraced import untraced


class Stepper:
    """Minimises the negative ELBO divided by the number of rows, so that usual learning rates apply.

    Args:
        guide: A guide that has its start. It knows its model.
        optimizer: Holds the parameters of both.
        stream: Where each step's noise comes from.
        ranks: The processes whose gradients are added up.
        example: A few rows. Given them, it looks for a way to the loss that needs no tracing.
        micro_batch_size: Takes a batch through the model in pieces of this size.
        max_grad_norm: Clips the gradient.
        mixed_precision: Runs the network in bfloat16.

    Attributes:
        untraced: That faster way, if there is one.
    """

    def __init__(
        self,
        guide: Guide,
        optimizer: Optimizer,
        stream: Stream,
        ranks: Ranks,
        *,
        example: tuple[Inputs, ...] | None = None,
        micro_batch_size: int | None = None,
        max_grad_norm: float | None = None,
        mixed_precision: bool = False,
    ) -> None:
        self.untraced = None if example is None else untraced(guide, example)
        self._guide = guide
        self._model = guide.model
        self._optimizer = optimizer
        self._stream = stream
        self._ranks = ranks
        self._micro_batch_size = micro_batch_size
        self._max_grad_norm = max_grad_norm
        self._mixed_precision = mixed_precision
        self._parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self._is_torchs_own = type(optimizer).__module__.startswith("torch.")  # none of which is random
        self._line_search_seed: int | None = None
        self._svi = SVI(self._model, guide, SingleOptim(self._update), self._gradient, self._gradient)

    def __call__(self, batch: Batch) -> Tensor:
        """Take a step. Returns the negative log-likelihood and the KL before it, each per row."""
        self._batch = batch
        if isinstance(self._optimizer, LBFGS):
            with self._stream:
                self._line_search_seed = fresh_seed()
        self._forget_gradients()
        if self.untraced is not None:
            self._gradient()
            self._update()
            return self._terms
        with HANDLERS:
            self._svi.step()
            with self._stream:
                self._guide.condition(*cast(tuple[Inputs, Tensor], batch.data))
        return self._terms

    def evaluate(self, batch: Batch) -> Tensor:
        """Add the whole batch's gradient to the parameters, and return its two terms."""
        num_rows = rows.count(batch.data[1])
        # The shares of all pieces on all ranks sum to 1, so the KL counts once.
        share_of_row = batch.share / num_rows / (self._model.num_data or num_rows)
        if self._micro_batch_size is None:
            terms = self._backward(batch.data, share_of_row * num_rows)
        else:
            pieces = (rows.take(batch.data, some) for some in rows.slices(num_rows, self._micro_batch_size))
            terms = torch.stack([self._backward(p, share_of_row * rows.count(p)) for p in pieces]).sum(0)
        if self._ranks.size > 1:
            self._ranks.add_up([terms, *(p.grad for p in self._parameters if p.grad is not None)])
        return terms

    @torch.no_grad()
    def largest_parameter(self) -> Tensor:
        """The largest magnitude among the trained values. It is NaN if any of them is."""
        return torch.stack(list(norms([p for p in self._parameters if p.numel()], math.inf))).max()

    def _backward(self, piece: Inputs, share: float) -> Tensor:
        """Add `share` times the gradient of the loss of some rows. Returns that share of its two terms."""
        data = cast(tuple[Inputs, Tensor], piece)
        device_type = self._model.anchor.device.type
        precision = torch.autocast(device_type, torch.bfloat16) if self._mixed_precision else nullcontext()
        if self.untraced is not None:
            with precision:
                nll, kl = self.untraced.terms(self._stream, *data)
            return self.untraced.backward(nll, kl, share)
        with precision, self._stream:
            terms = share * torch.stack(elbo_terms(self._model, self._guide, *data))
        terms.sum().backward()
        return terms.detach()

    def _gradient(self, *_: object) -> float:
        if self._line_search_seed is not None:  # a line search needs the same noise at every point
            self._stream.reseed(self._line_search_seed)
        self._terms = self.evaluate(self._batch)
        return 0.0  # SVI would read a tensor back to the host

    def _update(self) -> None:
        if isinstance(self._optimizer, LBFGS):
            self._line_search()
        else:
            if self._max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm)
            with nullcontext() if self._is_torchs_own else self._stream:
                self._optimizer.step()
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _line_search(self) -> None:
        start = self._terms
        known = [start]  # the first gradient has just been computed

        def loss() -> float:
            if known:
                return float(known.pop().sum())
            self._forget_gradients()
            self._gradient()
            gradients = [p.grad.sum() for p in self._parameters if p.grad is not None]
            if torch.stack([self._terms.sum(), *gradients]).isfinite().all():
                return float(self._terms.sum())
            self._forget_gradients()  # the trial point went too far: a high, flat value sends it back
            return abs(float(start.sum())) + 1e3

        if start.isfinite().all():
            self._optimizer.step(loss)
        self._terms = start
