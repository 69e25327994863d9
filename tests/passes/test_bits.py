import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from pyrobcnn.passes.bits import random_signs, scaled_mask

LIKE = torch.zeros(())


@given(st.floats(0, 0.9999))
@example(0.5)
@example(1e-4)
def test_the_rate_is_accurate_and_the_mean_is_one(drop_prob):
    torch.manual_seed(0)
    mask = scaled_mask((400_003,), drop_prob, LIKE.dtype, LIKE.device).double()
    standard_error = math.sqrt(drop_prob * (1 - drop_prob) / len(mask))
    assert (mask == 0).double().mean() == pytest.approx(drop_prob, abs=4.5 * standard_error + 1e-5)
    assert mask.mean() == pytest.approx(1, abs=4.5 * standard_error / (1 - drop_prob) + 1e-5)


@pytest.mark.parametrize("drop_prob", [0.5, 0.2])
def test_entries_are_independent_within_and_between_draws(drop_prob):
    masks = torch.vmap(
        lambda _: scaled_mask((130,), drop_prob, LIKE.dtype, LIKE.device), randomness="different"
    )(torch.empty(8000))
    neighbours = torch.cat([masks[1:], masks[:-1]], dim=1)
    assert (neighbours.T.corrcoef() - torch.eye(260)).abs().max() < 5 / math.sqrt(8000)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([torch.bfloat16, torch.float64]))
def test_any_shape_and_precision(shape, dtype):
    signs = random_signs(shape, LIKE.to(dtype))
    torch.testing.assert_close(signs.abs(), torch.ones(shape, dtype=dtype))
