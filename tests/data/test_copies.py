import torch
from hypothesis import given
from hypothesis import strategies as st

from pyrobcnn.data.images.copies import originals


@given(st.lists(st.integers(0, 299), min_size=1, max_size=600), st.floats(-4, 4))
def test_a_copy_names_the_first_of_its_kind(kinds, log_scale):
    vectors = (5 + torch.randn(300, 40, generator=torch.Generator().manual_seed(0))) * 10**log_scale
    found = originals(vectors[kinds], torch.tensor(kinds) % 2, 0.3)
    assert found.tolist() == [kinds.index(kind) for kind in kinds]


def test_near_copies_are_found_in_any_block_but_only_in_their_own_class():
    x = torch.randn(300, 40)
    labels = torch.zeros(600, dtype=torch.long)
    labels[-1] = 1
    found = originals(torch.cat([x, x + 0.1 * torch.randn_like(x)]), labels, 0.3)
    assert found.tolist() == [*range(300), *range(299), 599]


def test_a_slow_drift_is_not_one_chain():
    frames = torch.linspace(0, 1, 1000)[:, None]
    found = originals(frames, torch.zeros(1000, dtype=torch.long), 0.35)
    assert len(found.unique()) == 5  # each spans 0.7 of the median distance, which is 1 − 1/√2
