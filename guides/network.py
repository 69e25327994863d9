"""What the guides of a `BayesianNetwork` share."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import cast

import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.base import Guide
from pyrobcnn.latent import Group, Request
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.moments.carrying import Carried
from pyrobcnn.passes.moments.points import NUM_POINTS, points
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term, expose, sample_with_hint
from pyrobcnn.torch_internals import tensor_stores


class NamedTensors(nn.ParameterDict):
    """Parameters under a network's dotted names, which a module's own keys cannot hold."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {name: "/" + name.replace(".", "/") for name in tensors}
        for name, key in self.names.items():
            self[key] = nn.Parameter(tensors[name].detach().clone())

    def by_name(self) -> dict[str, Tensor]:
        """The parameters under the network's own names."""
        parameters, _ = tensor_stores(self)
        return {name: cast(Tensor, parameters[key]) for name, key in self.names.items()}


class NetworkGuide(Guide):
    """A mean for each weight that has a prior, starting from the network's own.

    On its own this is a point estimate. A family states q in `distributions`, or in `noise` if its
    randomness is not in the weights. Training, `Predictive` and prediction all follow from those.
    """

    suits = BayesianNetwork
    model: BayesianNetwork

    def __init__(self, model: BayesianNetwork) -> None:
        super().__init__(model)
        self.loc = NamedTensors({name: model.net.get_parameter(name) for name in model.weight_names})
        self._footprints: dict[Hashable, Footprint] = {}
        if model.likelihood.shifts_start:
            self.started = False

    def mean_weights(self) -> dict[str, Tensor]:
        """The mean of each weight, under its name in the network."""
        return self.loc.by_name()

    def distributions(self) -> dict[str, TorchDistribution]:
        """q of each weight."""
        means = self.mean_weights()
        return {name: Delta(w, event_dim=w.ndim, validate_args=False) for name, w in means.items()}

    def noise(self, *, joint: bool) -> Noise:
        """The part of q that acts on the activations. If `joint`, all rows share one draw of it."""
        return Noise()

    def training_noise(self) -> Noise:
        """What the model runs with under SVI. A family may put a better estimator of the same q here."""
        return self.noise(joint=False)

    def extra_kl(self) -> Tensor | None:
        """What the KL holds beyond that of `distributions`."""
        return None

    def drawn_weights(self, x: Inputs, joint: bool) -> dict[str, TorchDistribution]:
        """q of the weights that prediction has to sample."""
        if (
            type(self).distributions is NetworkGuide.distributions
        ):  # building them costs more than a small pass
            return {}
        return {name: q for name, q in self.distributions().items() if not isinstance(q, Delta)}

    def prediction_noise(self, x: Inputs, num_draws: int, joint: bool) -> tuple[Weights, Noise]:
        """The weights that differ between draws, stacked, and the noise to run them with."""
        stacked = {
            name: q.rsample(torch.Size([num_draws])) for name, q in self.drawn_weights(x, joint).items()
        }
        return stacked, self.noise(joint=joint)

    def noisy_layers(self) -> Collection[str]:
        """The layers at which randomness enters a pass, so that prediction can size its chunks."""
        return self.model.layer_names

    def varies_only(self, layer: str) -> bool:
        return set(self.noisy_layers()) <= {layer}

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> Iterator[int]:
        """Move the last bias to where the likelihood wants the output to start."""
        bias = self.mean_weights().get(f"{self.model.survey(x).ending}.bias")
        if (
            self.model.likelihood.shifts_start
            and bias is not None
            and bias.shape == self.model.output_shape(x)
        ):
            with torch.no_grad():
                bias += self.model.likelihood.starting_shift(self.at_mean(self.model.inputs(x))[0], y)
        yield 1

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        trains = y is not None and torch.is_grad_enabled()
        self.take_model(trains=trains)
        expose("guide", self.named_parameters())
        hint = self.training_noise()
        for name, q in self.distributions().items():
            sample_with_hint(f"net.{name}", q, hint)
        if y is not None and (extra := self.extra_kl()) is not None:
            add_term("extra_kl", extra)
        if not trains and type(noise := self.noise(joint=True)) is not Noise:  # SVI has the hint
            self.model.offer(self, noise)

    def draw(self, x: Inputs, group: Group) -> Tensor:
        stacked, noise = self.prediction_noise(x, len(group.indices), group.joint)
        return self.model.run_many(x, self.mean_weights(), stacked, noise, len(group.indices))

    def carry(self, x: Inputs, means: Weights, variances: Weights) -> Tensor:
        """`by_moments`, for independent weights with those moments, under this family's masks."""
        noise = self.noise(joint=False)
        if noise.inner_dropout and (inner := self.model.runner.inner_dropout(x)):
            raise ValueError(
                f"predict_by_moments has no rule for the dropout inside {min(inner)!r}. Use predict."
            )
        self.model.run(x, means, carried := Carried(noise, variances, self.model.runner.output))
        return points(carried.result)[:, : rows.count(x)]

    def at_mean(self, x: Inputs) -> Tensor:
        return self.model.run(x, self.mean_weights(), Noise())[0][None]

    def means(self) -> dict[str, Tensor]:
        return {f"net.{name}": mean for name, mean in self.mean_weights().items()}

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        if request.approximation != "moments":
            return super().rows_at_once(x, request)
        # A rule holds about ten tensors at once. The last layer's covariance is a row's too.
        width = self.footprint(x, joint=False).per_row
        outputs = self.model.output_shape(x)
        covariance = outputs[0] * max(outputs[0], min(width, 4096)) if len(outputs) == 1 else 0
        widest = max(10 * width, NUM_POINTS * outputs.numel(), covariance)
        return Footprint(widest, 0).rows_at_once(1, self.model.anchor)

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        key = rows.signature(x), rows.device(x), joint
        if key not in self._footprints:
            drawn = self.drawn_weights(x, joint)
            self._footprints[key] = self.model.footprint(x, self.noisy_layers())._replace(
                per_draw=sum(q.shape().numel() for q in drawn.values()),
                in_turns=self.model.runner.takes_turns(x, drawn),
            )
        return self._footprints[key]
