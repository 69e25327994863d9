"""The Laplace approximation around a network's trained weights."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

import pyro
import torch
import torch.distributed as dist
from pyro.distributions import Delta, Normal
from torch import Tensor, nn

from pyrobcnn import checks, rows
from pyrobcnn.devices import is_out_of_memory
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.all_layers import MOST_WEIGHTS, AllLayers, is_affordable
from pyrobcnn.guides.base import Recipe
from pyrobcnn.guides.bound import check_is_density
from pyrobcnn.guides.evidence import tuned
from pyrobcnn.guides.last_layer import LastLayer, layer_prior
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.guides.noise_level import fit_noise, noise_parameters
from pyrobcnn.guides.prior_checks import check_covers_weights, gaussian_moments, refuse_learned
from pyrobcnn.latent import Gaussians, Latent, Marginals, Request
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.messages import warn
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.layers import layer_order
from pyrobcnn.passes.linearised import Linearised
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs

_MOST_FOR_FULL = 2048  # weights
_MOST_IN_A_FACTOR = 8192
_ROWS_AT_ONCE = 128

Batches = Iterable[tuple[Inputs, ...]]


class LaplaceGuide(NetworkGuide):
    """A Gaussian around the weights that a trained network already has.

    Where the size allows, it covers all the weights, and predicts with the network linearised in them. That
    widens in the gaps of the data. Otherwise it covers the last layer. `is_linearised` says which it did.

    `fit` changes no weight, and reads the data once to measure the likelihood's curvature. Given
    `epochs`, it first trains the network as `PointGuide` would. So does a loop of your own, after
    which you call `finish([(x, y)])`.

    Args:
        model: The model to guide. The weights that this guide covers need Gaussian priors.
        tune_prior: If true, choose a factor on the prior's scale by the evidence, and with it one on the
            curvature. If false, this is the textbook approximation. By default it tunes both, but keeps to a
            prior that you have stated.
        layer: The dense layer to cover alone, by default the last to run. It must meet each row once.
        covariance: For that layer, "full" or "kronecker". By default it is full for up to 2,048 weights.
        all_layers: Whether to cover all the weights where the size allows. By default it does, unless you
            give `layer` or `covariance`.
    """

    start_rows = 4096
    left: Tensor
    right: Tensor
    spreads: Tensor  # along each of the directions left ⊗ right
    root: Tensor | None  # in their place for all the weights: R, [K, P], with the covariance RᵀR
    prior_precision: Tensor  # of the layer's first weight. It is 0 until the curvature is measured

    def __init__(
        self,
        model: BayesianNetwork,
        *,
        tune_prior: bool | None = None,
        layer: str | None = None,
        covariance: str | None = None,
        all_layers: bool | None = None,
    ) -> None:
        super().__init__(model)
        self.started = not noise_parameters(model.likelihood)  # if it has some, each fit sets them anew
        self.tune_prior = tune_prior
        self.all_layers = layer is None and covariance is None if all_layers is None else all_layers
        self.layer = _dense_layer(model, layer)
        self._is_training = False
        own_names = (_of(self.layer, "weight"), _of(self.layer, "bias"))
        self.names = [name for name in own_names if name in model.weight_names]
        self._check_gaussian_prior()
        mean = self._mean()
        outputs, features = mean.shape
        if covariance is None:
            covariance = "full" if outputs * features <= _MOST_FOR_FULL else "kronecker"
        self.covariance = checks.choice("covariance", covariance, ("full", "kronecker"))
        sizes = (1, outputs * features) if covariance == "full" else (outputs, features)
        if max(sizes) > _MOST_IN_A_FACTOR:
            fix = "covariance='kronecker'" if covariance == "full" else "MeanFieldGuide on that layer"
            raise ValueError(
                f"The {covariance} covariance of {self.layer} needs a matrix of side {max(sizes):,}, and the "
                f"limit is {_MOST_IN_A_FACTOR:,}. Use {fix}."
            )
        self.register_buffer("left", mean.new_zeros(sizes[0], sizes[0]))
        self.register_buffer("right", mean.new_zeros(sizes[1], sizes[1]))
        self.register_buffer("spreads", mean.new_zeros(sizes))
        self.register_buffer("root", None)
        self.register_buffer("prior_precision", mean.new_zeros(()))

    @property
    def is_linearised(self) -> bool:
        """Whether the Gaussian covers all the weights, and not one layer alone."""
        return self.root is not None

    @property
    def prior_scale(self) -> float:
        """The standard deviation of the prior that the Gaussian rests on, in `layer`."""
        return float(self.prior_precision.rsqrt()) if self.prior_precision else self._models_scale()

    def check_prior(self) -> None:
        check_covers_weights(self.model)

    def recipe(self) -> Recipe:
        return super().recipe()._replace(steps=0, min_epochs=0)

    def check(self, x: Inputs) -> None:
        if self.names[0] not in self.model.survey(x).dense or len(self.model.output_shape(x)) > 1:
            raise ValueError(
                f"LaplaceGuide needs a last layer that gives one vector for each row, which {self.layer} "
                "does not. Name another as `layer`, or for pixels and tokens use MeanFieldGuide."
            )

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> Iterator[int]:
        """A trained network brings no noise level, so fit that to its residuals."""
        if noise_parameters(self.model.likelihood):
            with torch.no_grad():
                chunks = rows.slices(len(y), _ROWS_AT_ONCE)
                f = torch.cat([self.at_mean(rows.take(x, some))[0] for some in chunks])
            fit_noise(self.model.likelihood, f, y, weights)
        yield 1

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        if y is not None:
            refuse_learned(self.model, "A point estimate, which LaplaceGuide trains first,")
            return super().forward(x, y, weights)
        self.take_model(trains=False)
        shape = self._standard_shape()
        standard = Normal(self.anchor.new_zeros(shape), 1.0).to_event(len(shape))
        drawn = self._weights_from(pyro.sample("laplace", standard, infer={"is_auxiliary": True}))
        for name, mean in self.mean_weights().items():
            pyro.sample(f"net.{name}", Delta(drawn.get(name, mean), event_dim=mean.ndim))
        if self.is_linearised:
            self.model.offer(self, self._pass())
        return None

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        """A step makes the curvature stale. Until `finish`, validation scores the point estimate."""
        self._is_training = True
        self._take_root(None)
        self.spreads.zero_()
        self.prior_precision.zero_()

    @torch.no_grad()
    def finish(self, batches: Batches) -> None:
        """Measure the curvature on the training data, and set the Gaussian from it.

        Args:
            batches: Tuples (x, y) or (x, y, weights), which together hold each training row once.
        """
        model = self.model
        self.take_model(trains=bool(model.priors.learned))
        curvature = self._curvature(iter(batches))
        if not self._is_training:
            _warn_if_untrained(curvature.f, curvature.y, model.likelihood)
        alpha, beta = (1.0, 1.0) if self.tune_prior is False else self._tune(curvature)
        if isinstance(curvature, AllLayers):
            self._take_root(curvature.root(alpha, beta).to(self.anchor))
            found: Iterable[Tensor] = [self.anchor] * 3
        else:
            self._take_root(None)
            found = curvature.gaussian(alpha, beta)
        for buffer, values in zip((self.left, self.right, self.spreads), found, strict=True):
            buffer.copy_(values)
        self.prior_precision.fill_(alpha / self._models_scale() ** 2)
        covered = model.weight_names if self.is_linearised else self.names
        if model.priors.log_factors is not None and model.priors.learned.keys() >= set(covered):
            layers = list({model.priors.learned[name] for name in covered})
            model.priors.log_factors[layers] -= math.log(alpha) / 2  # the model keeps what it has learned
        self._is_training = False

    def log_evidence(self, x: Inputs, y: Tensor) -> Tensor:
        """Laplace's estimate, under the prior that the Gaussian rests on. It is no bound.

        With Gaussian noise it is the exact evidence of the linearised network. If only one layer is covered,
        it is the evidence of that layer given the others. Those were fitted to the same rows and cost
        nothing, so it can then compare priors on one network, and not two networks.
        """
        self._check_is_measured()
        check_is_density(self.model.likelihood)
        alpha = float(self.prior_precision) * self._models_scale() ** 2
        batches = [(x, self.model.tensor(y))]
        if not self.is_linearised:
            return self._last_layer(batches).log_evidence(alpha)
        if not is_affordable(len(y) * self.model.output_shape(x).numel(), self.num_weights):
            raise ValueError("These are more rows than the guide was fitted to. Pass its training rows.")
        return AllLayers(self.model, self.mean_weights(), batches).log_evidence(alpha)

    def predict_f(self, x: Inputs, request: Request) -> Latent:
        """The linearised f is Gaussian. With Gaussian noise, so is the prediction, which needs no draws."""
        if not self._has_closed_form(request):
            return super().predict_f(x, request)
        return Gaussians(partial(self._marginals, x), self._draws(x, request))

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        most = super().rows_at_once(x, request)
        if not self._has_closed_form(request):
            return most
        of_root = replace(request, num_samples=self._standard_shape()[0], subset=None)
        return min(most, super().rows_at_once(x, of_root))

    def prediction_noise(self, x: Inputs, num_draws: int, joint: bool) -> tuple[Weights, Noise]:
        """Draws come in opposite pairs, so that their mean is the network's own and its labels hold."""
        num_pairs = (num_draws + 1) // 2
        half = self.anchor.new_empty(num_pairs, *self._standard_shape()).normal_()
        standard = torch.stack([half, -half], 1).flatten(0, 1)[:num_draws]
        return self._weights_from(standard), self._pass()

    def noisy_layers(self) -> Collection[str]:
        return self.model.layer_names if self.is_linearised else (self.layer,)

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        per_draw = self.num_weights if self.is_linearised else self.spreads.numel()
        return super().footprint(x, joint=joint)._replace(per_draw=per_draw)

    def settings(self) -> dict[str, object]:
        return {
            "tune_prior": self.tune_prior,
            "layer": self.layer,
            "covariance": self.covariance,
            "all_layers": self.all_layers,
        }

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> object:
        """Only a guide that is linearised has a `root`."""
        saved = state_dict.get("root")
        self._take_root(None if saved is None else self.anchor.new_empty(len(saved), self.num_weights))
        return super().load_state_dict(state_dict, strict, assign)

    def _check_gaussian_prior(self) -> None:
        layer_prior(self.model, self.names)
        learned = self.model.priors.learned.keys()
        if learned and self.tune_prior is False:
            raise ValueError(
                "The model's prior is learned, by tuning it. Leave out `tune_prior`, or state one."
            )
        if 0 < len(learned & self.names) < len(self.names):
            raise ValueError(f"LaplaceGuide learns one scale for all of {self.layer}. Name that in `prior`.")

    def _check_is_measured(self) -> None:
        if not self.prior_precision:
            raise ValueError(
                "This LaplaceGuide has not measured its curvature. Pass the training data to "
                "fit(model, guide, data), or after a loop of your own to guide.finish([(x, y)])."
            )

    def _curvature(self, batches: Iterator[tuple[Inputs, ...]]) -> AllLayers | LastLayer:
        """Read the rows for all the layers, and turn to the last alone as soon as they prove too many."""
        is_shared_out = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        has_more = self.names != self.model.weight_names
        if not (self.all_layers and has_more) or self.num_weights > MOST_WEIGHTS or is_shared_out:
            return self._last_layer(batches)
        held = []
        num_outputs = 0
        for batch in batches:
            held.append(tuple(map(self.model.inputs, batch)))
            num_outputs += rows.count(batch) * self.model.output_shape(held[-1][0]).numel()
            if not is_affordable(num_outputs, self.num_weights):
                return self._last_layer(chain(held, batches))
        if not self._can_linearise(rows.take(held[0][0], slice(2))):
            return self._last_layer(held)
        return AllLayers(self.model, self.mean_weights(), held)

    def _last_layer(self, batches: Batches) -> LastLayer:
        return LastLayer(self.model, self.mean_weights(), self.names, self.covariance == "full", batches)

    def _can_linearise(self, x: Inputs) -> bool:
        try:
            self.model.run(x, self.mean_weights(), Linearised(self.mean_weights()))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            warn(
                f"Torch cannot linearise this network, so LaplaceGuide covers only {self.layer}. Pass "
                f"layer={self.layer!r} to say that you mean this. Torch says: {str(error)[:120]}"
            )
            return False
        return True

    def _tune(self, curvature: AllLayers | LastLayer) -> tuple[float, float]:
        """The factors α on the prior's precision and β on the curvature. It first learns layers' scales."""
        priors = self.model.priors
        covered = self.model.weight_names if isinstance(curvature, AllLayers) else self.names
        if isinstance(curvature, AllLayers) and priors.log_factors is not None:
            priors.log_factors.add_(curvature.learn_scales(priors.learned).log().to(self.anchor))
        is_learned = [name in priors.learned for name in covered]
        is_stated = any(map(self.model.states_prior, covered)) and not self.tune_prior
        keep_prior = not all(is_learned) if any(is_learned) else is_stated
        return tuned(curvature.tuning(), self.model.likelihood, keep_prior=keep_prior)

    def _has_closed_form(self, request: Request) -> bool:
        is_gaussian = self.is_linearised and self.model.likelihood.gaussian_noise() is not None
        return is_gaussian and request.approximation == "sampling"

    def _marginals(self, x: Inputs) -> Marginals:
        """The variance of f is ‖J Rᵀ‖², which takes a pass for each row of the root R."""
        assert self.root is not None
        mean = self.at_mean(x)
        variance = torch.zeros_like(mean)
        for offsets in self.root.split(self._group_size(x, len(self.root), False)):
            f = self.model.run_many(x, {}, self._moved_by(offsets), self._pass(), len(offsets))
            variance = variance + (f - mean).square().sum(0)
        return Marginals(mean, variance)

    def _moved_by(self, offsets: Tensor) -> dict[str, Tensor]:
        """All the weights, from their offsets laid end to end, which may have leading dimensions."""
        means = self.mean_weights()
        parts = offsets.split([mean.numel() for mean in means.values()], -1)
        return {
            name: mean + part.reshape(offsets.shape[:-1] + mean.shape)
            for (name, mean), part in zip(means.items(), parts, strict=True)
        }

    def _take_root(self, root: Tensor | None) -> None:
        if (root is None) != (self.root is None):
            self._footprints.clear()
        self.root = root

    def _models_scale(self) -> float:
        _, scale = gaussian_moments(self.model, self.names[0])
        return float(scale[0, 0])

    def _mean(self) -> Tensor:
        """The layer's weights, with any bias as a last column."""
        means = self.mean_weights()
        return torch.column_stack([means[name] for name in self.names])

    def _pass(self) -> Noise:
        return Linearised(self.mean_weights()) if self.is_linearised else Noise()

    def _standard_shape(self) -> torch.Size:
        return self.spreads.shape if self.root is None else self.root.shape[:1]

    def _weights_from(self, standard: Tensor) -> dict[str, Tensor]:
        """The weights that it covers, from standard normal draws that may have leading dimensions."""
        if not self._is_training:
            self._check_is_measured()
        if self.root is not None:
            return self._moved_by(standard @ self.root)
        mean = self._mean()
        width = self.mean_weights()[self.names[0]].shape[1]
        offsets = self.left @ (standard * self.spreads) @ self.right.T
        drawn = mean + offsets.reshape(*standard.shape[:-2], *mean.shape)
        return dict(zip(self.names, (drawn[..., :width], drawn[..., -1]), strict=False))


