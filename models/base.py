"""What every model has: a likelihood, a number of rows, and the sites "f" and "y"."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.models.likelihoods import Likelihood
from pyrobcnn.sites import record


class Model(nn.Module):
    """A Pyro model, called as `model(x, y)` to train and `model(x)` to predict."""

    anchor: Tensor

    def __init__(self, likelihood: Likelihood, num_data: int | None) -> None:
        super().__init__()
        self.likelihood = likelihood
        self.num_data = None if num_data is None else checks.count("num_data", num_data)
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows `.to()`

    def inputs(self, x: Tensor) -> Tensor:
        """`x` on the model's device, and in its precision if it holds real numbers."""
        return x.to(self.anchor) if x.is_floating_point() else x.to(self.anchor.device)

    def output_size(self, x: Tensor) -> int:
        """D, the width of f. Raises if the model cannot take rows like those of `x`."""
        raise NotImplementedError

    def check_size(self, num_rows: int) -> None:
        """Raise if that many training rows cannot fit in memory."""

    def point_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters that have no prior. SVI learns a single value for each."""
        return self.named_parameters()

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values and modules that have settings of their own."""
        raise NotImplementedError

    @contextmanager
    def rows(self, x: Tensor, y: Tensor | None) -> Iterator[None]:
        """The plate of rows. It scales a batch's likelihood up to `num_data` rows."""
        if y is not None and self.num_data is None:
            raise ValueError(
                "The model needs the number of training rows to weigh a batch against the prior. "
                "Build it with num_data=len(x)."
            )
        if y is not None and y.shape[:1] != x.shape[:1]:
            raise ValueError(f"x has {len(x)} rows but y has shape {list(y.shape)}. Give one target a row.")
        with pyro.plate("data", len(x) if y is None else self.num_data, subsample=x, dim=-1):
            yield

    def observe(self, f: Tensor, y: Tensor | None, companions: Sequence[Tensor] = ()) -> Tensor:
        """Inside `rows`, record f, and observe or sample y."""
        f = record("f", f, event_dim=1)
        if y is None:
            # Predictive first runs the model on its prior, where a deep network overflows.
            pyro.sample("y", self.likelihood(f.nan_to_num(0.0, 1e30, -1e30)))
            return f
        y = self.likelihood.targets(self.inputs(y), f.shape[-1])
        self.likelihood.observe("y", f, y)
        for head, scores in enumerate(companions):
            self.likelihood.observe(f"y.companion{head}", scores, y)
        return f
