"""Setting a likelihood's own parameters, such as its noise level, apart from the network's training."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.noise import Noise
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs

_FOLDS = 5
_ENOUGH_HELD_OUT = 300  # rows
_MOST_VALUES = 2**22  # in the weights of all the folds together, unless one fold has more
_BATCH = 128
_MOST_STEPS = 600
_STEPS_BETWEEN_SCORES = 10
_PATIENCE = 150  # steps
_OUTLYING = 12  # times the mean loss of the best 97% of rows: for Gaussian errors, three standard deviations


def noise_parameters(likelihood: Likelihood) -> list[nn.Parameter]:
    """Those of the likelihood's parameters that are learned."""
    return [p for p in likelihood.parameters() if p.requires_grad]


def fit_noise(likelihood: Likelihood, f: Tensor, y: Tensor, weights: Tensor | None) -> None:
    """Maximise the likelihood in its own parameters, with f held fixed."""
    optimizer = torch.optim.LBFGS(noise_parameters(likelihood), max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        terms = likelihood.log_likelihood(f, y)
        if weights is not None:
            terms = terms * weights / weights.mean()
        nll = -terms.mean()
        nll.backward()
        return nll.detach()

    optimizer.step(loss)
    optimizer.zero_grad()


@torch.enable_grad()
def out_of_fold(
    model: BayesianNetwork, x: Inputs, y: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Cross-validate the plain network, with early stopping. Neither the model nor any guide changes.

    Each fold starts from the network's weights in a random order, which keeps their scale and makes them
    forget any of these rows that they were trained on.

    A row far from the rest is missed for want of neighbours, which is not noise. So where the error is
    outlying, f comes from a fold that has seen the row. That one still misses a target that is truly wild.

    Returns:
        The positions of some rows, [H], and their f, [H, ...].
    """
    trained = {name: p.detach() for name, p in model.net.named_parameters() if p.requires_grad}
    weights = model.anchor.new_ones(len(y)) if weights is None else weights
    fold_size = max(len(y) // _FOLDS, 1)
    affordable = _MOST_VALUES // sum(p.numel() for p in trained.values())
    num_folds = max(min(_FOLDS, len(y), math.ceil(_ENOUGH_HELD_OUT / fold_size), affordable), 1)
    order = torch.randperm(len(y)).to(y.device)
    held = order[: num_folds * fold_size]
    fold_of_row = order.argsort() // fold_size
    stacked = {name: _shuffled(p, num_folds).requires_grad_() for name, p in trained.items()}
    optimizer = torch.optim.Adam(stacked.values(), model.likelihood.default_lr, (0.9, 0.99), fused=True)
    folds = torch.arange(num_folds, device=y.device)

    def outputs(some: Tensor) -> Tensor:
        with model.lock, _dense_gradients(model.net):
            return model.run_many(rows.take(x, some), {}, stacked, Noise(), num_folds)

    def take_step() -> None:
        batch = torch.randperm(len(y))[:_BATCH].to(y.device)
        shares = weights[batch] * (fold_of_row[batch] != folds[:, None])
        targets = y[batch].expand(num_folds, *y[batch].shape).flatten(0, 1)
        terms = model.likelihood.log_likelihood(outputs(batch).flatten(0, 1), targets)
        optimizer.zero_grad()
        loss = -(terms * shares.flatten()).mean()
        loss.backward(inputs=list(stacked.values()))
        optimizer.step()

    @torch.no_grad()
    def held_out() -> tuple[Tensor, float]:
        of_folds = torch.cat([outputs(some) for some in held.split(_BATCH)], 1)
        places = torch.arange(len(held), device=y.device)
        unseen = of_folds[fold_of_row[held], places]
        seen = of_folds[fold_of_row[held] - 1, places]
        terms = model.likelihood.log_likelihood(unseen, y[held])
        losses = terms.max() - terms
        usual = losses.sort().values[: math.ceil(0.97 * len(losses))].mean()
        is_outlying = losses > _OUTLYING * usual
        f = torch.where(is_outlying.view(-1, *[1] * (seen.ndim - 1)), seen, unseen)
        return f, float(model.likelihood.log_likelihood(f, y[held]) @ weights[held].to(f))

    best, best_score = held_out()
    best_step = 0
    with progress_bar("noise", _MOST_STEPS, brief=True) as bar:
        for step in range(_STEPS_BETWEEN_SCORES, _MOST_STEPS + 1, _STEPS_BETWEEN_SCORES):
            for _ in range(_STEPS_BETWEEN_SCORES):
                take_step()
            bar.update(_STEPS_BETWEEN_SCORES)
            f, score = held_out()
            if score > best_score:
                best = f
                best_score = score
                best_step = step
            if step - best_step >= _PATIENCE:
                break
    return held, best


@contextmanager
def _dense_gradients(net: nn.Module) -> Iterator[None]:
    """A sparse gradient cannot flow into one slice of a stack of weights."""
    sparse = [m for m in net.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse]
    for module in sparse:
        module.sparse = False
    try:
        yield
    finally:
        for module in sparse:
            module.sparse = True


def _shuffled(weight: Tensor, count: int) -> Tensor:
    """That many copies, [count, *shape], each with the numbers in an order of its own."""
    orders = torch.stack([torch.randperm(weight.numel()) for _ in range(count)])
    return weight.flatten()[orders.to(weight.device)].view(count, *weight.shape)
