"""What a table's model takes in place of levels, dates and new categories, and the doubt that they bring.

N counts the rows, and Q their encoded inputs. Nothing here branches on the rows, so all of it exports.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn.likelihoods.doubt import Doubt

_YEAR = 365.2425  # days
_BENDING = 4.0  # spans ahead, at which a network has lost the whole of a trend
_FARTHEST = 10.0  # spans ahead, beyond which the doubt about drift stops growing


class Categories(NamedTuple):
    """The C columns that have one input for each category.

    Attributes:
        bounds: Where each column's inputs start, and where they end, [2, C].
        owners: The column of each input, [Q], or C if it has none.
        is_known: Whether it belongs to one, and some training row had it set, [Q].
        fills: What it becomes for a new value, [Q]: an equal share of each known one.
    """

    bounds: Tensor
    owners: Tensor
    is_known: Tensor
    fills: Tensor

    def are_new(self, x: Tensor) -> Tensor:
        """For the rows [N, Q], 1 where a column's value is new and otherwise 0, [N, C]."""
        is_set = (x != 0) & self.is_known.to(x.device)
        sums = F.pad(is_set.to(x), (1, 0)).cumsum(1)
        before, after = (sums.index_select(1, places) for places in self.bounds.to(x.device))
        return (before == after).to(x)

    def filled(self, x: Tensor, are_new: Tensor) -> Tensor:
        """The rows, with the average category wherever `are_new`, [N, C], has a 1."""
        is_replaced = F.pad(are_new, (0, 1)).index_select(1, self.owners.to(x.device)) > 0
        return torch.where(is_replaced, self.fills.to(x), x)


class Calendar(NamedTuple):
    """The parts of one column's dates that a model sees beside the date itself."""

    column: int
    weekday: bool
    time_of_year: bool
    hour: bool

    def inputs(self, x: Tensor) -> list[Tensor]:
        """A flag for each weekday, and the sine and cosine of each cycle and of its first harmonic."""
        days = x[:, self.column, None]
        parts = []
        if self.weekday:
            parts.append((days.floor() % 7 == torch.arange(7).to(x)).to(x))
        for period in [_YEAR] * self.time_of_year + [1.0] * self.hour:
            angles = (days / period % 1) * x.new_tensor([2 * math.pi, 4 * math.pi])
            parts += [angles.sin(), angles.cos()]
        return parts


