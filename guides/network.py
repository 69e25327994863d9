"""What the guides of a `BayesianNetwork` share."""

from collections.abc import Collection, Mapping

from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn

from pyrobcnn.guides.base import Footprint, Guide, Recipe
from pyrobcnn.models.likelihoods import CategoricalLikelihood
from pyrobcnn.models.network import BayesianNetwork
from pyrobcnn.passes.draws import Weights, in_parallel
from pyrobcnn.passes.noise import Noise
from pyrobcnn.sites import add_term, expose, sample_with_hint


class NamedTensors(nn.ParameterDict):
    """Parameters under a network's dotted names, which a module's own keys cannot hold."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self["/" + name.replace(".", "/")] = nn.Parameter(tensor.detach().clone())

    def by_name(self) -> dict[str, Tensor]:
        return {key[1:].replace("/", "."): tensor for key, tensor in self.items()}


class NetworkGuide(Guide):
    """A mean for each weight that has a prior, starting from the network's own.

    On its own this is a point estimate. A family overrides what it adds to that.
    """

    suits = BayesianNetwork
    model: BayesianNetwork

    def __init__(self, model: BayesianNetwork) -> None:
        super().__init__(model)
        self.loc = NamedTensors({name: model.net.get_parameter(name) for name in model.weight_names})

    def mean_weights(self) -> dict[str, Tensor]:
        """The mean of each weight, under its name in the network."""
        return self.loc.by_name()

    def distributions(self) -> dict[str, TorchDistribution]:
        """q of each weight."""
        means = self.mean_weights()
        return {name: Delta(w, event_dim=w.ndim, validate_args=False) for name, w in means.items()}

    def training_noise(self) -> Noise:
        """The estimator that the model uses under SVI."""
        return Noise()

    def extra_kl(self) -> Tensor | None:
        """What the KL holds beyond that of `distributions`."""
        return None

    def prediction_noise(self, x: Tensor, num_draws: int, joint: bool) -> tuple[Weights, Noise]:
        """The weights that differ between draws, stacked, and the noise to run them with."""
        return {}, Noise()

    def noisy_layers(self) -> Collection[str]:
        """The layers at which randomness enters a pass."""
        return ()

    def forward(self, x: Tensor, y: Tensor | None = None) -> None:
        expose("guide", self.named_parameters())
        noise = self.training_noise()
        for name, q in self.distributions().items():
            sample_with_hint(f"net.{name}", q, noise)
        if y is not None and (extra := self.extra_kl()) is not None:
            add_term("extra_kl", extra)

    def draw(self, x: Tensor, num_draws: int, *, joint: bool) -> Tensor:
        self.model.survey(x)  # before vmap, under which it could not run
        means = self.mean_weights()
        stacked, noise = self.prediction_noise(x, num_draws, joint)
        return in_parallel(lambda drawn: self.model.run(x, {**means, **drawn}, noise)[0], stacked, num_draws)

    def at_mean(self, x: Tensor) -> Tensor:
        return self.model.run(x, self.mean_weights(), Noise())[0]

    def footprint(self, x: Tensor, *, joint: bool) -> Footprint:
        survey, noisy = self.model.survey(x), self.noisy_layers()
        first = next((i for i, (name, _) in enumerate(survey.calls) if name in noisy), len(survey.calls))
        sizes = [size for _, size in survey.calls]
        return Footprint(max([x[0].numel(), *sizes]), max([survey.num_outputs, *sizes[first:]]))

    def recipe(self) -> Recipe:
        classifies = isinstance(self.model.likelihood, CategoricalLikelihood)
        return Recipe(lr=3e-3 if classifies else 1e-2, batch_size=128, steps=1000, min_epochs=10)
