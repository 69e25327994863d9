"""What the guides of a `BayesianNetwork` share."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import cast

import torch
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor, nn
from torch.distributions import Distribution, kl_divergence

from pyrobcnn import rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.bound import averaged, check_is_density, log_likelihoods
from pyrobcnn.guides.prior_checks import check_covers_weights, refuse_learned
from pyrobcnn.latent import Group, Request
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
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
        self.check_prior()
        self.loc = NamedTensors({name: model.net.get_parameter(name) for name in model.weight_names})
        self._footprints: dict[Hashable, Footprint] = {}
        if model.likelihood.shifts_start:
            self.started = False

    def check_prior(self) -> None:
        """Raise if the family cannot honour the model's prior. It runs before the guide has parameters."""
        check_covers_weights(self.model)
        if type(self).distributions is NetworkGuide.distributions:
            refuse_learned(self.model, type(self).__name__)

    @property
    def num_weights(self) -> int:
        """How many numbers have a prior."""
        return sum(mean.numel() for mean in self.mean_weights().values())

    def mean_weights(self) -> dict[str, Tensor]:
        """The mean of each weight, under its name in the network."""
        return self.loc.by_name()

    def distributions(self) -> dict[str, TorchDistribution]:
        """The variational distribution q of each weight that has a prior.

        Returns:
            For each name in `mean_weights`, a distribution with `rsample`, whose event is the whole weight.
        """
        means = self.mean_weights()
        return {name: Delta(w, event_dim=w.ndim, validate_args=False) for name, w in means.items()}

    def noise(self, *, joint: bool) -> Noise:
        """The part of q that acts on the activations, as masks do.

        Args:
            joint: Whether all rows share one draw of it, so that a pass is one function.

        Returns:
            What a pass runs with. The default adds nothing.
        """
        return Noise()

    def training_noise(self) -> Noise:
        """What the model runs with under SVI. A family may put a better estimator of the same q here."""
        return self.noise(joint=False)

    def extra_kl(self) -> Tensor | None:
        """The scalar that the KL holds beyond that of `distributions`, or None if there is no more."""
        return None

    def drawn_weights(self, x: Inputs, joint: bool) -> dict[str, TorchDistribution]:
        """The distributions of the weights that prediction has to sample."""
        # Building the point masses would cost more than a small pass.
        if type(self).distributions is NetworkGuide.distributions:
            return {}
        return {name: q for name, q in self.distributions().items() if not isinstance(q, Delta)}

    def prediction_noise(self, x: Inputs, num_draws: int, joint: bool) -> tuple[Weights, Noise]:
        """Draw what differs between the passes of a prediction.

        Args:
            x: The rows to predict.
            num_draws: T.
            joint: Whether each draw must be one function across the rows.

        Returns:
            The weights that differ between draws, each [T, *shape], and the noise to run them with. The other
            weights stay at their means.
        """
        drawn = self.drawn_weights(x, joint)
        stacked = {name: q.rsample(torch.Size([num_draws])) for name, q in drawn.items()}
        return stacked, self.noise(joint=joint)

    def noisy_layers(self) -> Collection[str]:
        """The layers at which randomness enters a pass, so that prediction can size its chunks."""
        return self.model.layer_names

    def varies_only(self, layer: str) -> bool:
        return set(self.noisy_layers()) <= {layer}

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> Iterator[int]:
        """Move the last bias to where the likelihood wants the output to start."""
        likelihood = self.model.likelihood
        bias = self.mean_weights().get(f"{self.model.survey(x).ending}.bias")
        if likelihood.shifts_start and bias is not None and bias.shape == self.model.output_shape(x):
            with torch.no_grad():
                f = self.at_mean(self.model.inputs(x))[0]
                bias += likelihood.starting_shift(f, y)
        yield 1

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        trains = y is not None and torch.is_grad_enabled()
        self.take_model(trains=trains)
        expose("guide", self.named_parameters())
        hint = self.training_noise()
        for name, q in self.distributions().items():
            sample_with_hint(f"net.{name}", q, hint)
        extra = None if y is None else self.extra_kl()
        if extra is not None:
            add_term("extra_kl", extra)
        if not trains:  # SVI has the hint
            noise = self.noise(joint=True)
            if type(noise) is not Noise:
                self.model.offer(self, noise)

    def draw(self, x: Inputs, group: Group) -> Tensor:
        stacked, noise = self.prediction_noise(x, len(group.indices), group.joint)
        return self.model.run_many(x, self.mean_weights(), stacked, noise, len(group.indices))

    def carry(self, x: Inputs, means: Weights, variances: Weights) -> Tensor:
        """Propagate means and variances through the network, for independent weights under `noise`.

        Args:
            x: N rows.
            means: The mean of each weight.
            variances: The variance of each weight that has one.

        Returns:
            What `by_moments` gives: points, [S, N, ...], that have the mean, variance and skewness of f.
        """
        noise = self.noise(joint=False)
        inner = noise.inner_dropout and self.model.runner.inner_dropout(x)
        if inner:
            raise ValueError(
                f"predict_by_moments has no rule for the dropout inside {min(inner)!r}. Use predict."
            )
        carried = Carried(noise, variances, self.model.runner.output)
        self.model.run(x, means, carried)
        likelihood = self.model.likelihood
        class_dim = (likelihood.class_dim or 1) if type(likelihood) is CategoricalLikelihood else None
        return points(carried.result, class_dim)[:, : rows.count(x)]

    def log_evidence(self, x: Inputs, y: Tensor) -> Tensor:
        """The ELBO, with the whole KL of `distributions`. It is a bound only if those are all of q."""
        families = self.distributions()
        has_points = any(isinstance(q, Delta) for q in families.values())
        if has_points or type(self.noise(joint=False)) is not Noise:
            raise ValueError(
                f"{type(self).__name__} puts its mass on single values of the weights, so its KL to the "
                "prior is infinite, and its loss is no bound on the evidence. Use MeanFieldGuide or "
                "LaplaceGuide, or compare scores on held-out rows."
            )
        check_is_density(self.model.likelihood)

        def estimates(num_draws: int) -> Tensor:
            request = Request(num_draws)
            total = y.new_zeros(num_draws, dtype=torch.float64)
            for some in rows.slices(len(y), self.rows_at_once(x, request)):
                groups = self.predict_f(rows.take(x, some), request).marginals()
                total += torch.cat([log_likelihoods(self.model.likelihood, g.mean, y[some]) for g in groups])
            for name, q in families.items():
                total -= _kl_estimates(q, self.model.prior(name), num_draws)
            return total

        return averaged(estimates, len(y))

    def at_mean(self, x: Inputs) -> Tensor:
        f = self.model.run(x, self.mean_weights(), Noise())[0]
        return f[None]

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


def weight_kl(q: Distribution, prior: Distribution, drawn: Tensor | None = None) -> Tensor:
    """KL(q ‖ prior): in closed form where there is one, and otherwise from `drawn`, or from a new draw."""
    try:
        return kl_divergence(q, prior)
    except NotImplementedError:
        drawn = q.rsample() if drawn is None else drawn
        return q.log_prob(drawn) - prior.log_prob(drawn)


def _kl_estimates(q: Distribution, prior: Distribution, count: int) -> Tensor:
    """The KL itself, or that many estimates of it, made one by one to bound the memory."""
    try:
        return kl_divergence(q, prior)
    except NotImplementedError:
        return torch.stack([weight_kl(q, prior) for _ in range(count)])