def _warn_if_untrained(f: Tensor, y: Tensor, likelihood: Likelihood) -> None:
    own = likelihood.log_likelihood(f, y)
    shuffled = likelihood.log_likelihood(f, y[torch.randperm(len(y))])
    gains = (own - shuffled)[own != shuffled]
    if len(gains) >= 30 and gains.mean() < 0.05:
        warn(
            "The network fits these targets hardly better than shuffled ones, and LaplaceGuide does not "
            "train it. Give it trained weights, such as an earlier posterior's `model`, or pass `epochs`."
        )


def _of(layer: str, parameter: str) -> str:
    return f"{layer}.{parameter}" if layer else parameter


def _dense_layer(model: BayesianNetwork, layer: str | None) -> str:
    dense = [name for name in model.layer_names if isinstance(model.net.get_submodule(name), nn.Linear)]
    usable = [name for name in dense if _of(name, "weight") in model.weight_names]
    if layer is None:
        layer = next(reversed(layer_order(model.net)), None)
    if layer is None or layer not in usable:
        fix = f"Name one as `layer`: {', '.join(usable[-10:])}." if usable else "Use MeanFieldGuide."
        raise ValueError(
            f"LaplaceGuide needs a dense layer whose weight has a prior, which {layer!r} is not. {fix}"
        )
    return layer
