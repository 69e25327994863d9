"""What pyrobcnn relies on in each private name of torch."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from pyrobcnn import torch_internals as internals


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_the_base_classes_cover_their_layers():
    assert all(issubclass(kind, internals.RunningNorm) for kind in (nn.BatchNorm2d, nn.InstanceNorm1d))
    assert all(issubclass(kind, internals.BatchNorm) for kind in (nn.BatchNorm1d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm1d, internals.BatchNorm)
    assert all(issubclass(kind, internals.Dropout) for kind in (nn.Dropout, nn.Dropout2d, nn.AlphaDropout))


def test_distributions_call_the_samplers():
    with Calls() as calls:
        torch.distributions.Gamma(1.0, 1.0).sample()
        torch.distributions.Dirichlet(torch.ones(2)).sample()
    assert set(internals.SAMPLERS) <= set(calls.seen)


def test_modes_can_be_passed_by():
    with Calls() as calls, internals.DisableTorchFunction():
        torch.ones(2)
    assert not calls.seen


def test_a_module_has_its_say_in_a_conversion_of_its_parent():
    class Stubborn(internals.Converting):
        def conversion(self, convert):
            return lambda tensor: convert(tensor).float()

    inner = Stubborn()
    inner.layer = nn.Linear(1, 1)
    outer = nn.Sequential(inner, nn.Linear(1, 1)).half()
    assert [p.dtype for p in outer.parameters()] == 2 * [torch.float32] + 2 * [torch.float16]


def test_a_tensor_in_a_store_is_what_the_module_reads():
    norm, other = nn.BatchNorm1d(2), torch.zeros(2)
    parameters, buffers = internals.tensor_stores(norm)
    parameters["weight"] = buffers["running_var"] = other
    assert norm.weight is other
    assert norm.running_var is other


def test_other_children_leave_the_module_its_own():
    net, twin, layer = nn.Sequential(nn.ReLU()), nn.Sequential(), nn.Tanh()
    vars(twin).update(internals.with_children(net, {"0": layer}))
    assert twin[0] is layer
    assert isinstance(net[0], nn.ReLU)


def test_a_compiled_module_gives_up_its_original():
    net = nn.Linear(1, 1)
    assert internals.uncompiled(torch.compile(net, backend="eager")) is net
    assert internals.uncompiled(net) is None


def test_views_and_writes_show():
    whole = torch.zeros(3)
    part, before = whole[1:], internals.num_writes(whole)
    part += 1
    assert internals.num_writes(whole) == before + 1
    assert [internals.is_view(whole), internals.is_view(part)] == [False, True]


def test_a_dispatch_mode_sees_basic_operations_and_is_noticed():
    class Watching(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert isinstance(func, internals.OpOverload)
            writes.append(internals.writes_in_place(func))
            return func(*args, **(kwargs or {}))

    writes, x = [], torch.ones(2)
    with Watching():
        assert internals.is_recording()
        x.add(1).add_(1)
    assert writes == [False, True]
    assert not internals.is_recording()


def test_trees_of_tensors():
    tree = (torch.ones(1), {"a": [2]})
    assert internals.tree_leaves(internals.tree_map_only(torch.Tensor, len, tree)) == [1, 2]


def test_operations_on_lists_are_those_on_each_tensor():
    tensors = [torch.randn(3), torch.randn(2, 2)]
    torch.testing.assert_close(internals.norms(tensors), [tensor.norm() for tensor in tensors])
    assert internals.norms([torch.tensor([1.0, torch.nan, 2.0])], torch.inf)[0].isnan()
    targets = [tensor.clone() for tensor in tensors]
    internals.add_each(targets, tensors, 2.0)
    torch.testing.assert_close(targets, [3 * tensor for tensor in tensors])


def test_beneath_vmap_the_draws_lead_and_the_first_can_be_read_afterwards():
    def doubled(whole):
        assert whole.shape == (2, 3, 4)
        return 2 * whole

    x, kept = torch.randn(2, 4, 3), []
    inner = torch.vmap(lambda row: kept.append(row) or internals.beneath_vmap(doubled, row), in_dims=1)
    torch.testing.assert_close(torch.vmap(inner)(x), 2 * x.mT)
    torch.testing.assert_close(internals.first_draw(kept[0]), x[0, :, 0])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_plain_checkpoints_run_nothing_again_and_leave_torch_as_it_was(use_reentrant):
    def num_calls():
        calls = []
        x = torch.ones(1, requires_grad=True)
        checkpoint(lambda h: calls.append(h) or h.sin().sin(), x, use_reentrant=use_reentrant).backward()
        return len(calls)

    with internals.plain_checkpoints():
        assert num_calls() == 1
    assert num_calls() == 2