class Effects(NamedTuple):
    """What training showed of one column's L levels. A last entry stands for any new level.

    Attributes:
        column: The input that holds a row's level.
        means: The posterior mean of each level's effect on E targets, [L + 1, E].
        counts: Its number of training rows, [L + 1].
        slots: Its row in the network's embeddings, [L + 1], or 0 if it has none.
        ratio: The prior variance of an effect, over the variance of the noise.
    """

    column: int
    means: Tensor
    counts: Tensor
    slots: Tensor
    ratio: float

    def look_up(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, [N, E], the count, [N], and the slot, [N], of each row's level."""
        codes = x[:, self.column].detach().long()
        new = len(self.counts) - 1
        positions = torch.where((codes < 0) | (codes > new), new, codes)
        means, counts, slots = (table.to(x.device)[positions].to(x) for table in self[1:4])
        return means, counts, slots


def level_inputs(means: Tensor, evidence: Tensor, counts: Tensor) -> Tensor:
    """A level's effect, [N, E], how few rows it rests on, [N], and how common the level is, [N], together."""
    return torch.cat([means, (1 + evidence[:, None]).rsqrt(), counts[:, None].log1p()], 1)


class Drift(NamedTuple):
    """The variance that rows gain from lying beyond the time of the training data.

    Attributes:
        column: The input that holds the time.
        end: The last time in training.
        span: The length of time over which the drift was measured.
        kappa: What that measurement found, for each unit of `exposure`.
        trend: How far predictions moved over the last span, in units of their spread.
    """

    column: int
    end: float
    span: float
    kappa: float = 0.0
    trend: float = 0.0

    def ahead(self, x: Tensor) -> Tensor:
        """How many spans each row lies beyond the end, [N]."""
        return ((x[:, self.column].detach() - self.end) / self.span).clamp(0, _FARTHEST)

    def exposure(self, x: Tensor) -> Tensor:
        """[N]: 0 up to the end, and then (1 + ahead)². Each new time has a shock, and trends add up."""
        ahead = self.ahead(x)
        return (1 + ahead).square() * (ahead > 0)

    def added(self, x: Tensor) -> Tensor:
        """[N], as a multiple of the model's own. Far ahead, a network bends away even from a steady trend."""
        ahead = self.ahead(x)
        missed_share = (ahead / _BENDING).clamp_max(1)
        return self.kappa * self.exposure(x) + (missed_share * self.trend * ahead).square()

    def within_reach(self, x: Tensor) -> Tensor:
        """The rows, moved back by the span that was tested, as far as they lie beyond the end."""
        is_time = torch.arange(x.shape[1], device=x.device) == self.column
        return x - is_time * (self.span * self.ahead(x).clamp_max(1))[:, None]


class Derived(NamedTuple):
    """The way from encoded rows to a model's inputs.

    Attributes:
        plain: The positions of the inputs that are not levels.
        categories: Those that are categories.
        calendars: For each column of dates.
        effects: For each column of levels.
        embeds: Whether the inputs end with each level's slot.
        drift: If the rows have a time.
        class_shares: Of a classifier's training rows, which doubt draws its probabilities towards.
        added: The variance that a new value adds, as a multiple of the model's own, for each column of
            categories and then of levels.
    """

    plain: Tensor
    categories: Categories
    calendars: list[Calendar]
    effects: list[Effects]
    embeds: bool
    drift: Drift | None
    class_shares: Tensor | None
    added: Tensor

    @classmethod
    def from_saved(cls, *parts: object) -> "Derived":
        """Rebuild one from the plain tuples that a file holds."""
        saved = cls._make(parts)
        return saved._replace(
            categories=Categories(*saved.categories),
            calendars=[Calendar(*own) for own in saved.calendars],
            effects=[Effects(*own) for own in saved.effects],
            drift=saved.drift and Drift(*saved.drift),
        )

    @property
    def has_doubts(self) -> bool:
        """Whether any row could be new or later."""
        return bool(len(self.added)) or self.drift is not None

    def inputs(self, x: Tensor) -> Tensor:
        """The model's inputs for the encoded rows, [N, Q]."""
        if x.shape[1:] != self.categories.fills.shape:
            raise ValueError(f"x must have shape [rows, {len(self.categories.fills)}], but has {[*x.shape]}.")
        x = x.double()
        found = [own.look_up(x) for own in self.effects]
        levels = [level_inputs(means, counts, counts) for means, counts, _ in found]
        slots = [slot[:, None] for _, _, slot in found if self.embeds]
        return torch.cat([self.without_levels(x, self.categories.are_new(x)), *levels, *slots], 1)

    def without_levels(self, x: Tensor, new_categories: Tensor) -> Tensor:
        """The first of those inputs, if `new_categories`, [N, C], marks the values that count as new."""
        filled = self.categories.filled(x, new_categories)
        parts = [part for calendar in self.calendars for part in calendar.inputs(x)]
        return torch.cat([filled.index_select(1, self.plain.to(x.device)), *parts], 1)

    def compared(self, x: Tensor) -> Tensor:
        """What `novelty` judges a row by. A level's position means nothing, so it only says if it is new."""
        new_categories = self.categories.are_new(x)
        new_levels = [(own.look_up(x)[1][:, None] == 0).to(x) for own in self.effects]
        x = x if self.drift is None else self.drift.within_reach(x)
        any_new = [new_categories.amax(1, keepdim=True)] if new_categories.shape[1] else []
        return torch.cat([x.index_select(1, self.plain.to(x.device)), *any_new, *new_levels], 1)

    def doubt(self, x: Tensor) -> Doubt:
        """What each row's prediction owes to values and times that training saw little or nothing of."""
        x = x.detach().double()
        new_categories = self.categories.are_new(x)
        counts = _columns(x, [own.look_up(x)[1] for own in self.effects])
        of_categories, of_levels = self.added.to(x).tensor_split([new_categories.shape[1]])
        of_categories = of_categories * new_categories
        of_levels = of_levels * (counts == 0)
        of_time = _columns(x, [] if self.drift is None else [self.drift.added(x)])
        # The model has learned what new levels do together. Each column's trial only corrects that.
        of_any_level = F.pad(of_levels, (0, 1)).amax(1)
        factor = (1 + of_categories.sum(1) + of_any_level + of_time.sum(1)).sqrt()

        ratios = x.new_tensor([own.ratio for own in self.effects])
        posterior_variances = ratios / (1 + ratios * counts)
        odds = torch.cat([of_categories, of_levels.maximum(posterior_variances), of_time], 1)
        codes = _columns(x, [x[:, own.column] for own in self.effects])
        owners = torch.cat([0 * new_categories, codes, 0 * of_time], 1)
        return Doubt(factor, odds / (1 + odds.sum(1, keepdim=True)), owners, self.class_shares)


def _columns(x: Tensor, parts: list[Tensor]) -> Tensor:
    """Any number of parts, each [N], side by side."""
    return torch.stack(parts, 1) if parts else x[:, :0]
