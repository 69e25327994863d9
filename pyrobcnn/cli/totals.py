"""`pyrobcnn predict --sum-by`: the totals of groups of rows, from joint draws."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.cli.console import kept_names, say
from pyrobcnn.cli.saved import SavedModel
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.likelihoods.prediction import rounded
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.seeding import derive

_LEAST_DRAWS = 1000  # for the ends of an interval
_HELD_VALUES = 2**26  # of the draws of all the rows, at a time


def total_lines(model: SavedModel, level: float) -> Iterator[Sequence[str | float]]:
    """The header, then a line for each group of rows, in the order in which they first appear."""
    if not isinstance(model.encoder, TableEncoder) or model.encoder.classes:
        raise ValueError("--sum-by adds up numbers, but this model predicts classes. Leave it out.")
    if model.posterior.conformal is not None:
        say("The conformal guarantee is for single rows, so the intervals of totals are the model's own.")
    x, groups, names = _grouped(model)
    prediction = model.posterior.predict(x, model.args.samples, seed=model.args.seed, joint=True)
    prediction.check_finite()
    assert isinstance(prediction, RegressionPrediction)

    num_draws = max(model.args.samples or 0, _LEAST_DRAWS)
    totals = _drawn_totals(model, x, groups, num_draws, noise=True)
    functions = _drawn_totals(model, x, groups, num_draws, noise=False)  # the same ones, without their noise
    ordered = totals.sort(0).values
    tail = round((1 - level) / 2 * (len(ordered) + 1))
    values = {
        "mean": _summed(prediction.mean[None], groups)[0],
        "std": totals.std(0),
        "epistemic_std": torch.minimum(functions.std(0), totals.std(0)),
        "lower": ordered[max(tail, 1) - 1],
        "upper": ordered[-max(tail, 1)],
    }
    num_targets = totals.shape[2]
    columns = {
        name + f"_{target}" * (num_targets > 1): rounded(column[:, target], 12)
        for target in range(num_targets)
        for name, column in values.items()
    }
    if prediction.novelty is not None:
        novelty = prediction.novelty.double()
        columns["novelty"] = rounded(
            novelty.new_zeros(len(names)).scatter_reduce(0, groups, novelty, "amax"), 5
        )
    yield [*columns, *kept_names(model.keep, list(columns))]
    for numbers, cells in zip(zip(*columns.values(), strict=True), names, strict=True):
        yield [*numbers, *cells]


def _grouped(model: SavedModel) -> tuple[Tensor, Tensor, list[tuple[str, ...]]]:
    """All the encoded rows, [N, Q], the group of each, [N], and the cells that name each group."""
    parts = []
    codes: dict[tuple[str, ...], int] = {}
    groups = []
    for x, _, _, kept in model.table(labelled=False):
        parts.append(x)
        for row in range(len(x)):
            groups.append(codes.setdefault(tuple(cells[row].strip() for cells in kept), len(codes)))
    return torch.cat(parts), torch.tensor(groups), [*codes]


def _drawn_totals(model: SavedModel, x: Tensor, groups: Tensor, count: int, *, noise: bool) -> Tensor:
    """[count, groups, D]."""
    parts = []
    for some in rows.slices(count, max(1, _HELD_VALUES // len(x))):
        seed = derive(model.args.seed, "totals", some.start)
        parts.append(
            _summed(model.posterior.sample(x, some.stop - some.start, noise=noise, seed=seed), groups)
        )
    return torch.cat(parts)


def _summed(values: Tensor, groups: Tensor) -> Tensor:
    """From [T, N, D] to [T, groups, D]."""
    shape = (len(values), int(groups.max()) + 1, values.shape[2])
    return torch.zeros(shape, dtype=torch.float64).index_add_(1, groups, values.double())
