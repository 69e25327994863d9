"""What `fit`, `Posterior` and the file format ask of a guide."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

import pyro
from pyro.distributions import Categorical
from torch import Tensor, nn

from pyrobcnn.arguments import RemembersArguments
from pyrobcnn.footprint import Footprint
from pyrobcnn.latent import Draws, Group, Latent, Points, Request
from pyrobcnn.models.base import Model
from pyrobcnn.models.ledger import Claim, Ledger
from pyrobcnn.precision import FullPrecision
from pyrobcnn.rows import Inputs


class Recipe(NamedTuple):
    """The defaults of `fit` for one guide."""

    lr: float
    batch_size: int | None  # None is the whole data set
    steps: int  # the default number of epochs gives at least this many steps
    min_epochs: int = 1
    lbfgs: bool = False


class Guide(FullPrecision, RemembersArguments):
    """A variational family for one model. It holds its parameters itself, not in Pyro's store.

    `fit` takes every guide through one life cycle. A family overrides the stages that it needs:

    1. `build()` makes the parameters that `__init__` could not.
    2. `starts(x, y, weights)` starts it from the data, unless it has `started` and does not doubt that start.
    3. `forward(x, y, weights)`, the Pyro guide, runs in each step, and `condition(x, y, weights)` after it.
    4. `finish(batches)` runs once, after the last step.

    Every prediction then goes through `predict_f`.
    """

    suits: ClassVar[type[Model]]
    model: Model
    anchor: Tensor
    started = True
    start_rows = 256  # how many rows `starts` needs to see

    def __init__(self, model: Model) -> None:
        super().__init__()
        if not isinstance(model, self.suits):
            raise TypeError(
                f"{type(self).__name__} is a guide for a {self.suits.__name__} model, but got a "
                f"{type(model).__name__}. Wrap a plain network in BayesianNetwork. A SpectralGP takes "
                "VSSGPGuide or FactorisedGuide, and ExactGP, SGPR and SVGP take BaselineGuide."
            )
        vars(self)["model"] = model  # not a submodule: the model's parameters are its own
        self._claim = Claim()
        self.register_buffer("anchor", model.anchor.clone(), persistent=False)  # follows `.to()`

    def build(self) -> None:
        """Make any parameters that are still missing. It is also called before loading and predicting."""

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> Iterator[int]:
        """Put the model and the guide at each candidate start in turn.

        Args:
            x: Up to `start_rows` training rows.
            y: Their targets.
            weights: Their weights, [N], if they have any.

        Yields:
            The number of candidates, once for each. `fit` trains each briefly, and keeps the best.
        """
        yield 1

    def doubts_start(self, num_rows: int) -> bool:
        """Whether a fit on that many rows should try fresh starts beside the values that it has."""
        return False

    def start(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        """Take the first start. `fit` tries them all; call this before a training loop of your own."""
        self.take_model(trains=True)
        next(self.starts(x, y, weights))

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        """Sample the model's latent sites from q. This is the Pyro guide.

        Args:
            x: A batch of N rows.
            y: Their targets, in training. `Predictive` leaves them out.
            weights: Their weights, [N], if they have any.
        """
        raise NotImplementedError

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        """After a step, update what the guide solves for and does not learn. It takes `forward`'s batch."""

    def finish(self, batches: Iterable[tuple[Inputs, ...]]) -> None:
        """After the last step, work out whatever needs the trained values.

        Args:
            batches: The training data, as tuples (x, y) or (x, y, weights). It can be iterated once.
        """

    def take_model(self, *, trains: bool) -> None:
        """Have the model hold the point estimates that were learned with this guide, and no other.

        If the model has moved to another device, as with one of its other guides, this guide follows it.
        """
        if self.anchor.device != self.model.anchor.device:
            self.to(self.model.anchor.device)
        self.model.ledger.serve(self.model, self._claim, trains=trains)

    def own_model(self) -> None:
        """Make this guide's trained values the model's own, from which any new guide then starts."""
        self.model.ledger = Ledger(holder=self._claim)
        starting = self.model.starting_values()
        if starting:
            for site, mean in self.means().items():
                starting[site].detach().copy_(mean.detach())

    def unwrapped(self) -> nn.Module:
        """The object that the user knows as the guide: this one, or the autoguide that it wraps."""
        return self

    def check(self, x: Inputs) -> None:
        """Raise if the guide cannot work on rows like those of `x`."""

    def predict_f(self, x: Inputs, request: Request) -> Latent:
        """The posterior over f.

        Args:
            x: N rows, on the model's device. `rows_at_once` says how many fit in memory.
            request: How many draws to take and from what seed, or which approximation in their place.
        """
        if request.approximation == "mean":
            return Points(self.at_mean(x))
        if request.approximation == "moments":
            return Points(self.by_moments(x))
        return self._draws(x, request)

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        """The most rows like those of `x` to give `predict_f` at a time."""
        num_draws = 1
        if request.approximation == "sampling":
            wanted = request.subset or range(self.num_draws(request.num_samples))
            num_draws = self._group_size(x, len(wanted), request.joint)
        return self.footprint(x, joint=request.joint).rows_at_once(num_draws, self.model.anchor)

    def draw(self, x: Inputs, group: Group) -> Tensor:
        """One group of draws of f, [draws, N, ...], from the current random stream."""
        raise NotImplementedError

    def at_mean(self, x: Inputs) -> Tensor:
        """f at the mean weights, [M, N, ...]. M is 1, unless the guide is a mixture of M members."""
        raise NotImplementedError

    def by_moments(self, x: Inputs) -> Tensor:
        """Approximate the posterior over f by propagating means and variances through the network.

        Returns:
            Equally weighted points, [S, N, ...], that have the mean and covariance of f.
        """
        raise ValueError(
            f"predict_by_moments has no rule for {type(self.unwrapped()).__name__} on this model. It takes a "
            "network under a Bernoulli, concrete or mean-field guide, or a GP with Gaussian noise. "
            "Use predict."
        )

    def log_evidence(self, x: Inputs, y: Tensor) -> Tensor:
        """log p(y | x) in the model's units: exact, a lower bound, or Laplace's estimate.

        Args:
            x: All N training rows, on the model's device.
            y: Their targets.

        Returns:
            One number, for all the rows together. Any Monte Carlo noise comes from the current random stream.
        """
        raise ValueError(
            f"{type(self.unwrapped()).__name__} gives no bound on the evidence. Compare it with others by "
            "its score on held-out rows."
        )

    def num_draws(self, wanted: int | None) -> int:
        """How many draws a prediction takes, if the user asks for `wanted`."""
        return wanted or 100

    def means(self) -> dict[str, Tensor]:
        """The mean of each of the model's `starting_values`."""
        return {}

    def varies_only(self, layer: str) -> bool:
        """Whether the draws differ in nothing but that layer."""
        return False

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        """The memory that a row like those of `x`, and a draw, each take in prediction."""
        return self.model.footprint(x)

    def recipe(self) -> Recipe:
        """The defaults of `fit` for this guide."""
        return Recipe(lr=self.model.likelihood.default_lr, batch_size=128, steps=1000, min_epochs=10)

    def settings(self) -> dict[str, object]:
        """The constructor's arguments after the model, which must be plain values or tensors."""
        return {name: value for name, value in self.arguments().items() if not isinstance(value, Model)}

    def _draws(self, x: Inputs, request: Request) -> Draws:
        request = replace(request, num_samples=self.num_draws(request.num_samples))
        return Draws(partial(self.draw, x), partial(self._group_size, x), request)

    def _group_size(self, x: Inputs, num_draws: int, joint: bool) -> int:
        return self.footprint(x, joint=joint).draws_at_once(num_draws, self.model.anchor, joint=joint)

    def _sample_component(self, site: str, count: int) -> Tensor:
        """Choose one component of an equal mixture, at a site that the model does not have."""
        choice = Categorical(self.model.anchor.new_ones(count))
        return pyro.sample(site, choice, infer={"is_auxiliary": True})
