"""The inputs that a table's models train on.

A level's effect is estimated from targets. So a row must never be shown an effect that its own target went
into, or the model would trust effects far too much. N counts the rows, and F the model's inputs.
"""

from collections.abc import Iterable
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.data.tables.columns import Category, Level
from pyrobcnn.estimators.tables import targets
from pyrobcnn.prediction.derived import Calendar, Categories, Derived, Effects, level_inputs
from pyrobcnn.seeding import Stream, derive
from pyrobcnn.training.random_effects import RandomEffects

_MOST_CLASSES = 8  # on which a level has an effect of its own
_BLOCKS = (0.06, 0.25, 0.5, 0.7, 0.85)  # the shares of the rows at which each further block starts
_HIDDEN = 0.05  # of the rows, in which a column's level is shown as new
_UNEMBEDDED = 0.15  # and in which it has no embedding
_CROSS_FOLDS = 10
_LEAST_EMBEDDED = 10  # rows of a level, for it to get an embedding
_MOST_EMBEDDED = 2000  # levels in all
_LEAST_YEARS = 2  # before the time of year can be told from a trend


class Design:
    """Works out a table's `Derived`, and gives its rows as a model should see them.

    Args:
        encoder: What made `x`.
        x: The encoded rows, [N, Q].
        y: Their targets, [N, D], or labels, [N].
        weights: Of the rows, [N].
        embeds: Whether the model has embeddings for the commoner levels.
        dates: Whether it gets the parts of dates.

    Attributes:
        derived: From all the rows, for new ones. No cause of doubt adds anything yet.
    """

    def __init__(
        self, encoder: TableEncoder, x: Tensor, y: Tensor, weights: Tensor, *, embeds: bool, dates: bool
    ) -> None:
        self.x = x
        self.y = y
        self.weights = weights
        sizes = {
            start: len(column.levels) + 1 for start, column in encoder.placed if isinstance(column, Level)
        }
        categories = _categories(encoder, x)
        calendars = [
            _calendar(x, start) for start, column in encoder.placed if dates and column.kind == "date"
        ]
        self.derived = Derived(
            plain=torch.tensor([at for at in range(x.shape[1]) if at not in sizes], dtype=torch.long),
            categories=categories,
            calendars=calendars,
            effects=[],
            embeds=embeds,
            drift=None,
            class_shares=None if y.is_floating_point() else _shares(y, weights, len(encoder.classes)),
            added=x.new_zeros(categories.bounds.shape[1] + len(sizes)),
        )
        self.plain = self.derived.without_levels(x, categories.are_new(x))
        self.codes = [x[:, start].long() for start in sizes]
        if not sizes:
            return
        self.mixed = RandomEffects(self.plain, self.codes, [*sizes.values()], additive(y, weights), weights)
        solved = self.mixed.solve(weights)
        slots = _slots([counts for _, counts in solved])
        effects = [
            Effects(start, means.float(), counts.float(), own, ratio)
            for start, (means, counts), own, ratio in zip(
                sizes, solved, slots, self.mixed.ratios, strict=True
            )
        ]
        self.derived = self.derived._replace(effects=effects)

    @property
    def num_embedded(self) -> int:
        """How many of the last inputs are slots."""
        return len(self.codes) * self.derived.embeds

    @property
    def num_slots(self) -> int:
        """How many embeddings the slots choose from."""
        return 1 + max((int(own.slots.max()) for own in self.derived.effects), default=-1)

    def is_about_evidence(self) -> Tensor:
        """Which inputs, [F], only count or number the levels. A straight line in them fails at a new one."""
        of_levels = [[False] * own.means.shape[1] + [True, True] for own in self.derived.effects]
        flags = [False] * self.plain.shape[1] + [*chain(*of_levels)] + [True] * self.num_embedded
        return torch.tensor(flags)

    def in_order(self, seed: int) -> Tensor:
        """For training, [N, F]: the rows come in random blocks, and each sees the effects of earlier blocks.

        Leaving out only its own row would not do. The target would then be the level's total less the rest,
        which a flexible model can learn. Some rows show their level as new, so that the model learns those.
        """
        if not self.codes:
            return self.plain
        with Stream(derive(seed, "in order")):
            blocks = torch.bucketize(torch.rand(len(self.x)), torch.tensor(_BLOCKS))
            chances = torch.rand(len(self.x), len(self.codes))
        inputs = self._given((blocks == block, blocks < block) for block in range(1 + len(_BLOCKS)))
        inputs = self.with_new_levels(inputs, chances < _HIDDEN)
        if self.derived.embeds:
            inputs[:, -len(self.codes) :] *= chances > _UNEMBEDDED
        return inputs

    def out_of_fold(self, folds: Tensor) -> Tensor:
        """[N, F]: each row sees the effects of the rows in the other `folds`, [N]."""
        if not self.codes:
            return self.plain
        return self._given((folds == fold, folds != fold) for fold in folds.unique())

    def cross_fitted(self, seed: int) -> Tensor:
        """[N, F]: each row sees the effects of nearly all the others, as a new row of a known level will."""
        with Stream(derive(seed, "cross-fitted")):
            folds = torch.randperm(len(self.x)) % _CROSS_FOLDS
        return self.out_of_fold(folds)

    def held_out(self, seed: int, folds: Tensor) -> Tensor:
        """The same, but with no embedding for a level that lies wholly in one of the `folds`, [N]."""
        inputs = self.cross_fitted(seed)
        if self.num_embedded:
            inputs[:, -self.num_embedded :] = self.out_of_fold(folds)[:, -self.num_embedded :]
        return inputs

    def is_known(self, inputs: Tensor, column: int) -> Tensor:
        """Which rows of `inputs` have a level in that column of levels that is not shown as new."""
        marks = torch.arange(len(self.codes)) == column
        return (self.with_new_levels(inputs, marks.expand(len(inputs), -1)) != inputs).any(1)

    def with_new_levels(self, inputs: Tensor, are_new: Tensor) -> Tensor:
        """Some rows' `inputs`, with new levels where `are_new`, [rows, columns of levels], is true."""
        first = self.plain.shape[1]
        width = (inputs.shape[1] - first - self.num_embedded) // len(self.codes)
        unknown = level_inputs(inputs.new_zeros(1, width - 2), inputs.new_zeros(1), inputs.new_zeros(1))
        marks = torch.cat([are_new.repeat_interleave(width, 1), are_new[:, : self.num_embedded]], 1)
        blank = F.pad(unknown.repeat(1, len(self.codes)), (0, self.num_embedded))
        return torch.cat([inputs[:, :first], torch.where(marks, blank, inputs[:, first:])], 1)

    def with_new_categories(self, inputs: Tensor, rows: Tensor, are_new: Tensor) -> Tensor:
        """The `inputs` of those `rows`, in which the categories that `are_new` marks are new."""
        plain = self.derived.without_levels(self.x[rows], are_new.to(inputs))
        return torch.cat([plain, inputs[:, plain.shape[1] :]], 1)

    def _given(self, parts: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """The inputs of each part's rows, from the rows that it may see. Both are masks."""
        effects = self.derived.effects
        means = [self.x.new_zeros(len(self.x), own.means.shape[1]) for own in effects]
        evidence = self.x.new_zeros(len(effects), len(self.x))
        for rows, seen in parts:
            for column, solved in enumerate(self.mixed.solve(self.weights * seen)):
                codes = self.codes[column][rows]
                means[column][rows] = solved.means[codes]
                evidence[column, rows] = solved.counts[codes]

        levels = []
        slots = []
        for column, own in enumerate(effects):
            _, counts, slot = own.look_up(self.x)
            levels.append(level_inputs(means[column], evidence[column], counts))
            slots.append(slot[:, None])
        inputs = torch.cat([self.plain, *levels, *slots[: self.num_embedded]], 1)
        return self.with_new_levels(inputs, evidence.T == 0)


def _categories(encoder: TableEncoder, x: Tensor) -> Categories:
    own = [(start, column) for start, column in encoder.placed if isinstance(column, Category)]
    bounds = torch.tensor([[start, start + column.width] for start, column in own], dtype=torch.long)
    owners = torch.full([x.shape[1]], len(own))
    is_set = (x != 0).any(0)
    fills = x.new_zeros(x.shape[1])
    for index, (start, column) in enumerate(own):
        owners[start : start + column.width] = index
        named = slice(start, start + len(column.categories))  # which leaves out the mark of an empty cell
        fills[named] = is_set[named] / is_set[named].sum().clamp_min(1)
    return Categories(bounds.view(-1, 2).T.contiguous(), owners, is_set & (owners < len(own)), fills)


def _calendar(x: Tensor, column: int) -> Calendar:
    """The parts that these dates can show. Those of months or weeks have no weekday, for example."""
    times = x[:, column].unique()
    days = times.floor().unique()
    span = float(times[-1] - times[0])
    return Calendar(
        column,
        weekday=span >= 14 and bool((days.diff() < 7).any()),
        time_of_year=span >= 365 * _LEAST_YEARS and len(days) > 2 * span / 365,
        hour=span >= 2 and len((times % 1 * 24).floor().unique()) > 2,
    )


def additive(y: Tensor, weights: Tensor) -> Tensor:
    """What the levels have effects on, [N, E]: the warped targets, or flags for the commonest classes."""
    if y.is_floating_point():
        return targets.units_of(y, y, weights).targets(y)
    sizes = y.bincount(weights)
    commonest = sizes.argsort(descending=True, stable=True)[: 1 if len(sizes) <= 2 else _MOST_CLASSES]
    return (y[:, None] == commonest).double()


def _shares(y: Tensor, weights: Tensor, num_classes: int) -> Tensor:
    counts = y.bincount(weights, num_classes) + 0.5
    return counts / counts.sum()


def _slots(counts: list[Tensor]) -> list[Tensor]:
    """Number the commonest levels of all the columns from 1, and give the others 0."""
    together = torch.cat(counts)
    commonest = together.argsort(descending=True, stable=True)[:_MOST_EMBEDDED]
    chosen = commonest[together[commonest] >= _LEAST_EMBEDDED]
    slots = torch.zeros(len(together), dtype=torch.int32)
    slots[chosen] = 1 + torch.arange(len(chosen), dtype=torch.int32)
    return [part.clone() for part in slots.split([len(own) for own in counts])]
