import torch
from hypothesis import given
from hypothesis import strategies as st

from pyrobcnn.guides.chunks import in_chunks


@given(rows=st.integers(1, 12), of_x=st.booleans())
def test_values_and_gradients_are_those_of_one_pass(rows, of_x):
    x, weight = torch.randn(11, 3).requires_grad_(of_x), torch.randn(3, 2, requires_grad=True)
    results, sizes = [], []
    for run in (lambda f: in_chunks(f, x, rows, [weight, torch.ones(1, requires_grad=True)]), lambda f: f(x)):
        shared = weight.exp()
        y = run(lambda chunk, shared=shared: sizes.append(len(chunk)) or (chunk @ shared).sin())
        results.append([y, *torch.autograd.grad(y.square().sum() + weight.sum(), [weight, x][: 1 + of_x])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert max(sizes[:-1]) <= rows
