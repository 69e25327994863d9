"""What every model has: a likelihood, a number of rows, and the sites "f" and "y"."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import pyro
import torch
from torch import Tensor, nn

from pyrobcnn import checks, rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.observation import Observation
from pyrobcnn.locks import Lock
from pyrobcnn.models.ledger import Ledger, StateDict
from pyrobcnn.precision import FullPrecision
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import outer_plates, record


class Model(FullPrecision):
    """A Pyro model, called as `model(x, y)` to train and `model(x)` to predict.

    `model(x, y, weights)` weighs the rows, and `model(None)` samples the prior alone.
    """

    anchor: Tensor
    takes_bfloat16 = False
    expects_novelty = False  # whether it is made for rows unlike its training ones
    holds_rows = False  # whether it predicts from its training rows, and so saves them
    unscaled: tuple[str, ...] = ("x", "y")  # what the user has to standardise

    def __init__(self, likelihood: Likelihood, num_data: int | None) -> None:
        super().__init__()
        self.likelihood = likelihood
        self.ledger = Ledger()
        self.lock = Lock()  # threads that share a model take turns with it
        self.num_data = num_data
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows `.to()`

    @property
    def num_data(self) -> int | None:
        """The rows that a batch stands for. Each `fit` counts them anew, unless you have set this."""
        return self._num_data

    @num_data.setter
    def num_data(self, value: int | None) -> None:
        self._num_data = None if value is None else checks.count("num_data", value)
        self.counts_rows = value is None

    def count_rows(self, num_rows: int | None) -> None:
        """Set `num_data`, and leave it as much the user's choice as it was."""
        self._num_data = num_rows

    def tensor(self, values: Tensor) -> Tensor:
        """Move values to the model's device, and real numbers to its precision too."""
        return values.to(self.anchor) if values.is_floating_point() else values.to(self.anchor.device)

    def inputs(self, x: Inputs) -> Inputs:
        """Apply `tensor` to each tensor in `x`."""
        return rows.each(self.tensor, x)

    def output_shape(self, x: Inputs) -> torch.Size:
        """The shape of one row of f. It raises if the model cannot take rows like those of `x`."""
        raise NotImplementedError

    def example_output(self, x: Inputs) -> Tensor:
        """One made-up row of f, which any likelihood can take."""
        return self.anchor.new_full((1, *self.output_shape(x)), 0.5)

    def compared_columns(self, x: Tensor) -> Tensor:
        """The columns of `x`, [N, Q], by which `novelty` judges a row."""
        return x

    def check_size(self, num_rows: int) -> None:
        """Raise if that many training rows cannot fit in memory."""

    def start(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        """Take from the training data whatever the model needs before its first step."""

    def latents(self) -> dict[str, torch.Size]:
        """The shape of each site that has a prior."""
        return {}

    def outputs(self, x: Inputs, values: Mapping[str, Tensor]) -> Tensor:
        """Compute f, [T, N, ...], from T values of each latent site."""
        raise NotImplementedError

    def footprint(self, x: Inputs) -> Footprint:
        """The memory that a row like those of `x`, and a draw, each take in `outputs`."""
        raise NotImplementedError

    def starting_values(self) -> dict[str, nn.Parameter]:
        """The model's own values for its latent sites, from which its guides start."""
        return {}

    def network_with(self, values: Mapping[str, Tensor]) -> nn.Module:
        """A plain copy of the wrapped network, with those values of the latent sites as its weights."""
        raise ValueError(f"A {type(self).__name__} wraps no network. Use predict_at_mean for its mean.")

    def point_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters that have no prior. SVI learns a single value for each."""
        sampled = {id(p) for p in self.starting_values().values()}
        return ((name, p) for name, p in self.named_parameters() if id(p) not in sampled)

    def own_state(self) -> StateDict:
        """The state dictionary, without the weights that a guide holds."""
        sampled = {id(p) for p in self.starting_values().values()}
        state = self.state_dict(keep_vars=True)
        return {key: value for key, value in state.items() if id(value) not in sampled}

    def learned_state(self) -> StateDict:
        """What training changes in the model itself."""
        state = self.own_state()
        return {k: v for k, v in state.items() if not isinstance(v, nn.Parameter) or v.requires_grad}

    def load_learned_state(self, state: Mapping[str, object]) -> None:
        """Load part of a state dictionary, and leave the rest as it is."""
        self.load_state_dict(self.state_dict() | dict(state))

    def settings(self) -> dict[str, object]:
        """The constructor's arguments, as JSON values and modules that have settings of their own."""
        raise NotImplementedError

    @contextmanager
    def rows(self, x: Inputs, y: Tensor | None, *, whole: bool = False) -> Iterator[None]:
        """The plate of rows. It scales a batch's likelihood up to `num_data` rows."""
        first = rows.tensors(x)[0]
        if y is not None and self.num_data is None:
            raise ValueError(
                "The model needs the number of training rows to weigh a batch against the prior. "
                "Build it with num_data=len(x)."
            )
        if y is not None and y.shape[:1] != first.shape[:1]:
            raise ValueError(
                f"x has {len(first)} rows but y has shape {list(y.shape)}. Give one target a row."
            )
        size = len(first) if y is None else self.stands_for(len(first), whole=whole)
        with pyro.plate("data", size, subsample=first, dim=-1):
            yield

    def stands_for(self, count: int, *, whole: bool = False) -> int:
        """The rows that a batch of that many stands for.

        A count that an earlier `fit` left does not apply to a larger batch, nor to one that is `whole`.
        """
        num_data = self.num_data or count
        return count if self.counts_rows and (whole or count > num_data) else num_data

    def observe(
        self, f: Tensor, y: Tensor | None, weights: Tensor | None, companions: Sequence[Tensor] = ()
    ) -> Tensor:
        """Inside `rows`, record f, and observe or sample y."""
        batch_dims = len(outer_plates()) + 1
        f = record("f", f, event_dim=f.ndim - batch_dims)
        y = None if y is None else self.tensor(y)
        weights = None if weights is None else self.tensor(weights)
        for index, head in enumerate([f, *companions]):
            name = f"y.companion{index - 1}" if index else "y"
            observation = Observation(self.likelihood, head, head.shape[:batch_dims], y, weights)
            pyro.sample(name, observation, obs=y)
        return f
