"""One network for each fold, trained side by side.

Each keeps the average of its weights that did best on its fold.
"""

import copy
import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from pyrobcnn.devices import resolve_device
from pyrobcnn.estimators.candidate import Candidate
from pyrobcnn.estimators.folds import Folds
from pyrobcnn.estimators.heads import Head
from pyrobcnn.estimators.member_steps import MemberSteps
from pyrobcnn.estimators.task import TableTask
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.inference.elbo import elbo_terms
from pyrobcnn.inference.history import History
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.inference.units import Units
from pyrobcnn.models.table import TableModel, TableNet
from pyrobcnn.passes.noise import Noise
from pyrobcnn.progress import progress_bar
from pyrobcnn.seeding import derive, seeded

WIDTHS = (128, 128)
_DROP_PROB = 0.05
_PRIOR_SCALE = 3.0
_LENGTH = 30  # steps at most, over the square root of the number of rows
_RATE = 0.015
_FASTER = 4
_LEAST_GAIN = 0.0015  # nats a row that count as an improvement
_AVERAGING = 0.02  # the share of the running average that each step replaces
_MOST_NUMERIC = 200  # columns, beyond which their steps would cost more than the rest of the network
_MOST_HELD = 1000  # rows of a fold that are scored in training


def train(task: TableTask, folds: Folds, head: Head) -> Candidate:
    units, device = _with_robust_inputs(head.units, folds.x), resolve_device(task.device)
    with seeded(task.seed, torch.device("cpu")):
        guide = _new_guide(task, folds, units.inputs(folds.x), head)
    guide.model.to(device), guide.to(device)
    x, y = (guide.model.tensor(values) for values in (units.inputs(folds.x), head.targets(folds.y)))
    with torch.enable_grad():
        history = _Training(guide, folds, x, y).run(task)
    guide.model.double(), guide.double()  # so that a row's prediction does not depend on its batch
    whole = Posterior(guide.model, guide).detached()
    whole.units, whole.history = units, history
    return Candidate(whole, [_member(guide, index, units) for index in range(guide.members)])


