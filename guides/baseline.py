"""The guide of the GPyTorch baselines."""

from collections.abc import Iterable

from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.base import Recipe
from pyrobcnn.guides.gp import GPGuide
from pyrobcnn.latent import Group, Request
from pyrobcnn.models.gp.baseline import Baseline
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term

_JOINT_ROWS = 256  # that are drawn together, where only their marginals are asked for


class BaselineGuide(GPGuide):
    """The guide of `ExactGP`, `SGPR` and `SVGP`. GPyTorch holds their posterior, so it learns nothing.

    Args:
        model: The model to guide.
        restarts: How many starts `fit` tries. The default is 4 for one or two inputs, and 1 for more.
    """

    suits = Baseline
    model: Baseline

    def __init__(self, model: Baseline, *, restarts: int | None = None) -> None:
        super().__init__(model, restarts)

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        self.take_model(trains=False)
        kl = None if y is None else self.model.kl()
        if kl is not None:
            add_term("extra_kl", kl)

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        self.model.reset(x, y, weights)

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        self.model.condition(x, y, weights)

    def finish(self, batches: Iterable[tuple[Inputs, ...]]) -> None:
        super().finish(batches)
        self.model.finish()

    def moments(self, x: Inputs) -> tuple[Tensor, Tensor]:
        return self.model.moments(x)

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        """A whole function needs the covariance of all the rows, so it cannot be drawn in chunks."""
        return _JOINT_ROWS if request.return_samples and not request.joint else rows.count(x)

    def draw(self, x: Inputs, group: Group) -> Tensor:
        return self.model.sample_f(x, [len(group.indices)])

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        return Footprint(self.model.num_inputs, self.model.num_outputs)

    def recipe(self) -> Recipe:
        if self.model.takes_minibatches:
            return Recipe(lr=0.05, batch_size=1024, steps=600, min_epochs=10)
        return Recipe(lr=1.0, batch_size=None, steps=4, lbfgs=True)
