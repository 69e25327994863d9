"""Looking forward: how a model of cases does on later rows, and how much it must widen for them."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyrobcnn.data.names import quote
from pyrobcnn.estimators.tables.task import TableTask, Trained, Trial
from pyrobcnn.estimators.tables.widening import Widening, allowing_for
from pyrobcnn.prediction.blocks import held_out_curve
from pyrobcnn.prediction.derived import Derived, Drift
from pyrobcnn.prediction.imputation import Imputer

_LATEST = 1 / 3  # of the rows, that a second model is tested on
_FEWEST_LATER = 10  # rows
_FEWEST_EARLIER = 20
_MOST_SCORED = 3000
_NUM_DRAWS = 10
_EVIDENCE = 2.0  # nats that the later rows must gain from widening
_STRETCHES = 4  # independent ones, that the later rows are worth


class Timeline(NamedTuple):
    """The time of a table of cases.

    Attributes:
        name: Of its column.
        column: Its position among the inputs.
        times: Of the rows, [N]. An empty cell has the median.
    """

    name: str
    column: int
    times: Tensor

    def stretches(self, count: int) -> list[tuple[Tensor, Tensor]]:
        """The positions of the rows before each of the latest stretches of time, and of those within it.

        The stretches hold a third of the rows each at most, and half of them together. The latest is first,
        and one that leaves too few rows on either side is left out.
        """
        distinct, sizes = self.times.unique(return_counts=True)
        later_shares = 1 - sizes.cumsum(0)[:-1] / len(self.times)
        wanted = min(_LATEST, 0.5 / count) * torch.arange(1, count + 1)
        cuts = distinct[(later_shares - wanted[:, None]).abs().argmin(1)].unique()
        found = []
        for start, end in pairwise([*cuts, distinct[-1]]):
            before = (self.times <= start).nonzero()[:, 0]
            within = ((start < self.times) & (self.times <= end)).nonzero()[:, 0]
            if len(before) >= _FEWEST_EARLIER and len(within) >= _FEWEST_LATER:
                found.append((before, within))
        return found[::-1]


def timeline_of(task: TableTask) -> Timeline | None:
    """The named time, or else the column of the latest dates. None if there is none, or it has one value."""
    placed = zip(task.encoder.starts, task.encoder.columns, strict=True)
    found = [
        Timeline(column.name, start, task.x[:, start])
        for start, column in placed
        if (column.kind == "date" if task.time_name is None else column.name == task.time_name)
    ]
    varying = [own for own in found if own.times.max() > own.times.min()]
    return max(varying, key=lambda own: float(own.times.median()), default=None)


def looking_forward(train: Callable[[TableTask], Trained], task: TableTask) -> Trained:
    """Train a model of cases. If they have a time, a second one is tested on the latest, without them.

    Args:
        train: Gives a model and its `derived`.
        task: The table.

    Returns:
        The model, which widens for later rows as far as the second one had to. Its trial is the second's.
    """
    trained = train(task)
    timeline = timeline_of(task)
    if timeline is None or not (stretches := timeline.stretches(1)):
        return trained.on_encoded_rows()

    ((before, later),) = stretches
    earlier = task.of_rows(before)
    second = train(earlier).on_encoded_rows()
    tested = task.of_rows(later[:: 1 + len(later) // _MOST_SCORED])
    second.posterior.imputer = Imputer.of(task.encoder, earlier.x)
    curve = held_out_curve(second.posterior, tested.x, tested.y, _NUM_DRAWS, task.seed)
    cut = float(timeline.times[before].max())
    drift = Drift(timeline.column, cut, span=float(timeline.times.max()) - cut)
    weights = tested.row_weights / tested.row_weights.mean()
    kappa = Widening.of(curve, second.posterior.calibration).added(
        weights, drift.exposure(tested.x), _EVIDENCE
    )
    kappa *= allowing_for(_STRETCHES)

    posterior = _drifting(second, drift, kappa).posterior
    prediction = posterior.predict(tested.x, _NUM_DRAWS, seed=task.seed, progress=False)
    trial = Trial(prediction, tested.y, None, f"with the latest {quote(timeline.name)}")
    if isinstance(trained.held_out, Trial):
        others = trained.held_out.parts or [trained.held_out._replace(kind="from any time")]
        trial = trial._replace(parts=others)
    whole = _drifting(trained, drift._replace(end=float(timeline.times.max())), kappa)
    return replace(whole, held_out=trial)


def _drifting(trained: Trained, drift: Drift, kappa: float) -> Trained:
    derived = cast(Derived, trained.derived)
    added = torch.cat([derived.added, derived.added.new_tensor([kappa])])
    return replace(trained, derived=derived._replace(drift=drift, added=added)).on_encoded_rows()
