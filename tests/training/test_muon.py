import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pyrobcnn import Muon
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, FastNet
from pyrobcnn.training.muon import MuonWithAdam, orthogonalise
from tests.cases import assert_same_state, quiet_fit


@given(st.integers(1, 12), st.integers(1, 12))
def test_orthogonalising_acts_on_the_singular_values_alone(rows, columns):
    matrix = torch.randn(rows, columns, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(matrix), left * values @ right)


@pytest.mark.parametrize(("shape", "lr"), [((3, 4), 0.01), ((4,), 53.0)])
def test_dense_weights_and_biases_take_torchs_nesterov_steps(shape, lr):
    start = torch.randn(shape, dtype=torch.float64)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    optimisers = Muon([ours]), torch.optim.SGD([theirs], lr, 0.85, weight_decay=0.002 / lr, nesterov=True)
    for gradient in torch.randn(3, *shape, dtype=torch.float64):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs)


def test_a_filter_bank_is_held_at_its_norm():
    filters = nn.Parameter(100 * torch.randn(9, 2, 3, 3))
    filters.grad = torch.zeros_like(filters)
    Muon([filters]).step()
    assert filters.norm().item() == pytest.approx(3)


def test_a_run_resumes_exactly(tmp_path):
    def run(epochs, **options):
        torch.manual_seed(0)
        x, y = torch.randn(12, 1, 8, 8), torch.arange(12) % 2
        model = BayesianNetwork(FastNet((1, 8, 8), 2, widths=(3, 3, 3)).whiten(x))
        options |= {"epochs": epochs, "optimizer": Muon, "schedule": "constant", "seed": 0}
        return quiet_fit(model, BernoulliGuide(model, 0.1, by="channel"), (x, y), batch_size=6, **options)

    run(2, checkpoint=tmp_path / "c")
    assert_same_state(run(4, checkpoint=tmp_path / "c"), run(4))


def test_with_adam_hidden_weights_step_orthogonally_and_the_others_as_under_adam():
    hidden, bias = torch.zeros(6, 3, 2, 2, requires_grad=True), torch.zeros(6, requires_grad=True)
    twin, gradient = torch.zeros(6, requires_grad=True), torch.randn(6, 3, 2, 2)
    hidden.grad, bias.grad, twin.grad = gradient.clone(), torch.arange(6.0), torch.arange(6.0)
    optimizer = MuonWithAdam([hidden], [{"params": [bias], "lr": 0.01}], lr=0.1)
    optimizer.step()
    torch.optim.Adam([twin], 0.01).step()
    torch.testing.assert_close(bias, twin)
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    along = -left.T @ hidden.detach().flatten(1) @ right.T / 0.1
    torch.testing.assert_close(along, along.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < along.diag().min() < along.diag().max() < 1.25
    optimizer.load_state_dict(optimizer.state_dict())
