import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork
from pyrobcnn.passes.cpu import PoolingWithoutIndices
from tests.cases import assert_same_mean, assert_same_moments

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


class Pooling(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.conv, self.after = nn.Conv2d(1, 3, 1), after

    def forward(self, x):
        return self.after(self.conv(x), x).flatten(1)


def drawn(net, x, drop_prob=0.5, count=4000, **options):
    model = BayesianNetwork(net, "poisson")
    posterior = Posterior(model, BernoulliGuide(model, drop_prob, layers=["conv"]))
    with torch.autograd.profiler.profile() as profile:
        samples = posterior.predict(x, count, return_samples=True, **options).samples
    return samples, any(event.name == "aten::gather" for event in profile.function_events)


@pytest.mark.parametrize(
    ("after", "drop_prob", "chooses"),
    [
        (lambda h, x: F.max_pool2d(h, 2), 0.5, True),
        (lambda h, x: F.max_pool2d(h, 2), 0.3, False),
        (lambda h, x: F.max_pool2d(h, 2, stride=1), 0.5, False),
        (lambda h, x: F.max_pool2d(h.relu(), 2), 0.5, False),
        (lambda h, x: F.max_pool2d(h, 2) + F.avg_pool2d(h, 2), 0.5, False),
        (lambda h, x: F.max_pool2d(h, 2) / h.shape[1], 0.5, False),
    ],
)
def test_choosing_among_a_windows_maxima_is_dropout_and_then_pooling(after, drop_prob, chooses):
    net, x = Pooling(after), torch.randn(2, 1, 2, 6)
    found, chose = drawn(net, x, drop_prob)
    with torch.no_grad():
        plain = after(F.dropout(net.conv(x).repeat(len(found), 1, 1, 1), drop_prob), x).view_as(found)
    assert chose == chooses
    assert_same_moments(found, plain)
    for dim in range(3):  # neighbouring draws, rows and outputs go together only as they do in torch
        assert_same_mean(*(draws * draws.roll(1, dim) for draws in (found, plain)))


def test_a_joint_draw_is_the_same_for_a_row_alone():
    net, x = Pooling(lambda h, x: F.max_pool2d(h, 2)), torch.randn(2, 1, 2, 6)
    (both, _), (alone, _) = (drawn(net, rows, count=5, joint=True, seed=0) for rows in (x, x[:1]))
    torch.testing.assert_close(alone, both[:, :1])


def test_a_path_that_the_trial_passes_never_took():
    net = Pooling(lambda h, x: F.max_pool2d(h if len(x) < 4 else h * 0, 2))
    with pytest.warns(UserWarning, match="one by one"):
        assert not drawn(net, torch.randn(5, 1, 2, 2), count=3)[0].any()
