"""One dropout network for each fold of a table."""

from dataclasses import replace

import torch
from torch import Tensor

from pyrobcnn.devices import resolve_device
from pyrobcnn.estimators.tables.candidate import Candidate
from pyrobcnn.estimators.tables.design import Design
from pyrobcnn.estimators.tables.heads import Head
from pyrobcnn.estimators.tables.task import TableTask
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.models.table import TableModel, TableNet
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.units import Units
from pyrobcnn.seeding import Stream
from pyrobcnn.training.folds import Folds
from pyrobcnn.training.members import MembersRun

_WIDTHS = (128, 128)
_DROP_PROB = 0.05
_PRIOR_SCALE = 3.0
_CLASS_PRIOR_SCALE = 0.7  # a label tells less than a number, and is sooner overfitted
_MOST_NUMERIC = 200  # columns, beyond which their steps would cost more than the rest of the network


def train(task: TableTask, folds: Folds, design: Design, head: Head) -> Candidate:
    """Train one dropout network for each fold, on the other folds.

    Args:
        task: Gives the seed, the device and the networks' settings.
        folds: The rows, and which fold holds out each.
        design: Gives those rows' inputs.
        head: The likelihood and the units, made from the same rows.

    Returns:
        The mixture of the networks, and each one alone.
    """
    inputs = design.in_order(task.seed)
    units = _with_robust_inputs(head.units, inputs, design.num_embedded)
    with Stream(task.seed):
        guide = _new_guide(task, folds, design, units.inputs(inputs), head)
    model = guide.model
    device = resolve_device(task.device)
    model.to(device)
    guide.to(device)

    x = model.tensor(units.inputs(design.out_of_fold(folds.held.argmax(1))))
    y = model.tensor(head.targets(folds.y))

    def shown(seed: int) -> Tensor:
        return model.tensor(units.inputs(design.in_order(seed))) if design.codes else x

    run = MembersRun(guide, folds, shown, x, y, head.apart)
    with torch.enable_grad():
        history = run.train(task.epochs, task.seed, task.progress)
        if design.num_embedded:
            run.embed_held_out(model.tensor(units.inputs(design.cross_fitted(task.seed))))

    # In float64, a row's prediction does not depend on its batch.
    model.double()
    guide.double()
    whole = Posterior(model, guide).detached()
    whole.units = units
    whole.history = history
    return Candidate(whole, [_member(guide, index, units) for index in range(guide.members)])


def _with_robust_inputs(units: Units, x: Tensor, num_embedded: int) -> Units:
    """The median and the interquartile range, or for a column of two values its mean and their distance."""
    ordered = x.sort(0).values
    lower, median, upper = (ordered[round(share * (len(x) - 1))] for share in (0.25, 0.5, 0.75))
    extent = ordered[-1] - ordered[0]
    is_flag = _num_values(ordered) <= 2
    scale = torch.where(upper > lower, (upper - lower) / 1.35, units.x_scale)
    scale = torch.where(is_flag & (extent > 0), extent, scale)
    centre = torch.where(is_flag, units.x_mean, median)
    is_slot = torch.arange(x.shape[1]) >= x.shape[1] - num_embedded
    return replace(units, x_mean=centre.masked_fill(is_slot, 0), x_scale=scale.masked_fill(is_slot, 1))


def _num_values(ordered: Tensor) -> Tensor:
    return 1 + (ordered.diff(dim=0) > 0).sum(0)


def _new_guide(task: TableTask, folds: Folds, design: Design, x: Tensor, head: Head) -> MembersGuide:
    standardised = x[:, : x.shape[1] - design.num_embedded]
    numeric = (_num_values(standardised.sort(0).values) > 2).nonzero()[:, 0].tolist()
    if len(numeric) > _MOST_NUMERIC:
        numeric = []
    widths = _WIDTHS if task.widths is None else task.widths
    embedded = {"num_embedded": design.num_embedded, "num_slots": design.num_slots}
    nets = [
        TableNet(x.shape[1], len(head.start), numeric=numeric, widths=widths, **embedded)
        for _ in folds.held.T
    ]
    thinned = x[:: 1 + len(x) // 20_000]
    for net in nets:
        net.start(thinned, head.start)

    prior_scale = _PRIOR_SCALE if task.num_classes is None else _CLASS_PRIOR_SCALE
    model = TableModel(nets[0], head.likelihood, prior_scale=prior_scale)
    model.count_rows(folds.size)
    rate = _DROP_PROB if task.drop_prob is None else task.drop_prob
    drop_probs = {f"hidden.{index}": rate for index in range(len(widths))}
    guide = MembersGuide(model, drop_probs, members=len(nets), balanced=True)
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