class _Training:
    def __init__(self, guide: MembersGuide, folds: Folds, x: Tensor, y: Tensor) -> None:
        self.guide, self.folds, self.x, self.y = guide, folds, x, y
        self.shares = guide.model.tensor((1 - folds.held) / (1 - 1 / guide.members))
        self.held = [folds.held_out(fold, _MOST_HELD) for fold in range(guide.members)]
        self.cumulative = folds.weights.cumsum(0)[:-1] / folds.weights.sum()  # rows are drawn by weight
        self.average = {name: weight.detach().clone() for name, weight in guide.mean_weights().items()}
        self.steps = MemberSteps(guide)
        self.optimizer = self._optimizer()
        self.best, self.best_losses = copy.deepcopy(self.average), [math.inf] * guide.members

    def run(self, task: TableTask) -> History:
        """Rounds of steps at a falling rate, until the folds have not improved for a third of them."""
        rows = min(self.folds.size, 50 * len(self.x))
        batch_size = 64 if rows < 128 else 128 if rows < 8000 else 256
        steps = min(max(round(_LENGTH * math.sqrt(rows)), 300), 20_000)
        steps = steps if task.epochs is None else task.epochs * math.ceil(rows / batch_size)
        history, began = History(), time.perf_counter()
        length, improved_at, lowest = min(max(steps // 30, 15), 50), 0, math.inf
        with progress_bar("fit", steps, shown=task.progress) as bar:
            for first in range(0, steps, length):
                numbers = range(first + 1, min(first + length, steps) + 1)
                with seeded(derive(task.seed, first), self.x.device):
                    nll = sum(self._step(number, steps, batch_size) for number in numbers) / len(numbers)
                    _record(history, float(nll) / self.guide.members, self._kl(), self._judge(), began)
                bar.update(len(numbers))
                if (loss := sum(self.best_losses) / self.guide.members) < lowest - _LEAST_GAIN:
                    improved_at, lowest = numbers[-1], loss
                if numbers[-1] - improved_at > max(150, numbers[-1] / 3) and math.isfinite(lowest):
                    bar.total = bar.n
                    break
        for name, weight in self.guide.mean_weights().items():
            weight.detach().copy_(self.best[name])
        return history

    def _optimizer(self) -> torch.optim.Optimizer:
        """The inputs' scales and the likelihood's parameters have further to go, so they learn faster."""
        alike: dict[tuple[int, float], list[Tensor]] = {
            (_FASTER, 0.0): list(self.guide.model.likelihood.parameters())
        }
        for name, weight in self.steps.weights.items():
            alike.setdefault((_FASTER if name == "scale" else 1, self.steps.decay(name)), []).append(weight)
        groups = [
            {"params": own, "factor": factor, "weight_decay": decay} for (factor, decay), own in alike.items()
        ]
        return torch.optim.Adam(groups, _RATE, (0.9, 0.95), fused=True)

    def _step(self, number: int, steps: int, batch_size: int) -> Tensor:
        rate = _RATE * min(1, number / min(30, steps / 5)) * (1 - (number - 1) / steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        rows = torch.searchsorted(self.cumulative, torch.rand(batch_size, dtype=torch.float64)).to(
            self.x.device
        )
        self.optimizer.zero_grad()
        nll = self.steps.backward(self.x[rows], self.y[rows], self.shares[rows])
        self.optimizer.step()
        for name, weight in self.steps.weights.items():
            self.average[name].lerp_(weight.detach(), min(1, max(_AVERAGING, 8 / number)))
        return nll

    @torch.no_grad()
    def _kl(self) -> float:
        """Of a member, for each row."""
        with self.guide.together():
            kl = elbo_terms(self.guide.model, self.guide, self.x[:1], self.y[:1])[1]
        return float(kl) / self.guide.members / self.folds.size

    @torch.no_grad()
    def _judge(self) -> float:
        """Score each member's average on its fold, and keep it if it is the best so far."""
        model, losses = self.guide.model, []
        for index, rows in enumerate(self.held):
            loss = 0.0  # with nothing held out, the latest is the best
            if len(rows):
                f = model.run(self.x[rows], {name: w[index] for name, w in self.average.items()}, Noise())[0]
                weights = model.tensor(self.folds.weights[rows] * self.folds.held[rows, index])
                loss = -float(model.likelihood.log_likelihood(f, self.y[rows]) @ weights / weights.sum())
            if loss <= self.best_losses[index]:
                self.best_losses[index] = loss
                for name, weight in self.average.items():
                    self.best[name][index] = weight[index]
            losses.append(loss)
        return sum(losses) / len(losses)


def _record(history: History, nll: float, kl: float, held_out_nll: float, began: float) -> None:
    if not math.isfinite(nll + kl):
        raise FloatingPointError("The loss became non-finite. Check the table for extreme values.")
    history.nll.append(nll)
    history.kl.append(kl)
    history.validation_nll.append(held_out_nll)
    history.seconds.append(time.perf_counter() - began)


def _with_robust_inputs(units: Units, x: Tensor) -> Units:
    """The median and the interquartile range, or for a column of two values its mean and their distance."""
    ordered = x.sort(0).values
    lower, median, upper = (ordered[round(share * (len(x) - 1))] for share in (0.25, 0.5, 0.75))
    is_flag, extent = _num_values(ordered) <= 2, ordered[-1] - ordered[0]
    scale = torch.where(upper > lower, (upper - lower) / 1.35, units.x_scale)
    scale = torch.where(is_flag & (extent > 0), extent, scale)
    return replace(units, x_mean=torch.where(is_flag, units.x_mean, median), x_scale=scale)


def _num_values(ordered: Tensor) -> Tensor:
    return 1 + (ordered.diff(dim=0) > 0).sum(0)


def _new_guide(task: TableTask, folds: Folds, x: Tensor, head: Head) -> MembersGuide:
    numeric = (_num_values(x.sort(0).values) > 2).nonzero()[:, 0].tolist()
    numeric, widths = (
        numeric * (len(numeric) <= _MOST_NUMERIC),
        WIDTHS if task.widths is None else task.widths,
    )
    nets = [TableNet(x.shape[1], len(head.start), numeric=numeric, widths=widths) for _ in folds.held.T]
    for net in nets:
        net.start(x[:: 1 + len(x) // 20_000], head.start)
    model = TableModel(nets[0], head.likelihood, prior_scale=_PRIOR_SCALE)
    model.count_rows(folds.size)
    rate = _DROP_PROB if task.drop_prob is None else task.drop_prob
    guide = MembersGuide(model, {f"hidden.{index}": rate for index in range(len(widths))}, members=len(nets))
    for name, stacked in guide.mean_weights().items():
        stacked.detach().copy_(torch.stack([net.get_parameter(name).detach() for net in nets]))
    return guide


def _member(guide: MembersGuide, index: int, units: Units) -> Posterior:
    alone = BernoulliGuide(guide.model, guide.start_probs)
    for name, weight in alone.mean_weights().items():
        weight.detach().copy_(guide.member(index)[name].detach())
    posterior = Posterior(guide.model, alone)
    posterior.units = units
    return posterior
