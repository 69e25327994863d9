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
_WARM_UP = 30  # steps over which the rate rises
_APART_SHARE = 0.1  # of the rows drawn in the warm-up, that come from a group of far targets
_FASTER = 4
_LEAST_GAIN = 0.0015  # nats a row that count as an improvement
_AVERAGING = 0.02  # the share of the running average that each step replaces
_MOST_NUMERIC = 200  # columns, beyond which their steps would cost more than the rest of the network
_MOST_HELD = 1000  # rows of a fold that are scored in training


def train(task: TableTask, folds: Folds, head: Head) -> Candidate:
    """Train one dropout network for each fold, on the other folds.

    Args:
        task: Gives the seed, the device and the networks' settings.
        folds: The rows, and which fold holds out each.
        head: The likelihood and the units, made from the same rows.

    Returns:
        The mixture of the networks, and each one alone.
    """
    units = _with_robust_inputs(head.units, folds.x)
    inputs = units.inputs(folds.x)
    with seeded(task.seed, torch.device("cpu")):
        guide = _new_guide(task, folds, inputs, head)
    model = guide.model
    device = resolve_device(task.device)
    model.to(device)
    guide.to(device)

    x = model.tensor(inputs)
    y = model.tensor(head.targets(folds.y))
    with torch.enable_grad():
        history = _Training(guide, folds, x, y, head.apart).run(task)

    # In float64, a row's prediction does not depend on its batch.
    model.double()
    guide.double()
    whole = Posterior(model, guide).detached()
    whole.units = units
    whole.history = history
    return Candidate(whole, [_member(guide, index, units) for index in range(guide.members)])


class _Training:
    def __init__(self, guide: MembersGuide, folds: Folds, x: Tensor, y: Tensor, apart: Tensor | None) -> None:
        self.guide = guide
        self.folds = folds
        self.x = x
        self.y = y
        self.shares = guide.model.tensor((1 - folds.held) / (1 - 1 / guide.members))
        self.held = [folds.held_out(fold, _MOST_HELD) for fold in range(guide.members)]
        self.cdf = _cdf(folds.weights)  # rows are drawn by weight
        self.warm_up_cdf = self.cdf if apart is None else _cdf(_oversampled(folds.weights, apart))
        self.average = {name: weight.detach().clone() for name, weight in guide.mean_weights().items()}
        self.steps = MemberSteps(guide)
        self.optimizer = self._optimizer()
        self.best = copy.deepcopy(self.average)
        self.best_losses = [math.inf] * guide.members

    def run(self, task: TableTask) -> History:
        """Rounds of steps at a falling rate, until the folds have not improved for a third of them."""
        steps, batch_size = self._length(task.epochs)
        round_length = min(max(steps // 30, 15), 50)
        history = History()
        began = time.perf_counter()
        improved_at = 0
        lowest = math.inf
        with progress_bar("fit", steps, shown=task.progress) as bar:
            for first in range(0, steps, round_length):
                last = min(first + round_length, steps)
                numbers = range(first + 1, last + 1)
                with seeded(derive(task.seed, first), self.x.device):
                    nll = sum(self._step(number, steps, batch_size) for number in numbers) / len(numbers)
                    _record(history, float(nll) / self.guide.members, self._kl(), self._judge(), began)
                bar.update(len(numbers))

                loss = sum(self.best_losses) / self.guide.members
                if loss < lowest - _LEAST_GAIN:
                    improved_at = last
                    lowest = loss
                patience = max(150, last / 3)
                if last - improved_at > patience and math.isfinite(lowest):
                    bar.total = bar.n
                    break
        for name, weight in self.guide.mean_weights().items():
            weight.detach().copy_(self.best[name])
        return history

    def _length(self, epochs: int | None) -> tuple[int, int]:
        """The most steps to take, and the batch size."""
        rows = min(self.folds.size, 50 * len(self.x))
        batch_size = 64 if rows < 128 else 128 if rows < 8000 else 256
        if epochs is not None:
            return epochs * math.ceil(rows / batch_size), batch_size
        steps = round(_LENGTH * math.sqrt(rows))
        return min(max(steps, 300), 20_000), batch_size

    def _optimizer(self) -> torch.optim.Optimizer:
        """The inputs' scales and the likelihood's parameters have further to go, so they learn faster."""
        alike: dict[tuple[int, float], list[Tensor]] = {}  # by the factor on the rate, and the decay
        alike[_FASTER, 0.0] = list(self.guide.model.likelihood.parameters())
        for name, weight in self.steps.weights.items():
            factor = _FASTER if name == "scale" else 1
            alike.setdefault((factor, self.steps.decay(name)), []).append(weight)
        groups = [
            {"params": own, "factor": factor, "weight_decay": decay} for (factor, decay), own in alike.items()
        ]
        return torch.optim.Adam(groups, _RATE, (0.9, 0.95), fused=True)

    def _step(self, number: int, steps: int, batch_size: int) -> Tensor:
        warm_up = min(_WARM_UP, steps / 5)
        rate = _RATE * min(1, number / warm_up) * (1 - (number - 1) / steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        cdf = self.warm_up_cdf if number <= warm_up else self.cdf
        rows = torch.searchsorted(cdf, torch.rand(batch_size, dtype=torch.float64)).to(self.x.device)

        self.optimizer.zero_grad()
        nll = self.steps.backward(self.x[rows], self.y[rows], self.shares[rows])
        self.optimizer.step()

        replaced = min(1, max(_AVERAGING, 8 / number))
        for name, weight in self.steps.weights.items():
            self.average[name].lerp_(weight.detach(), replaced)
        return nll

    @torch.no_grad()
    def _kl(self) -> float:
        """The KL term of one member, divided by the number of rows."""
        with self.guide.together():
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


def _cdf(weights: Tensor) -> Tensor:
    return weights.cumsum(0)[:-1] / weights.sum()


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


def _with_robust_inputs(units: Units, x: Tensor) -> Units:
    """The median and the interquartile range, or for a column of two values its mean and their distance."""
    ordered = x.sort(0).values
    lower, median, upper = (ordered[round(share * (len(x) - 1))] for share in (0.25, 0.5, 0.75))
    extent = ordered[-1] - ordered[0]
    is_flag = _num_values(ordered) <= 2
    scale = torch.where(upper > lower, (upper - lower) / 1.35, units.x_scale)
    scale = torch.where(is_flag & (extent > 0), extent, scale)
    return replace(units, x_mean=torch.where(is_flag, units.x_mean, median), x_scale=scale)


def _num_values(ordered: Tensor) -> Tensor:
    return 1 + (ordered.diff(dim=0) > 0).sum(0)


def _new_guide(task: TableTask, folds: Folds, x: Tensor, head: Head) -> MembersGuide:
    numeric = (_num_values(x.sort(0).values) > 2).nonzero()[:, 0].tolist()
    if len(numeric) > _MOST_NUMERIC:
        numeric = []
    widths = WIDTHS if task.widths is None else task.widths
    nets = [TableNet(x.shape[1], len(head.start), numeric=numeric, widths=widths) for _ in folds.held.T]
    thinned = x[:: 1 + len(x) // 20_000]
    for net in nets:
        net.start(thinned, head.start)

    model = TableModel(nets[0], head.likelihood, prior_scale=_PRIOR_SCALE)
    model.count_rows(folds.size)
    rate = _DROP_PROB if task.drop_prob is None else task.drop_prob
    drop_probs = {f"hidden.{index}": rate for index in range(len(widths))}
    guide = MembersGuide(model, drop_probs, members=len(nets))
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
