"""On a GPU, each read of a tensor's value makes the host wait. So they are counted, here on the CPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cases import NETWORK_GUIDES, classifier, gp_case, images, quiet_fit

_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}


class PythonReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in _READS
        return func(*args, **(kwargs or {}))


class HiddenReads(TorchDispatchMode):
    """Those inside torch's own functions."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "masked_select")
        return func(*args, **(kwargs or {}))


def reads(name, steps, **options):
    model, guide, x, y = (*classifier(name), *images()) if name in NETWORK_GUIDES else gp_case(name)
    with PythonReads() as python, HiddenReads() as hidden:
        quiet_fit(
            model, guide, (x, y), epochs=1, batch_size=24 // steps, max_grad_norm=5.0, seed=0, **options
        )
    return python.count, hidden.count


@pytest.mark.parametrize("name", [*NETWORK_GUIDES, "fvssgp", "classifier"])
def test_more_steps_make_no_more_reads(name):
    few, many = reads(name, steps=1), reads(name, steps=3)
    assert few == many
    assert min(few) > 0  # the checks of the data do read, so both counters work


def test_the_count_notices_an_optimiser_that_reads():
    assert reads("point", 3, optimizer=torch.optim.LBFGS) > reads("point", 1, optimizer=torch.optim.LBFGS)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
)
@pytest.mark.parametrize("name", ["bernoulli", "concrete", "meanfield"])
def test_mixed_precision_runs_the_network_in_bfloat16_and_still_learns(name, device):
    (model, guide), dtypes = classifier(name), set()
    model.net[7].register_forward_hook(lambda layer, args, output: dtypes.add(output.dtype))
    history = quiet_fit(
        model, guide, images(), epochs=15, lr=0.03, mixed_precision=True, device=device
    ).history
    assert torch.bfloat16 in dtypes
    assert {p.dtype for p in guide.parameters()} == {torch.float32}
    assert history.nll[-1] < 0.8 * history.nll[0]
