"""One step of Pyro's SVI, with one optimiser and no read back to the host."""

from functools import partial

import torch
from pyro.infer import SVI
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from pyrobcnn import rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.inference.batches import Batch
from pyrobcnn.inference.elbo import SingleOptim, elbo_terms
from pyrobcnn.inference.ranks import Ranks
from pyrobcnn.inference.untraced import Untraced, untraced
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import fresh_seed, reseed


class Stepper:
    """Minimises the negative ELBO divided by the number of rows, so that usual learning rates apply."""

    def __init__(
        self,
        guide: Guide,
        optimizer: Optimizer,
        ranks: Ranks,
        *,
        micro_batch_size: int | None = None,
        max_grad_norm: float | None = None,
        mixed_precision: bool = False,
    ) -> None:
        self.model, self.guide, self.optimizer, self.ranks = guide.model, guide, optimizer, ranks
        self.micro_batch_size, self.max_grad_norm = micro_batch_size, max_grad_norm
        self.mixed_precision = mixed_precision
        self.parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self.untraced: Untraced | None = None
        optim = SingleOptim(self._update)
        self.svi = SVI(self.model, guide, optim, loss=self._gradient, loss_and_grads=self._gradient)

    def prepare(self, example: tuple[Inputs, ...]) -> None:
        """Once the guide has its start, take the faster way to its loss if there is one."""
        self.untraced = untraced(self.guide, example)

    def __call__(self, batch: Batch) -> Tensor:
        """Take a step. Returns the negative log-likelihood and the KL before it, each per row."""
        self.batch = batch
        self.seed = fresh_seed() if isinstance(self.optimizer, LBFGS) else None
        self._forget_gradients()
        self.svi.step()
        self.guide.condition(*batch.data)  # type: ignore[arg-type]
        return self.terms

    def evaluate(self, batch: Batch) -> Tensor:
        """Add the whole batch's gradient to the parameters, and return its two terms."""
        num_rows, pieces = rows.count(batch.data), []
        for some in rows.slices(num_rows, self.micro_batch_size or num_rows):
            count = some.stop - some.start
            # The shares of all pieces on all ranks sum to 1, so the KL counts once.
            share = batch.share * count / num_rows / (self.model.num_data or num_rows)
            piece = share * self._terms(batch.data if count == num_rows else rows.take(batch.data, some))
            self.untraced.backward(piece, share) if self.untraced else piece.sum().backward()
            pieces.append(piece.detach())
        terms = sum(pieces[1:], pieces[0])
        self.ranks.add_up([terms, *(p.grad for p in self.parameters if p.grad is not None)])
        return terms

    def _terms(self, data: Inputs) -> Tensor:
        loss = self.untraced.terms if self.untraced else partial(elbo_terms, self.model, self.guide)
        device = self.model.anchor.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.mixed_precision):
            return torch.stack(loss(*data))  # type: ignore[arg-type]

    def _gradient(self, *_: object) -> float:
        if self.seed is not None:  # a line search needs the same noise at every point
            reseed(self.seed, self.model.anchor.device)
        self.terms = self.evaluate(self.batch)
        return 0.0  # SVI would read a tensor back to the host

    def _update(self) -> None:
        if isinstance(self.optimizer, LBFGS):
            self._line_search()
        else:
            if self.max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(self.parameters, self.max_grad_norm)
            self.optimizer.step()
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _line_search(self) -> None:
        start, known = self.terms, [self.terms]

        def loss() -> float:
            if known:  # SVI has just computed the first gradient
                return float(known.pop().sum())
            self._forget_gradients()
            self._gradient()
            gradients = [p.grad.sum() for p in self.parameters if p.grad is not None]
            if torch.stack([self.terms.sum(), *gradients]).isfinite().all():
                return float(self.terms.sum())
            self._forget_gradients()  # the trial point went too far: a high, flat value sends it back
            return abs(float(start.sum())) + 1e3

        if start.isfinite().all():
            self.optimizer.step(loss)
        self.terms = start
