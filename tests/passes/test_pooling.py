import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from pyrobcnn.passes.pooling import PoolingWithoutIndices

OPTIONS = st.fixed_dictionaries(
    {"kernel_size": st.sampled_from([2, (2, 2), [2, 2], 3, (2, 3)])},
    optional={
        "stride": st.sampled_from([None, 1, 2, (2, 2), (2, 1)]),
        "padding": st.sampled_from([0, 1, (0, 1)]),
        "dilation": st.sampled_from([1, 2]),
        "ceil_mode": st.booleans(),
        "return_indices": st.booleans(),
    },
)


@given(options=OPTIONS, height=st.integers(6, 9), width=st.integers(6, 9))
@example(options={"kernel_size": 2}, height=6, width=8)
@example(options={"kernel_size": 2, "ceil_mode": True}, height=6, width=7)
@example(options={"kernel_size": 2, "return_indices": True}, height=6, width=8)
def test_pooling_gives_torchs_values(options, height, width):
    x = torch.randn(2, 3, height, width)
    with PoolingWithoutIndices():
        pooled = [F.max_pool2d(x, **options), torch.nn.MaxPool2d(**options)(x)]
    torch.testing.assert_close(pooled, [F.max_pool2d(x, **options)] * 2, rtol=0, atol=0)


def test_the_usual_window_records_no_indices():
    with torch.autograd.profiler.profile() as profile, PoolingWithoutIndices():
        torch.nn.MaxPool2d(2)(torch.randn(1, 1, 4, 4))
    assert not [event for event in profile.function_events if "pool" in event.name]
