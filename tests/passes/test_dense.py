from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide, MeanFieldGuide
from pyrobcnn.models import MLP, BayesianNetwork
from pyrobcnn.passes import dense

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True, scope="module")
def _at_any_size_on_any_cpu():
    with (
        patch.object(dense, "_LEAST_PRODUCTS", 1),
        patch("torch.backends.cpu.get_cpu_capability", lambda: "AVX512"),
    ):
        yield


def watched(work):
    with torch.autograd.profiler.profile() as profile:
        result = work()
    return result, any("mkldnn::_linear" in event.name for event in profile.function_events)


def linear(*args, **kwargs):
    with torch.no_grad(), dense.DenseByOneDnn():
        return F.linear(*args, **kwargs)


def laid_out(shape, layout):
    if layout == "transposed":
        return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "repeated":
        return torch.randn(shape[-1:]).expand(shape)
    return torch.randn(*shape, 2)[..., 1] if layout == "strided" else torch.randn(shape)


@given(
    leading=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    sizes=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    layouts=st.tuples(*[st.sampled_from(["plain", "transposed", "repeated", "strided"])] * 3),
    has_bias=st.booleans(),
    mapped=st.booleans(),
)
def test_any_shape_and_layout_gives_the_product(leading, sizes, layouts, has_bias, mapped):
    h, weight, bias = map(laid_out, ((*leading, sizes[1]), sizes, sizes[:1]), layouts)

    def layer(rows):
        return linear(rows, weight, bias if has_bias else None)

    found, was_routed = watched(lambda: torch.vmap(layer, -2, -2)(h) if mapped else layer(h))
    assert was_routed
    torch.testing.assert_close(found, (h.double() @ weight.double().T + has_bias * bias).float())


@pytest.mark.parametrize(
    "work",
    [
        lambda f, h, w: f(h.double(), w.double()),
        lambda f, h, w: f(h[0], w),
        lambda f, h, w: f(h, w[0]),
        lambda f, h, w: f(h, w, torch.ones(3, 1)),
        lambda f, h, w: f(h, weight=w),
        lambda f, h, w: f(h.to_sparse(), w),
        lambda f, h, w: torch.vmap(lambda own: f(h, own))(torch.stack([w, -w])),
        lambda f, h, w: torch.func.jvp(lambda rows: f(rows, w), (h,), (h,)),
        lambda f, h, w: torch.autocast("cpu")(f)(h, w),
    ],
)
def test_what_onednn_cannot_do_is_left_to_torch(work):
    h, weight = torch.randn(3, 4), torch.randn(5, 4)
    found, was_routed = watched(lambda: work(linear, h, weight))
    assert not was_routed
    torch.testing.assert_close(found, work(F.linear, h, weight))


def test_derivatives_survive():
    h, weight = torch.randn(3, 4), torch.randn(5, 4)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(linear(forward_ad.make_dual(h, h), weight)).tangent
    torch.testing.assert_close(tangent, h @ weight.T)
    with dense.DenseByOneDnn():
        F.linear(h.requires_grad_(), weight).sum().backward()
    torch.testing.assert_close(h.grad, weight.sum(0).expand_as(h))


@pytest.mark.parametrize("family", [BernoulliGuide, MeanFieldGuide])
def test_prediction_takes_it_unless_the_user_turns_onednn_off(family):
    model, x = BayesianNetwork(MLP(4, 3)), torch.randn(6, 4)
    posterior = Posterior(model, family(model))
    found, was_routed = watched(lambda: posterior.predict(x, 5, seed=0).probs)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        plain, still_routed = watched(lambda: posterior.predict(x, 5, seed=0).probs)
    assert (was_routed, still_routed) == (True, False)
    torch.testing.assert_close(found, plain)
