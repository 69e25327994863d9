"""Looking forward: how a model of cases does on later rows, and how much it must widen for them."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pyrobcnn.data.names import quote
from pyrobcnn.estimators.tables.task import TableTask, Trained, Trial
from pyrobcnn.estimators.tables.widening import NUM_DRAWS, Widening, allowing_for
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.prediction.derived import Derived, Drift
from pyrobcnn.prediction.imputation import Imputer

_LATEST = 1 / 3  # of the rows, that a second model is tested on
_FEWEST_LATER = 10  # rows
_FEWEST_EARLIER = 20
_MOST_SCORED = 3000
_TREND_ROWS = 200
_EVIDENCE = 2.0  # nats that the later rows must gain from widening
_STRETCHES = 8  # independent ones, that the later rows are worth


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

    @property
    def spread(self) -> float:
        """The length of time that holds the middle nine tenths of the rows."""
        return float(np.diff(np.quantile(self.times.numpy(), [0.05, 0.95]))[0])

    @property
    def end(self) -> float:
        """The last time, but for any far beyond the others. A mistyped year would hide later rows."""
        limit = np.quantile(self.times.numpy(), 0.95) + self.spread
        return float(self.times[self.times <= limit].max())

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
            if len(before) >= _FEWEST_EARLIER and len(within) >= _FEWEST_LATER and start < self.end:
                found.append((before, within))
        return found[::-1]


def timeline_of(task: TableTask) -> Timeline | None:
    """The named time, or else the dates that spread least. None if there are none, or they hardly vary.

    A birth or an expiry lies at all sorts of distances from the event that a row records, so it spreads more.
    """
    found = [
        Timeline(column.name, start, task.x[:, start])
        for start, column in task.encoder.placed
        if (column.kind == "date" if task.time_name is None else column.name == task.time_name)
    ]
    varying = [own for own in found if own.spread > 0]
    return min(varying, key=lambda own: own.spread, default=None)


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
    cut = float(timeline.times[before].max())
    end = timeline.end
    drift = Drift(timeline.column, cut, span=end - cut)
    shares = cast(Derived, second.derived).class_shares
    widening = Widening.of_rows(second.posterior, tested.x, tested.y, shares, task.seed)
    kappa = widening.added(
        tested.row_weights / tested.row_weights.mean(), drift.exposure(tested.x), _EVIDENCE
    )
    drift = drift._replace(kappa=kappa * allowing_for(_STRETCHES))

    prediction = _drifting(second, drift).posterior.predict(
        tested.x, NUM_DRAWS, seed=task.seed, progress=False
    )
    trial = Trial(prediction, tested.y, None, f"with the latest {quote(timeline.name)}")
    if isinstance(trained.held_out, Trial):
        others = trained.held_out.parts or [trained.held_out._replace(kind="from any time")]
        trial = trial._replace(parts=others)
    drift = drift._replace(end=end)
    if shares is None:
        drift = drift._replace(trend=_trend(trained, tested, drift))
    return replace(_drifting(trained, drift), held_out=trial)


def _trend(trained: Trained, task: TableTask, drift: Drift) -> float:
    """How far a regressor's prediction of the median row moves over the last span, over its spread."""
    x = task.x[:: 1 + len(task.x) // _TREND_ROWS]
    times = [drift.end - drift.span, drift.end]
    both = torch.cat([x.index_fill(1, torch.tensor(drift.column), time) for time in times])
    posterior = trained.on_encoded_rows().posterior
    prediction = cast(
        RegressionPrediction, posterior.predict(both, NUM_DRAWS, seed=task.seed, progress=False)
    )
    before, after = prediction.mean.chunk(2)
    moves = (after - before) / prediction.std[len(x) :]
    return float(moves.nan_to_num(0, 0, 0).median(0).values.abs().max())


def _drifting(trained: Trained, drift: Drift) -> Trained:
    return replace(trained, derived=cast(Derived, trained.derived)._replace(drift=drift)).on_encoded_rows()
