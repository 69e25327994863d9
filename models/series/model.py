"""GPs of trend and season, one for each series of a table, whose variance keeps growing with the horizon."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyro
import torch
from numpy.typing import NDArray
from pyro.distributions import Categorical, InverseGamma, Normal
from torch import Tensor

from pyrobcnn import checks, rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.likelihoods.linked import LinkedLikelihood
from pyrobcnn.models.base import Model
from pyrobcnn.models.series import evidence, prior
from pyrobcnn.models.series.forecasting import Forecaster
from pyrobcnn.models.series.panel import Panel
from pyrobcnn.models.series.population import Population
from pyrobcnn.models.series.scales import Scales
from pyrobcnn.models.series.state_space import Columns, Particles, StateSpace
from pyrobcnn.models.series.structure import Structure
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term, outer_plates, record


class SeriesGP(Model):
    """In each series, f is a trend, a short memory, slowly changing seasons, and a line in other inputs.

    Each of G series has its own hyperparameters, at the site "hyper", its own scale, at "variance", and its
    own choice of warp, at "warp". Given those, f is Gaussian, and a Kalman filter gives its posterior and the
    evidence in O(N). The model takes x and y in the user's units.

    Args:
        num_inputs: Q, the columns of x.
        time: The column of time.
        structure: The clock, the seasons and the special days.
        keys: The columns whose codes tell the series apart.
        others: The columns of the other inputs.
        whole: Whether the targets are whole numbers.
        bounded: Whether they are of a kind that is never negative.
        damped: Whether the slope returns to 0.
    """

    holds_rows = True
    space: StateSpace

    def __init__(
        self,
        num_inputs: int,
        *,
        time: int,
        structure: Structure,
        keys: Sequence[int] = (),
        others: Sequence[int] = (),
        whole: bool = False,
        bounded: bool = False,
        damped: bool = True,
    ) -> None:
        super().__init__(LinkedLikelihood(whole), None)
        self.num_inputs = checks.count("num_inputs", num_inputs)
        self.columns = Columns(time, [*keys], [*others])
        self.structure = Structure.from_saved(*structure)
        self.whole = whole
        self.bounded = bounded
        self.damped = damped
        self.expects_novelty = not others
        self.double()

    def start(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        """Keep the training rows, on which every prediction rests."""
        targets = y.flatten().double().cpu().numpy()
        counts = np.ones_like(targets) if weights is None else weights.double().cpu().numpy()
        panel, _ = Panel.of(as_array(x), targets, counts, self.columns.time, self.columns.keys)
        self.keep(panel)

    def keep(self, panel: Panel) -> None:
        """As `start`, for rows that are already sorted into series."""
        scales = self.scales_of(panel)
        population = Population.of(panel, scales, self.structure, self.columns.time)
        self._hold(panel, scales, population)

    def scales_of(self, panel: Panel) -> Scales:
        """The units of each series, which its outliers do not sway."""
        return Scales.of(panel, panel.x[:, self.columns.others], bounded=self.bounded, whole=self.whole)

    def get_extra_state(self) -> dict[str, dict[str, Tensor]]:
        """The training rows and what was learned beside the particles, which are saved with the model."""
        if not hasattr(self, "space"):
            return {}
        space = self.space
        parts = {
            "panel": vars(space.panel),
            "scales": space.scales._asdict(),
            "population": vars(space.population),
        }
        return {
            part: {name: torch.as_tensor(own) for name, own in fields.items()}
            for part, fields in parts.items()
        }

    def set_extra_state(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        arrays = {
            part: {name: own.cpu().numpy() for name, own in fields.items()} for part, fields in state.items()
        }
        self._hold(Panel(**arrays["panel"]), Scales(**arrays["scales"]), Population(**arrays["population"]))

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        """Given y, it scores the rows that `start` was given."""
        sites = self._sample_sites()
        particles = Particles.of_draws(*sites)
        if y is not None:
            log_likelihood = evidence.log_likelihood(self.space, particles, self.anchor.device)
            return add_term("y", log_likelihood.reshape(sites.variance.shape[:-1]))
        forecaster = Forecaster(self.space, particles, self.anchor.device)
        asked = as_array(x)
        with self.rows(x, None):
            shape = (*outer_plates(), -1, 1)
            f = forecaster.paths(asked, 1)[0]
            record("f", f.reshape(shape), event_dim=1)
            noise, link = forecaster.noise_and_link(asked)
            targets = link.targets(f + noise * forecaster.errors(asked)(len(f)))
            record("y", targets.reshape(shape), event_dim=1)
        return None

    def output_shape(self, x: Inputs) -> torch.Size:
        inputs = rows.single(x, "A series")
        if inputs.shape[1:] != (self.num_inputs,):
            raise ValueError(f"x must have shape [rows, {self.num_inputs}], but has {list(inputs.shape)}.")
        if inputs.requires_grad and torch.is_grad_enabled():
            raise ValueError("The model of a series has no gradient with respect to x. Use method='exact'.")
        return torch.Size([1])

    def compared_columns(self, x: Tensor) -> Tensor:
        """Every forecast is novel in time, which would hide that another input is."""
        return x[:, self.columns.others or [self.columns.time]]

    def footprint(self, x: Inputs) -> Footprint:
        return Footprint(self.space.num_states, 1)

    def settings(self) -> dict[str, object]:
        kinds = {"whole": self.whole, "bounded": self.bounded, "damped": self.damped}
        return {"num_inputs": self.num_inputs, "structure": self.structure, **self.columns._asdict(), **kinds}

    def _hold(self, panel: Panel, scales: Scales, population: Population) -> None:
        self.space = StateSpace(
            self.columns, self.structure, self.whole, self.damped, panel, scales, population
        )

    def _sample_sites(self) -> "_Sites":
        population = self.space.population
        kinds = self.space.scales.is_censored.astype(int), population.is_young.astype(int)
        loc, spread = self._tensor(population.hyper[kinds]).unbind(1)
        hyper = pyro.sample("hyper", Normal(loc, spread).to_event(2))
        degrees, guess = self._tensor(population.scale).unbind(1)
        rate = degrees * guess**2 / (2 * prior.step_variance(hyper))
        variance = pyro.sample("variance", InverseGamma(degrees / 2, rate).to_event(1))
        warp = pyro.sample("warp", Categorical(self._tensor(population.warps[kinds])).to_event(1))
        return _Sites(hyper, variance, warp)

    def _tensor(self, values: NDArray) -> Tensor:
        return torch.from_numpy(values).to(self.anchor)


class _Sites(NamedTuple):
    hyper: Tensor  # [..., G, H]
    variance: Tensor  # [..., G]
    warp: Tensor  # [..., G]


def as_array(x: Inputs) -> NDArray:
    """The rows in NumPy, where they are sorted into series and looked up in the calendar."""
    return rows.single(x, "A series").detach().double().cpu().numpy()
