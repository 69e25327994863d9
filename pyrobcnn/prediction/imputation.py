"""Multiple imputation: the plausible values of a table's unknown cells, over which a prediction is averaged.

The columns follow a Gaussian copula. Each keeps its own quantiles, and their normal scores z are jointly
Gaussian, with covariance WWᵀ + diag(ψ). So the known cells of a row narrow down its unknown ones, and
several unknown ones vary together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.data.tables.columns import Category, Column, Level
from pyrobcnn.data.tables.free_text import Text

NUM_IMPUTATIONS = 32
NUM_QUANTILES = 65  # odd, so that no imputation falls on the edge between two
_MOST_FACTORS = 32
_MOST_VALUES = 500_000  # of the training table, from which the copula is fitted
_LEAST_ROWS = 200
_ROWS_A_VALUE = 5  # that each saved number rests on
_LEAST_SHRINKAGE = 0.05  # of the correlations, since a copula is only an approximation
_ENOUGH_EMPTY = 20  # cells of a column in training, for a model to learn how being empty shifts the target


class Imputed(NamedTuple):
    """A block of N rows, in which each row that has an unknown cell is replaced by K imputations."""

    complete: Tensor  # [N − U, Q], the rows that needed none
    imputations: Tensor  # [K × U, Q]
    entries: Tensor  # [K, N]: where each row's K versions lie, in `versions`

    def versions(self) -> Tensor:
        """The complete rows, and then the imputations."""
        return torch.cat([self.complete, self.imputations])


class Imputer(NamedTuple):
    """The distribution of C columns of an encoded table, whose rows have Q inputs."""

    starts: Tensor  # [C], each column's first input
    num_categories: Tensor  # [C], or 0 for a quantity
    markers: Tensor  # [C], the input that marks an empty cell. −1 if such a cell is NaN instead
    empty_shares: (
        Tensor  # [C], of the training rows. 0 if too few for the model to learn what the marker means
    )
    quantiles: Tensor  # [C, NUM_QUANTILES], of the values or of the categories' codes
    loadings: Tensor  # W, [C, R]

    @classmethod
    def of(cls, encoder: TableEncoder, x: Tensor) -> "Imputer | None":
        """Fit the copula to a training table.

        Args:
            encoder: What made `x`. Its required columns are left out, and so are those of levels, in
                which an empty cell is a new level.
            x: The encoded rows, [N, Q].

        Returns:
            None if no column can be empty.
        """
        layout = []
        columns = []
        for start, column in _placed(encoder):
            if getattr(column, "required", False) or isinstance(column, Level):
                continue
            num_categories = len(column.categories) if isinstance(column, Category) else 0
            values = _values(x, start, num_categories)
            marker = start + column.width - 1 if column.indicator else -1
            num_empty = 0
            if column.indicator:
                values = values.masked_fill(x[:, marker] == 1, torch.nan)
                num_empty = int(x[:, marker].sum())
            layout.append((start, num_categories, marker, num_empty / len(x) * (num_empty >= _ENOUGH_EMPTY)))
            columns.append(values)
        if not columns:
            return None
        table = torch.stack(columns)
        table = table[:, :: 1 + len(x) // max(_MOST_VALUES // len(table), _LEAST_ROWS)]
        quantiles = torch.stack(
            [_quantiles(values, are_codes=own[1] > 0) for values, own in zip(columns, layout, strict=True)]
        )
        by_column = map(torch.tensor, zip(*layout, strict=True))
        return cls._make([*by_column, quantiles, _loadings(_scores(quantiles, table.T))])

    @classmethod
    def side_by_side(cls, parts: Sequence["Imputer"], offsets: Sequence[int]) -> "Imputer":
        """For rows that are several encodings laid side by side, each starting at its offset."""
        shifted = [
            part._replace(
                starts=part.starts + offset, markers=torch.where(part.markers < 0, -1, part.markers + offset)
            )
            for part, offset in zip(parts, offsets, strict=True)
        ]
        *by_column, loadings = zip(*shifted, strict=True)
        return cls._make([*map(torch.cat, by_column), torch.block_diag(*loadings)])

    def unknown(self, x: Tensor) -> Tensor:
        """Which cells of the encoded rows `x` need imputing, [N, C]."""
        starts = self.starts.to(x.device)
        markers = self.markers.to(x.device)
        return x[:, starts].isnan() | ((x[:, markers.clamp_min(0)] == 1) & (markers >= 0))

    def impute(self, x: Tensor) -> Imputed:
        """Draw the unknown cells of `x`, [N, Q], which has some. A row's draws depend on it alone."""
        incomplete = self.unknown(x).any(1).cpu()
        num_complete = int((~incomplete).sum())
        imputations = self.imputations(x[incomplete].cpu()).to(x.device)
        entries = torch.empty(NUM_IMPUTATIONS, len(x), dtype=torch.long)
        entries[:, ~incomplete] = torch.arange(num_complete)
        entries[:, incomplete] = num_complete + torch.arange(len(imputations)).view(NUM_IMPUTATIONS, -1)
        return Imputed(x[~incomplete], imputations, entries.to(x.device))

    def imputations(self, x: Tensor) -> Tensor:
        """K versions of the rows `x`, [N, Q], as [K × N, Q]. It never branches on `x`, so that it exports."""
        layout = list(zip(self.starts.tolist(), self.num_categories.tolist(), strict=True))
        unknown = self.unknown(x)
        table = torch.stack([_values(x.detach().double(), *column) for column in layout], 1)
        scores = self._conditional_scores(_scores(self.quantiles, table), unknown)
        ranks = (ndtr(scores) * NUM_QUANTILES).long().clamp_max(NUM_QUANTILES - 1)
        values = self.quantiles.flatten()[ranks + NUM_QUANTILES * torch.arange(len(layout))]  # [K, N, C]

        column, code, marker = self._roles(x.shape[1])
        drawn = torch.where(code < 0, values[..., column], (values[..., column] == code).double())
        drawn = torch.where(marker, (self.empty_shares[column] > 0).double(), drawn)
        return torch.where(unknown[:, column] & (column >= 0), drawn.to(x.dtype), x).flatten(0, 1)

    def typical_rows(self, example: Tensor) -> Tensor:
        """K rows from the copula, [K, Q], whose cells are marked as empty as often as in training.

        Inputs that the copula lacks come from `example`, [1, Q]. It draws from torch's random stream.
        """
        drawn = self.imputations(example.index_fill(1, self.starts, torch.nan))
        has_marker = self.markers >= 0
        levels = _midpoints(NUM_IMPUTATIONS)[torch.rand(NUM_IMPUTATIONS, len(self.starts)).argsort(0)]
        drawn[:, self.markers[has_marker]] = (levels < self.empty_shares)[:, has_marker].to(drawn)
        return drawn

    def _conditional_scores(self, scores: Tensor, unknown: Tensor) -> Tensor:
        """Draws of the scores, [K, N, C], given those of `scores`, [N, C], that are not `unknown`."""
        loadings = self.loadings
        noise = 1 - loadings.square().sum(1)
        weighted = loadings * ((~unknown).double() / noise)[..., None]  # Ψ⁻¹W, on the known columns
        factor_covariance = torch.linalg.inv(torch.eye(loadings.shape[1]).double() + loadings.T @ weighted)
        gain = weighted @ factor_covariance
        mean = (scores[:, None] @ gain)[:, 0] @ loadings.T
        std = (((loadings @ factor_covariance) * loadings).sum(2) + noise).sqrt()

        # Matheron's rule turns draws of the prior into draws given the known scores. So few would have a
        # ragged histogram, so they give only the order in which the columns take evenly spaced quantiles.
        standard = torch.randn(
            NUM_IMPUTATIONS,
            sum(loadings.shape),
            dtype=torch.float64,
            generator=torch.Generator().manual_seed(0),
        )
        of_noise, of_factors = standard.split([*loadings.shape], 1)
        prior = of_factors @ loadings.T + of_noise * noise.sqrt()
        residuals = prior - prior @ gain @ loadings.T  # [N, K, C]
        order = residuals.argsort(dim=1).argsort(dim=1).transpose(0, 1)
        return mean + std * ndtri(_midpoints(NUM_IMPUTATIONS))[order]

    def _roles(self, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each input: its column or −1, its category's code or −1, and whether it marks an empty cell."""
        column = torch.full([width], -1)
        code = torch.full([width], -1.0, dtype=torch.float64)
        marker = torch.zeros(width, dtype=torch.bool)
        layout = zip(self.starts.tolist(), self.num_categories.tolist(), self.markers.tolist(), strict=True)
        for index, (start, num_categories, marked_at) in enumerate(layout):
            column[start : start + max(num_categories, 1)] = index
            code[start : start + num_categories] = torch.arange(num_categories)
            if marked_at >= 0:
                column[marked_at] = index
                marker[marked_at] = True
        return column, code, marker


def _placed(encoder: TableEncoder) -> list[tuple[int, Column]]:
    """Each column after its first input. Each input of a text counts as a column of numbers."""
    return [
        (start + at, own)
        for start, own in encoder.placed
        for at in range(own.width if isinstance(own, Text) else 1)
    ]


def _values(x: Tensor, start: int, num_categories: int) -> Tensor:
    """A column's number or its category's code, [N]. NaN where it has neither."""
    if not num_categories:
        return x[:, start]
    one_hot = x[:, start : start + num_categories]
    codes = (one_hot * torch.arange(num_categories).to(x)).sum(1)
    return codes.where(one_hot.sum(1) > 0, torch.nan)


def _midpoints(count: int) -> Tensor:
    """Of that many equal parts of the range from 0 to 1."""
    return (torch.arange(count, dtype=torch.float64) + 0.5) / count


def _quantiles(values: Tensor, *, are_codes: bool) -> Tensor:
    """Of a column, [NUM_QUANTILES]. They are saved, so they show a number only if several rows share it."""
    ordered = values[~values.isnan()].sort().values
    levels = _midpoints(NUM_QUANTILES)
    if not len(ordered):
        return 0 * levels
    exact = ordered[(levels * len(ordered)).long()]
    if are_codes:
        return exact
    num_blocks = min(len(ordered) // _ROWS_A_VALUE, NUM_QUANTILES)
    if num_blocks < 2:
        smooth = ordered.mean() + ordered.std(correction=0) * ndtri(levels)
    else:  # a broken line through the means of blocks of rows, which carries on to the ends
        means = torch.stack([block.mean() for block in ordered.tensor_split(num_blocks)])
        position = levels * num_blocks - 0.5
        left = position.long().clamp(0, num_blocks - 2)
        smooth = torch.lerp(means[left], means[left + 1], position - left)
    if ordered[0] >= 0:
        smooth = smooth.clamp_min(0)
    num_copies = torch.searchsorted(ordered, exact, right=True) - torch.searchsorted(ordered, exact)
    return exact.where(num_copies >= _ROWS_A_VALUE, smooth).sort().values


def _scores(quantiles: Tensor, table: Tensor) -> Tensor:
    """The normal scores of a table [N, C]. Equal values share their middle rank, and NaN gets 0."""
    values = table[..., None]
    half_ranks = (quantiles < values).long().sum(2) + (quantiles <= values).long().sum(2)
    levels = torch.arange(2 * NUM_QUANTILES + 1).double().clamp(1, 2 * NUM_QUANTILES - 1) / (
        2 * NUM_QUANTILES
    )
    return ndtri(levels)[half_ranks].masked_fill(table.isnan(), 0)


def _loadings(scores: Tensor) -> Tensor:
    """The leading principal components of scores [N, C], shrunk as far as few rows leave them in doubt."""
    num_rows, num_columns = scores.shape
    scores = scores / scores.square().mean(0).sqrt().clamp_min(1)
    directions, lengths, _ = torch.linalg.svd(scores.T / num_rows**0.5, full_matrices=False)
    shrinkage = max(_LEAST_SHRINKAGE, num_columns / (num_columns + num_rows))
    return (1 - shrinkage) ** 0.5 * (directions * lengths)[:, :_MOST_FACTORS]
