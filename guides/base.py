"""What `fit`, `Posterior` and the file format ask of a guide."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from pyrobcnn.models.base import Model


class Recipe(NamedTuple):
    """The defaults of `fit` for one guide."""

    lr: float
    batch_size: int | None  # None is the whole data set
    steps: int  # the default number of epochs gives at least this many steps
    min_epochs: int = 1
    lbfgs: bool = False


class Footprint(NamedTuple):
    """The sizes of the widest tensors in prediction, from which it chooses its chunks."""

    per_row: int  # before anything random
    per_row_and_draw: int
    per_draw: int = 0  # sampled weights


class Guide(nn.Module):
    """A variational family for one model. It holds its parameters itself, not in Pyro's store."""

    suits: ClassVar[type[Model]]
    model: Any

    def __init__(self, model: Model) -> None:
        super().__init__()
        if not isinstance(model, self.suits):
            raise TypeError(
                f"{type(self).__name__} is a guide for a {self.suits.__name__} model, but got a "
                f"{type(model).__name__}. Wrap a plain network in BayesianNetwork. A SpectralGP takes "
                "VSSGPGuide or FactorisedGuide, and ExactGP, SGPR and SVGP take BaselineGuide."
            )
        self.__dict__["model"] = model  # not a submodule: the model's parameters are its own

    def forward(self, x: Tensor, y: Tensor | None = None) -> None:
        """The Pyro guide."""
        raise NotImplementedError

    def draw(self, x: Tensor, num_draws: int, *, joint: bool) -> Tensor:
        """Draws of f, [T, N, D]. If `joint`, each is one function, which the seed alone decides."""
        raise NotImplementedError

    def at_mean(self, x: Tensor) -> Tensor:
        """f at the mean weights, [N, D]."""
        raise NotImplementedError

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """The mean and variance of f, each [N, D], if they have a closed form."""
        return None

    def footprint(self, x: Tensor, *, joint: bool) -> Footprint:
        raise NotImplementedError

    def recipe(self) -> Recipe:
        raise NotImplementedError

    def check(self, x: Tensor) -> None:
        """Raise if the guide cannot work on rows like those of `x`."""

    def condition(self, x: Tensor, y: Tensor) -> None:
        """Update what the guide solves for and does not learn. `fit` calls this after each step."""

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments after the model, as JSON values."""
        return {}
