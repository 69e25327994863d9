"""The mixed model behind a column of levels, and the rows that it may and may not see."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.data.tables.columns import Level
from pyrobcnn.estimators.tables.design import Design
from pyrobcnn.estimators.tables.widening import Widening
from pyrobcnn.training.folds import deal, fold_of_each_row
from pyrobcnn.training.random_effects import RandomEffects


def crossed(sizes, scales, num_rows):
    x = torch.randn(num_rows, 1, dtype=torch.float64)
    codes = [torch.randint(size, [num_rows]) for size in sizes]
    effects = [scale * torch.randn(size) for size, scale in zip(sizes, scales, strict=True)]
    y = x.abs() + torch.randn_like(x) + sum(u[own, None] for u, own in zip(effects, codes, strict=True))
    return RandomEffects(x, codes, sizes, y, torch.ones(num_rows).double())


def test_the_prior_scales_are_learned():
    sizes = [400, 600, 500]
    first, second, idle = crossed(sizes, [2.0, 1.0, 0.0], 8000).ratios
    assert first == pytest.approx(4, rel=3 * math.sqrt(2 / sizes[0]))
    assert second == pytest.approx(1, rel=3 * math.sqrt(2 / sizes[1]))
    assert idle < 0.02


def test_the_effects_solve_hendersons_equations():
    mixed = crossed([8, 30], [1.0, 1.0], 300)
    weights = torch.rand(300).double() * (torch.rand(300) < 0.7)
    z = torch.cat([F.one_hot(codes, size) for codes, size in zip(mixed.codes, mixed.sizes, strict=True)], 1)
    precisions = 1 / torch.tensor(mixed.ratios).repeat_interleave(torch.tensor(mixed.sizes))
    weighted = z.T * weights
    exact = torch.linalg.solve(weighted @ z.double() + precisions.diag(), weighted @ mixed.residuals)
    found = torch.cat([solved.means for solved in mixed.solve(weights)])
    torch.testing.assert_close(z.double() @ found, z.double() @ exact, atol=0.02, rtol=0)


def test_no_row_is_shown_an_effect_that_its_own_target_went_into():
    """Were it, the effects would go with targets that are only noise."""
    encoder = TableEncoder("y", "regression", [], [Level("id", "level", [*map(str, range(2000))])])
    x = torch.arange(2000).repeat(3)[:, None].double()
    y = torch.randn(6000, 1).double()
    design = Design(encoder, x, y, torch.ones(6000).double(), embeds=False, dates=False)

    def correlation(inputs):
        return torch.stack([inputs[:, 0], y[:, 0]]).corrcoef()[0, 1].abs()

    assert correlation(design.derived.inputs(x)) > 0.5
    assert correlation(design.in_order(0)) < 4 / math.sqrt(6000)
    assert correlation(design.cross_fitted(0)) < 4 / math.sqrt(3000)


@given(st.lists(st.integers(-1, 7), min_size=4, max_size=40), st.integers(0, 5))
def test_a_group_is_never_split_between_folds(numbers, seed):
    groups = torch.tensor(numbers)
    x = torch.arange(len(groups))[:, None].double()
    folds = deal(x, x / 7, None, seed, stratify=False, groups=groups)
    each_row = fold_of_each_row(x, x / 7, 5, seed, stratify=False, groups=groups)
    assert torch.equal(folds.held.sum(1), torch.ones(len(x)).double())
    for group in groups[groups >= 0].unique():
        assert len(folds.held[groups == group].unique(dim=0)) == 1
        assert len(each_row[groups == group].unique()) == 1


@pytest.mark.parametrize("kappa", [0.5, 30.0])
def test_the_added_variance_is_recovered(kappa):
    exposure = 1 + 3 * torch.rand(4000).double()
    y = 2 * (1 + kappa * exposure).sqrt() * torch.randn(4000)
    widening = Widening.of(lambda factor: -((y / 2 / factor) ** 2) / 2 - math.log(factor))
    standard_error = (1 / 2.5 + kappa) * math.sqrt(2 / 4000)
    found = widening.added(torch.ones(4000), exposure)
    assert found == pytest.approx(kappa, abs=4 * standard_error + 0.04 * kappa)
