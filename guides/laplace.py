"""The Laplace approximation in a network's last layer."""

from collections.abc import Collection, Iterable, Iterator
from typing import cast

import pyro
import torch
from pyro.distributions import Delta, Normal
from torch import Tensor, nn

from pyrobcnn import checks, rows
from pyrobcnn.devices import sized_for
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.base import Recipe
from pyrobcnn.guides.curvature import Full, Kronecker, Spectrum
from pyrobcnn.guides.evidence import Sample, Seen, tuned
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.messages import warn
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.layers import layer_order
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs

_MOST_FOR_FULL = 2048  # weights
_MOST_IN_A_FACTOR = 8192
_VALUES_AT_ONCE = 2**23
_ROWS_AT_ONCE = 128


class LaplaceGuide(NetworkGuide):
    """A Gaussian around the weights that a trained network's last layer already has.

    `fit` changes no weight, and reads the data once to measure the likelihood's curvature. Given
    `epochs`, it first trains the network as `PointGuide` would. So does a loop of your own, after
    which you call `finish([(x, y)])`.

    Args:
        model: The model to guide.
        tune_prior: Choose this layer's prior scale by the evidence, in place of the model's own, and
            with it one factor on the curvature. Without it, this is the textbook approximation.
        layer: The dense layer, by default the last to run. It must meet each row once.
        covariance: "full", or "kronecker". By default it is full for up to 2,048 weights.
    """

    start_rows = 4096
    left: Tensor
    right: Tensor
    spreads: Tensor  # along each of the directions left ⊗ right
    prior_precision: Tensor  # 0 until the curvature is measured

    def __init__(
        self,
        model: BayesianNetwork,
        *,
        tune_prior: bool = True,
        layer: str | None = None,
        covariance: str | None = None,
    ) -> None:
        super().__init__(model)
        self.started = not self._noise_parameters()  # if it has some, each fit sets them anew
        self.tune_prior = tune_prior
        self.layer = _dense_layer(model, layer)
        self._is_training = False
        own_names = (_of(self.layer, "weight"), _of(self.layer, "bias"))
        self.names = [name for name in own_names if name in model.weight_names]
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
        self.register_buffer("prior_precision", mean.new_zeros(()))

    @property
    def prior_scale(self) -> float:
        """The standard deviation of the prior that the layer's Gaussian rests on."""
        return float(self.prior_precision.rsqrt()) if self.prior_precision else self.model.prior_scale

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
        if self._noise_parameters():
            self._fit_noise(x, y, weights)
        yield 1

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        if y is not None:
            return super().forward(x, y, weights)
        self.take_model(trains=False)
        standard = Normal(torch.zeros_like(self.spreads), 1.0).to_event(2)
        whitened = pyro.sample("laplace", standard, infer={"is_auxiliary": True})
        drawn = self._layer_from(whitened)
        for name, mean in self.mean_weights().items():
            pyro.sample(f"net.{name}", Delta(drawn.get(name, mean), event_dim=mean.ndim))
        return None

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        """A step makes the curvature stale. Until `finish`, validation scores the point estimate."""
        self._is_training = True
        self.spreads.zero_()
        self.prior_precision.zero_()

    @torch.no_grad()
    def finish(self, batches: Iterable[tuple[Inputs, ...]]) -> None:
        """Measure the curvature on the training data, and set the layer's Gaussian from it.

        Args:
            batches: Tuples (x, y) or (x, y, weights), which together hold each training row once.
        """
        self.take_model(trains=False)
        mean = self._mean()
        spectrum, seen = self._measure_curvature(mean, batches)
        left, right, values = spectrum
        precision = self.model.prior_scale**-2
        if not self._is_training:
            _warn_if_untrained(seen, self.model.likelihood)
        if self.tune_prior:
            precision, factor = tuned(spectrum, mean, seen, self.model.likelihood)
            values = factor * values
        self.left.copy_(left)
        self.right.copy_(right)
        self.spreads.copy_((values + precision).rsqrt())
        self.prior_precision.fill_(precision)
        self._is_training = False

    def prediction_noise(self, x: Inputs, num_draws: int, joint: bool) -> tuple[Weights, Noise]:
        """Draws come in opposite pairs, so that their mean is the network's own and its labels hold."""
        num_pairs = (num_draws + 1) // 2
        half = self.spreads.new_empty(num_pairs, *self.spreads.shape).normal_()
        standard = torch.stack([half, -half], 1).flatten(0, 1)[:num_draws]
        return self._layer_from(standard), Noise()

    def noisy_layers(self) -> Collection[str]:
        return (self.layer,)

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        return super().footprint(x, joint=joint)._replace(per_draw=self.spreads.numel())

    def settings(self) -> dict[str, object]:
        return {"tune_prior": self.tune_prior, "layer": self.layer, "covariance": self.covariance}

    def _noise_parameters(self) -> list[nn.Parameter]:
        return [p for p in self.model.likelihood.parameters() if p.requires_grad]

    def _fit_noise(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        """Maximise the likelihood in its own parameters, with the network held fixed."""
        with torch.no_grad():
            chunks = rows.slices(len(y), _ROWS_AT_ONCE)
            f = torch.cat([self.at_mean(rows.take(x, some))[0] for some in chunks])
        optimizer = torch.optim.LBFGS(self._noise_parameters(), max_iter=50, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            terms = self.model.likelihood.log_likelihood(f, y)
            if weights is not None:
                terms = terms * weights / weights.mean()
            nll = -terms.mean()
            nll.backward()
            return nll.detach()

        optimizer.step(loss)
        optimizer.zero_grad()

    def _measure_curvature(
        self, mean: Tensor, batches: Iterable[tuple[Inputs, ...]]
    ) -> tuple[Spectrum, Seen]:
        """The curvature over all the rows, and a sample of them on which to tune the prior."""
        outputs, features = mean.shape
        is_full = self.covariance == "full"
        curvature = (Full if is_full else Kronecker)(outputs, features, mean.device)
        per_row = outputs**2 * (features if is_full else 1)
        affordable = sized_for(mean.device, _VALUES_AT_ONCE) // per_row
        at_once = max(1, min(affordable, _ROWS_AT_ONCE))
        sample = Sample()
        for batch in batches:
            for some in rows.slices(rows.count(batch), at_once):
                chunk = [self.model.inputs(rows.take(part, some)) for part in batch]
                seen = self._seen(*chunk)
                curvature.add(seen.features, self._information(seen))
                sample.add(seen)
        return curvature.spectrum(), sample.joined()

    def _mean(self) -> Tensor:
        """The layer's weights, with any bias as a last column."""
        means = self.mean_weights()
        return torch.column_stack([means[name] for name in self.names])

    def _layer_from(self, standard: Tensor) -> dict[str, Tensor]:
        """The layer's weights, from standard normal draws that may have leading dimensions."""
        if not self.prior_precision and not self._is_training:
            raise ValueError(
                "This LaplaceGuide has not measured its curvature. Pass the training data to "
                "fit(model, guide, data), or after a loop of your own to guide.finish([(x, y)])."
            )
        mean = self._mean()
        width = self.mean_weights()[self.names[0]].shape[1]
        offsets = self.left @ (standard * self.spreads) @ self.right.T
        drawn = mean + offsets.reshape(*standard.shape[:-2], *mean.shape)
        return dict(zip(self.names, (drawn[..., :width], drawn[..., -1]), strict=False))

    def _seen(self, x: Inputs, y: Inputs, weights: Inputs | None = None) -> Seen:
        features, f, jacobian = self.model.runner.around(self.layer, x, self.mean_weights())
        return Seen(
            nn.functional.pad(features, (0, len(self.names) - 1), value=1.0),
            f,
            cast(Tensor, y),
            torch.ones_like(f[:, 0]) if weights is None else cast(Tensor, weights),
            f[:, :0] if jacobian is None else jacobian,
        )

    def _information(self, seen: Seen) -> Tensor:
        """The Fisher information that each row holds about the layer's output, [N, outputs, outputs]."""
        information = self.model.likelihood.information(seen.f, seen.y) * seen.weights[:, None, None]
        return seen.jacobian.mT @ information @ seen.jacobian if seen.jacobian.numel() else information


def _warn_if_untrained(seen: Seen, likelihood: Likelihood) -> None:
    own = likelihood.log_likelihood(seen.f, seen.y)
    shuffled = likelihood.log_likelihood(seen.f, seen.y[torch.randperm(len(seen.y))])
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
