import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tensors are tiny, and threads would only contend


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
