"""Each raw column's share in a row's prediction: its Shapley value, against a background of typical rows.

A walk turns a background row into the row to explain, one raw column at a time, and credits each column with
the change that it makes. A share is the mean credit over K background rows. Each is walked in a random order
and in its reverse, which is exact where columns interact at most in pairs.

N counts the rows, C the raw columns, Q their encoded inputs, and D a row's targets or the classes.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.data.images import ImageEncoder
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.prediction.imputation import NUM_IMPUTATIONS, Imputer
from pyrobcnn.prediction.inputs import Loadable
from pyrobcnn.prediction.novelty import Familiar
from pyrobcnn.prediction.raw import Raw
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import Stream, derive

_K = NUM_IMPUTATIONS  # so that each background row meets one imputation of a row's empty cells
_DRAWS_A_WALK = 5  # of the function. Each background row has its own, so a share rests on K times as many
_CANDIDATES_A_ROW = 16  # of the user's background, for each row that is kept
_HELD_VALUES = 2**22  # of the rows along the walks, at a time


@dataclass(frozen=True)
class Explanation:
    """Why N rows got their predictions. All of it is in float64, on the CPU.

    `base + shares.sum(1)` is the prediction's `mean`, or its `probs`. In the same way `width_base` and
    `width_shares` add up to its `std`, or to its `entropy` as [N, 1].

    Attributes:
        prediction: What is explained.
        columns: The names of the C raw columns that the model reads.
        shares: Each column's share in the prediction, [N, C, D].
        base: The mean prediction of the background rows, [D].
        width_shares: Each column's share in the uncertainty, [N, C, D], or for classes [N, C, 1].
        width_base: The mean uncertainty of the background rows, [D], or for classes [1].
    """

    prediction: ClassPrediction | RegressionPrediction
    columns: list[str]
    shares: Tensor
    base: Tensor
    width_shares: Tensor
    width_base: Tensor

    def by_target(self) -> dict[str, tuple[Tensor, Tensor]]:
        """What a table of explanations shows: the shares, [N, C], and the base, [N], of each target.

        A classifier has one: the probability of the second of two classes or, of more, that of each row's
        likeliest. The keys are the suffixes that tell several targets' columns apart.
        """
        count, _, num_outputs = self.shares.shape
        if isinstance(self.prediction, ClassPrediction):
            shown = torch.ones(count, dtype=torch.long) if num_outputs == 2 else self.prediction.labels.cpu()
            return {"": (self.shares[torch.arange(count), :, shown], self.base[shown])}
        return {
            f"_{target}" * (num_outputs > 1): (self.shares[..., target], self.base[target].repeat(count))
            for target in range(num_outputs)
        }


class Explainable(Protocol):
    """A posterior or an ensemble."""

    encoder: TableEncoder | ImageEncoder | None
    imputer: Imputer | None
    familiar: Familiar | None

    def encoded(self, x: Raw) -> Inputs | Loadable:
        """`x` as the model takes it."""

    def predict(
        self, x: Tensor, num_samples: int | None, *, seed: int | None, joint: bool, progress: bool
    ) -> ClassPrediction | RegressionPrediction:
        """The predictive distribution of encoded rows."""


class Explainer:
    """Explains the predictions of one model of a table. A row's shares do not depend on the other rows.

    Args:
        predictor: The model. One of images or of series is refused.
        background: Rows to measure from, of which K stand for all. By default they are drawn
            from the imputer's copula, since a saved model holds no training rows.
    """

    def __init__(self, predictor: Explainable, background: Raw | None = None) -> None:
        encoder = _table_encoder(predictor)
        self._imputer = predictor.imputer
        self._model = copy.copy(predictor)  # for complete rows, whose novelty is of no interest
        self._model.imputer = None
        self._model.familiar = None

        # The members of an ensemble may each encode the same column.
        positions: dict[str, int] = {}
        owners = [positions.setdefault(column.name, len(positions)) for column in encoder.columns]
        widths = [column.width for column in encoder.columns]
        self._columns = [*positions]
        self._owners = torch.tensor(owners).repeat_interleave(torch.tensor(widths))  # of each input, [Q]

        with Stream(derive(0, "explanation")):
            self._ranks = torch.rand(_K, len(positions)).argsort(1)  # each column's turn in each walk
            starts = self._drawn(encoder) if background is None else self._chosen(background)
        self._background = starts.roll(1, 0)  # away from the imputation that has the same noise
        self._base = self._outputs(starts, None, 0).mean(0)

    def explain(
        self, x: Raw, prediction: ClassPrediction | RegressionPrediction, *, progress: bool = True
    ) -> Explanation:
        """Share out a prediction among the raw columns.

        Args:
            x: N rows.
            prediction: The model's prediction of them.
            progress: Show a bar if the work takes more than a few seconds.
        """
        table = _table(self._model, x).double().cpu()
        centre, width = _centre_and_width(prediction)
        num_centres = centre.shape[1]
        gaps = torch.cat([centre, width], 1) - self._base
        rows_at_once = _HELD_VALUES // (max(2 * len(self._columns), _K) * table.shape[1])
        with progress_bar("explain", len(table), shown=progress, unit="row", brief=True) as bar:
            parts = [
                self._shares(table[some], gaps[some], num_centres, bar.update)
                for some in rows.slices(len(table), max(1, rows_at_once))
            ]
        shares, width_shares = torch.cat(parts).tensor_split([num_centres], 2)
        base, width_base = self._base.tensor_split([num_centres])
        return Explanation(prediction, [*self._columns], shares, base, width_shares, width_base)

    def _shares(
        self, x: Tensor, gaps: Tensor, num_centres: int, advance: Callable[[float], object]
    ) -> Tensor:
        """Shares, [N, C, O], that add up to the `gaps`, [N, O], between each output and its base."""
        versions = self._versions(x)
        has_empty_cells = bool((versions != versions[0]).any())
        total = x.new_zeros(len(x), len(self._columns), gaps.shape[1])
        squares = torch.zeros_like(total)
        spreads = torch.zeros_like(total[..., :1])
        for index, version in enumerate(versions):
            credits = self._credits(version, self._background[index, None], index)
            total += credits
            squares += credits.square()
            if has_empty_cells:  # a walk between two imputations shows how much each empty cell leaves open
                changes = self._credits(version, versions[index - 1], index)
                spreads += changes[..., :num_centres].square().sum(2, keepdim=True)
            advance(len(x) / _K)
        shares = total / _K

        # The prediction has other draws than the walks. What that leaves over goes to the columns that move
        # the output, so that one which the model ignores gets none.
        weights = squares.sqrt()

        # But the width also holds the spread between a row's imputations, which is the empty cells' doing.
        has_spread = spreads.sum(1, keepdim=True) > 0
        weights[..., num_centres:] = torch.where(has_spread, spreads, weights[..., num_centres:])

        weights = weights.masked_fill(weights.sum(1, keepdim=True) == 0, 1)
        left_over = gaps - shares.sum(1)
        return shares + left_over[:, None] * (weights / weights.sum(1, keepdim=True))

    def _credits(self, x: Tensor, starts: Tensor, index: int) -> Tensor:
        """What each column changes, [N, C, O], on that pair of walks from `starts`, [N or 1, Q], to `x`."""
        ranks = self._ranks[index]
        has_turned = ranks[self._owners] < torch.arange(len(ranks) + 1)[:, None]  # at each step, [C + 1, Q]
        there = torch.where(has_turned, x[:, None], starts[:, None])
        back = torch.where(has_turned, starts[:, None], x[:, None])
        visited = torch.stack([there, back], 1).flatten(0, 2)

        is_new = torch.ones(len(visited), dtype=torch.bool)  # a step between equal cells needs no prediction
        is_new[1:] = (visited[1:] != visited[:-1]).any(1)
        outputs = self._outputs(visited[is_new], _DRAWS_A_WALK, derive(0, "walk", index))
        outputs = outputs[is_new.cumsum(0) - 1].view(len(x), 2, len(ranks) + 1, -1)
        gained, lost = outputs.diff(dim=2).unbind(1)
        return (gained - lost)[:, ranks] / 2

    def _outputs(self, x: Tensor, num_samples: int | None, seed: int) -> Tensor:
        """The O numbers that are explained, [N, O]: first the mean or probabilities, and then the width."""
        prediction = self._model.predict(x, num_samples, seed=seed, joint=True, progress=False)
        prediction.check_finite()
        return torch.cat(_centre_and_width(prediction), 1)

    def _versions(self, x: Tensor) -> Tensor:
        """The imputations, [K, N, Q], over which the prediction of `x` is averaged."""
        if self._imputer is None:
            return x.expand(_K, -1, -1)
        return self._imputer.imputations(x).view(_K, len(x), -1)

    def _drawn(self, encoder: TableEncoder) -> Tensor:
        """K rows like the training ones. A column that the copula lacks keeps the encoder's example."""
        example = torch.from_numpy(encoder.example())
        return example.expand(_K, -1) if self._imputer is None else self._imputer.typical_rows(example)

    def _chosen(self, given: Raw) -> Tensor:
        """K of the user's rows, completed. Their predictions are evenly spread, to steady the base."""
        background = _table(self._model, given)
        if not len(background) or background.shape[1:] != self._owners.shape:
            raise ValueError("background must be one or more rows with the same columns as those to explain.")
        turns = torch.arange(_CANDIDATES_A_ROW * _K) % len(background)
        drawn = background.cpu()[torch.randperm(len(background))[turns]].double()
        candidates = torch.cat([self._versions(some).diagonal().T for some in drawn.split(_K)])
        order = self._outputs(candidates, _DRAWS_A_WALK, 0)[:, 0].argsort(stable=True)
        return candidates[order[_CANDIDATES_A_ROW // 2 :: _CANDIDATES_A_ROW]]


def explain(
    predictor: Explainable,
    x: Raw,
    num_samples: int | None,
    background: Raw | None,
    seed: int | None,
    progress: bool,
) -> Explanation:
    """Predict some rows and explain them. The arguments are those of `Predictor.explain`."""
    explainer = Explainer(predictor, background)
    table = _table(predictor, x)
    prediction = predictor.predict(table, num_samples, seed=seed, joint=True, progress=progress)
    return explainer.explain(table, prediction, progress=progress)


def _table(predictor: Explainable, x: Raw) -> Tensor:
    encoded = predictor.encoded(x)
    if not isinstance(encoded, Tensor):
        raise ValueError("explain takes a DataFrame, a file or one array, and no Dataset. Pass it the rows.")
    return encoded


def _table_encoder(predictor: Explainable) -> TableEncoder:
    """The encoder of a model that can be explained. For any other, raise an error that says why not."""
    if predictor.encoder is None:
        raise ValueError(
            "This model has no encoder, so it does not know its columns and cannot be explained by them. "
            "Train it with BayesianRegressor, BayesianClassifier or `pyrobcnn fit`."
        )
    if not isinstance(predictor.encoder, TableEncoder):
        raise ValueError("A model of images cannot be explained: shares are for the columns of a table.")
    if _forecasts(predictor):
        raise ValueError(
            "A model of series cannot be explained by its columns, since a forecast rests on the series' own "
            "past. The summary from fitting it names the trend and seasons that it found."
        )
    return predictor.encoder


def _forecasts(predictor: object) -> bool:
    is_series = isinstance(getattr(predictor, "model", None), SeriesGP)
    return is_series or any(map(_forecasts, getattr(predictor, "members", ())))


def _centre_and_width(prediction: ClassPrediction | RegressionPrediction) -> list[Tensor]:
    if isinstance(prediction, ClassPrediction):
        parts = [prediction.probs, prediction.entropy[:, None]]
    else:
        parts = [prediction.mean, prediction.std]
    return [part.detach().double().cpu() for part in parts]
