"""Training the members of a `MembersGuide` side by side, each on all folds of a table but its own.

Each keeps the running average of its weights that did best on its own fold.
"""

import copy
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.passes.noise import Noise
from pyrobcnn.prediction.history import History
from pyrobcnn.progress import progress_bar
from pyrobcnn.seeding import Stream, derive
from pyrobcnn.training.elbo import elbo_terms
from pyrobcnn.training.folds import Folds
from pyrobcnn.training.member_steps import MemberSteps

_LENGTH = 30  # steps at most, over the square root of the number of rows
_RATE = 0.015
_BETAS = (0.9, 0.95)
_EMBEDDING_STEPS = 80
_WARM_UP = 30  # steps over which the rate rises
_APART_SHARE = 0.1  # of the rows drawn in the warm-up, that come from a group of far targets
_FASTER = 4
_LEAST_GAIN = 0.0015  # nats a row that count as an improvement
_LEAST_GAIN_IF_LARGE = 0.01
_MANY_ROWS = 8000
_AVERAGING = 0.02  # the share of the running average that each step replaces
_MOST_HELD = 1000  # rows of a fold that are scored in training


class MembersRun:
    """One run of training.

    Args:
        guide: Has a member for each fold.
        folds: Which fold holds out each row.
        shown: From a seed, the rows as the model trains on them. It is called for each pass over them.
        x: The rows as the model takes them when they are held out.
        y: Their targets, likewise.
        apart: Marks a rare group of rows with far targets, which the warm-up shows more often.
    """

    def __init__(
        self,
        guide: MembersGuide,
        folds: Folds,
        shown: Callable[[int], Tensor],
        x: Tensor,
        y: Tensor,
        apart: Tensor | None,
    ) -> None:
        self.guide = guide
        self.folds = folds
        self.shown = shown
        self.x = x
        self.y = y
        self.held = [folds.held_out(fold, _MOST_HELD) for fold in range(guide.members)]
        trained_on = 1 - folds.held.T
        self.cdf = _cdf(folds.weights * trained_on)  # rows are drawn by weight
        self.warm_up_cdf = (
            self.cdf if apart is None else _cdf(_oversampled(folds.weights, apart) * trained_on)
        )
        self.average = {name: weight.detach().clone() for name, weight in guide.mean_weights().items()}
        self.stream = Stream(0)
        self.steps = MemberSteps(guide, self.stream)
        self.optimizer = self._optimizer()
        self.best = copy.deepcopy(self.average)
        self.best_losses = [math.inf] * guide.members

    def train(self, epochs: int | None, seed: int, progress: bool) -> History:
        """Rounds of steps at a falling rate, until the folds have not improved for a third of them.

        A large table goes on gaining a little for very long. So there a gain must be larger, and once there
        is none, the rate falls quickly to zero, which collects most of what was left.
        """
        steps, batch_size = self._length(epochs)
        rates = _rates(steps)
        is_large = self.folds.size >= _MANY_ROWS
        least_gain = _LEAST_GAIN_IF_LARGE if is_large else _LEAST_GAIN
        round_length = min(max(steps // 30, 15), 50)
        rounds_a_pass = math.ceil(len(self.x) / batch_size / round_length)
        history = History()
        began = time.perf_counter()
        done = 0
        is_cooling = False
        improved_at = 0
        lowest = math.inf
        with progress_bar("fit", steps, shown=progress) as bar:
            while done < len(rates):
                self.stream.reseed(derive(seed, done))
                if done // round_length % rounds_a_pass == 0:
                    x = self.shown(derive(seed, "shown", done))
                own = list(enumerate(rates[done : done + round_length], done + 1))
                nll = sum(self._step(x, number, rate, steps, batch_size) for number, rate in own) / len(own)
                _record(history, float(nll) / self.guide.members, self._kl(), self._judge(), began)
                done += len(own)
                bar.update(len(own))

                loss = sum(self.best_losses) / self.guide.members
                if loss < lowest - least_gain:
                    improved_at = done
                    lowest = loss
                has_stalled = done - improved_at > max(150, done / 3) and math.isfinite(lowest)
                if has_stalled and not is_cooling:
                    is_cooling = True
                    rates = _cooled(rates, done, done // 3 if is_large else 0)
                    bar.total = len(rates)
        for name, weight in self.guide.mean_weights().items():
            weight.detach().copy_(self.best[name])
        return history

    def embed_held_out(self, x: Tensor) -> None:
        """Learn each member's embeddings of the levels that it held out whole, with all else fixed.

        Args:
            x: The rows as the model takes them, with the slots of all their levels.
        """
        embeddings = self.steps.weights["embeddings"]
        slots = x[:, -self.steps.model.net.num_embedded :].long().cpu()
        is_trained = torch.zeros(embeddings.shape[:2], dtype=torch.bool)
        is_trained[:, 0] = True
        for member, held in enumerate(self.folds.held.T):
            is_trained[member, slots[held < 1]] = True
        is_wanted = ~is_trained[:, slots].all(2)
        if not is_wanted.any():
            return

        before = embeddings.detach().clone()
        cdf = _cdf(self.folds.weights * (is_wanted | ~is_wanted.any(1, keepdim=True)))
        groups = [
            {"params": [embeddings], "factor": _FASTER, "weight_decay": self.steps.decay("embeddings")},
            {"params": [self.steps.log_spreads], "factor": _FASTER},
        ]
        optimizer = torch.optim.Adam(groups, _RATE, _BETAS, fused=True)
        for number in range(_EMBEDDING_STEPS):
            self._descend(optimizer, _RATE * (1 - number / _EMBEDDING_STEPS), x, cdf, self._length(None)[1])
        self.guide.zero_grad()
        embeddings.detach().copy_(torch.where(is_trained[..., None].to(x.device), before, embeddings))

    def _length(self, epochs: int | None) -> tuple[int, int]:
        """The most steps to take, and the batch size."""
        rows = min(self.folds.size, 50 * len(self.x))
        batch_size = 48 if rows < 128 else 96 if rows < _MANY_ROWS else 192
        if epochs is not None:
            return epochs * math.ceil(rows * (1 - 1 / self.guide.members) / batch_size), batch_size
        steps = round(_LENGTH * math.sqrt(rows))
        return min(max(steps, 300), 20_000), batch_size

    def _optimizer(self) -> torch.optim.Optimizer:
        """The inputs' scales, the embeddings and the likelihood have further to go, so they learn faster."""
        alike: dict[tuple[int, float], list[Tensor]] = {}  # by the factor on the rate, and the decay
        alike[_FASTER, 0.0] = list(self.guide.model.likelihood.parameters())
        if self.steps.log_spreads is not None:
            alike[_FASTER, 0.0].append(self.steps.log_spreads)
        for name, weight in self.steps.weights.items():
            factor = _FASTER if name in ("scale", "embeddings") else 1
            alike.setdefault((factor, self.steps.decay(name)), []).append(weight)
        groups = [
            {"params": own, "factor": factor, "weight_decay": decay} for (factor, decay), own in alike.items()
        ]
        return torch.optim.Adam(groups, _RATE, _BETAS, fused=True)

    def _step(self, x: Tensor, number: int, rate: float, steps: int, batch_size: int) -> Tensor:
        cdf = self.warm_up_cdf if number <= _warm_up(steps) else self.cdf
        nll = self._descend(self.optimizer, rate, x, cdf, batch_size)

        replaced = min(1, max(_AVERAGING, 8 / number))
        for name, weight in self.steps.weights.items():
            self.average[name].lerp_(weight.detach(), replaced)
        return nll

    def _descend(
        self, optimizer: torch.optim.Optimizer, rate: float, x: Tensor, cdf: Tensor, batch_size: int
    ) -> Tensor:
        """Take one step, on a batch that each member draws by its `cdf`."""
        for group in optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        with self.stream:
            levels = torch.rand(self.guide.members, batch_size, dtype=torch.float64)
        rows = torch.searchsorted(cdf, levels, right=True).to(x.device)
        optimizer.zero_grad()
        nll = self.steps.backward(x[rows], self.y[rows])
        optimizer.step()
        return nll

    @torch.no_grad()
    def _kl(self) -> float:
        """The KL term of one member, divided by the number of rows."""
        with self.guide.together(), self.stream:
            kl = elbo_terms(self.guide.model, self.guide, self.x[:1], self.y[:1])[1]
        return float(kl) / self.guide.members / self.folds.size

    @torch.no_grad()
    def _judge(self) -> float:
        """Score each member's average on its fold, and keep it if it is the best so far."""
        model = self.guide.model
        losses = []
        for index, rows in enumerate(self.held):
            loss = 0.0  # with nothing held out, the latest is the best
            if len(rows):
                member = {name: weight[index] for name, weight in self.average.items()}
                f = model.run(self.x[rows], member, Noise())[0]
                weights = model.tensor(self.folds.weights[rows] * self.folds.held[rows, index])
                loss = -float(model.likelihood.log_likelihood(f, self.y[rows]) @ weights / weights.sum())
            if loss <= self.best_losses[index]:
                self.best_losses[index] = loss
                for name, weight in self.average.items():
                    self.best[name][index] = weight[index]
            losses.append(loss)
        return sum(losses) / len(losses)


def _warm_up(steps: int) -> float:
    return min(_WARM_UP, steps / 5)


def _rates(steps: int) -> list[float]:
    """The learning rate of each step: a short rise, and a straight fall."""
    return [_RATE * min(1, (done + 1) / _warm_up(steps)) * (1 - done / steps) for done in range(steps)]


def _cooled(rates: list[float], done: int, more: int) -> list[float]:
    """The rates so far, and then up to `more` that fall to zero."""
    return rates[:done] + [rate * (1 - index / more) for index, rate in enumerate(rates[done : done + more])]


def _cdf(weights: Tensor) -> Tensor:
    """From each member's weights of M rows to their cumulative shares, [members, M − 1]."""
    sums = weights.cumsum(1)
    return (sums[:, :-1] / sums[:, -1:]).contiguous()


def _oversampled(weights: Tensor, apart: Tensor) -> Tensor:
    """Weights under which a rare group is seen often enough to learn what marks it before training stops."""
    share = float(weights[apart].sum() / weights.sum())
    return torch.where(apart, weights * max(1, _APART_SHARE / share), weights)


def _record(history: History, nll: float, kl: float, held_out_nll: float, began: float) -> None:
    if not math.isfinite(nll + kl):
        raise FloatingPointError("The loss became non-finite. Check the table for extreme values.")
    history.nll.append(nll)
    history.kl.append(kl)
    history.validation_nll.append(held_out_nll)
    history.seconds.append(time.perf_counter() - began)
