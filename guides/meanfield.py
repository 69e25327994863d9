"""The factorised Gaussian family."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import cast

import torch
from pyro.distributions import Independent, Normal, TorchDistribution
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.guides.network import NamedTensors, NetworkGuide, weight_kl
from pyrobcnn.guides.noise_level import fit_noise, noise_parameters, out_of_fold
from pyrobcnn.likelihoods.class_summary import ClassSummary
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.gaussian_noise import GaussianNoise, local_weights
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs

_WEIGHTS_PER_OUTPUT = 10  # how many weights may add their full variance, for each number in the training f
_WEIGHTS_PER_ROW = 0.5  # with more, the ELBO's noise level and prior scales are not to be trusted
_MOST_ROWS_TO_VALIDATE = 4096
_HOLD = 50.0  # nats for each row, times the squared distance of the noise's parameters from their estimate


class MeanFieldGuide(NetworkGuide):
    """An independent Gaussian for each weight, which doubles the parameters.

    Training uses local reparameterisation for dense layers and Flipout for convolutions.

    Every weight that the data touches adds its own variance to f. So with more weights than rows, the ELBO is
    highest where the network gives up, and calls the data noise. `fit`, or `start` before a loop of your own,
    then restrains the guide in two ways. It holds the noise level at what cross-validation finds, and weakens
    the KL's pull on the scales. The loss stays a bound on the evidence, though q is not where it is tightest.

    Args:
        model: The model to guide.
        init_scale: The standard deviation at which each weight starts.
        kl_weight: Multiplies the KL. Below 1 the posterior is tempered, and the loss is no longer
            a bound on the evidence.
        restrain: Without it, training maximises the plain ELBO, whatever the network's size.
    """

    # The factor on the KL's pull on the scales, and then the noise's estimated parameters.
    restraint: Tensor | None

    def __init__(
        self,
        model: BayesianNetwork,
        *,
        init_scale: float = 1e-2,
        kl_weight: float = 1.0,
        restrain: bool = True,
    ) -> None:
        super().__init__(model)
        self.restrain = restrain
        self.register_buffer("restraint", None)
        if restrain:
            self.started = False  # each fit sets the restraint anew, for its own rows
        self.kl_weight = 0.0 if kl_weight == 0 else checks.positive("kl_weight", kl_weight)
        start = math.log(checks.positive("init_scale", init_scale))
        starts = {name: torch.full_like(w, start) for name, w in self.mean_weights().items()}
        self.log_scale = NamedTensors(starts)
        self._padding: dict[str, int] = {}
        for layer, module in model.net.named_modules():
            name = f"{layer}.weight"
            is_padded = isinstance(module, nn.Embedding) and module.padding_idx is not None
            if is_padded and name in model.weight_names:
                self._padding[name] = cast(int, module.padding_idx)

    def scales(self) -> dict[str, Tensor]:
        """The standard deviation of each weight, under its name in the network."""
        scales = {name: log_scale.exp() for name, log_scale in self.log_scale.by_name().items()}
        for name, row in self._padding.items():  # padding must add no noise, however much of it there is
            index = scales[name].new_full((1,), row, dtype=torch.long)
            scales[name] = scales[name].index_fill(0, index, 1e-9)
        return scales

    def distributions(self) -> dict[str, TorchDistribution]:
        scales = self.scales()
        if self.restraint is not None:  # the likelihood reaches a dense layer's scales by `training_noise`
            scales = {name: scale.detach().lerp(scale, self.restraint[0]) for name, scale in scales.items()}
        return {
            name: Independent(Normal(loc, scales[name], validate_args=False), loc.ndim, validate_args=False)
            for name, loc in self.mean_weights().items()
        }

    def build(self) -> None:
        """Ask `fit` for no more rows than `starts` needs."""
        self.start_rows = NetworkGuide.start_rows if self.model.likelihood.shifts_start else 1
        if self.restrain and self._validates(self.model.num_data or 1):
            self.start_rows = _MOST_ROWS_TO_VALIDATE

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> Iterator[int]:
        if self.restrain:
            weights = None if weights is None else self.model.tensor(weights)
            self.restraint = self._restraint(self.model.inputs(x), self.model.tensor(y), weights)
        yield from super().starts(x, y, weights)

    def training_noise(self) -> Noise:
        return GaussianNoise(self.mean_weights(), self._variances())

    def extra_kl(self) -> Tensor | None:
        terms = []
        if self.restraint is not None:
            terms += self._holding_terms(self.restraint[1:]) + self._learning_terms()
        if self.kl_weight != 1:
            kls = [weight_kl(q, self.model.prior(name)) for name, q in self.distributions().items()]
            terms.append((self.kl_weight - 1) * torch.stack(kls).sum())
        return torch.stack(terms).sum() if terms else None

    def drawn_weights(self, x: Inputs, joint: bool) -> dict[str, TorchDistribution]:
        if joint:
            return self.distributions()
        local = local_weights(self.model.survey(x), set(self.model.weight_names))
        return {name: q for name, q in self.distributions().items() if name not in local}

    def prediction_noise(self, x: Inputs, num_draws: int, joint: bool) -> tuple[Weights, Noise]:
        """Draw the outputs of dense layers where that is exact, and the weights everywhere else."""
        stacked, _ = super().prediction_noise(x, num_draws, joint)
        local = {name: mean for name, mean in self.mean_weights().items() if name not in stacked}
        return stacked, GaussianNoise(local, self._variances())

    def by_moments(self, x: Inputs) -> Tensor:
        return self.carry(x, self.mean_weights(), self._variances())

    def noisy_layers(self) -> Collection[str]:
        return self.model.layers_of(self.model.weight_names)

    def settings(self) -> dict[str, object]:
        return {"kl_weight": self.kl_weight, "restrain": self.restrain}

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False
    ) -> object:
        """Only a guide that is restrained has that buffer."""
        saved = state_dict.get("restraint")
        self.restraint = None if saved is None else self.anchor.new_empty(saved.shape)
        return super().load_state_dict(state_dict, strict, assign)

    def _restraint(self, x: Inputs, y: Tensor, weights: Tensor | None) -> Tensor | None:
        """The value of that buffer for these rows, or None to train by the plain ELBO."""
        model = self.model
        f = model.example_output(x)
        has_classes = isinstance(model.likelihood.summary(f, 1.0), ClassSummary)
        if not has_classes and f.numel() > y[0].numel():
            return None  # f sets its own noise, which only the plain ELBO keeps from shrinking to nothing
        num_rows = model.num_data or len(y)
        affordable = _WEIGHTS_PER_OUTPUT * num_rows * f.numel()
        pull = self.anchor.new_tensor([min(affordable / self.num_weights, 1.0)])
        if not noise_parameters(model.likelihood):
            return pull if pull < 1 or (self._is_crowded(num_rows) and model.priors.learned) else None
        if not self._validates(num_rows):
            return None
        held, outputs = out_of_fold(model, x, y, weights)
        fit_noise(model.likelihood, outputs, y[held], None if weights is None else weights[held])
        return torch.cat([pull, *(p.detach().flatten() for p in model.likelihood.parameters())])

    def _is_crowded(self, num_rows: int) -> bool:
        return self.num_weights > _WEIGHTS_PER_ROW * num_rows

    def _validates(self, num_rows: int) -> bool:
        """Whether the noise level comes from cross-validation."""
        has_noise = bool(noise_parameters(self.model.likelihood))
        may_give_up = self._is_crowded(num_rows) or bool(self.model.priors.learned)
        return has_noise and may_give_up and 1 < num_rows <= _MOST_ROWS_TO_VALIDATE

    def _holding_terms(self, estimate: Tensor) -> list[Tensor]:
        """A penalty that keeps the noise at its estimate. It is never negative, so the bound stands."""
        if not len(estimate):
            return []
        now = torch.cat([p.flatten() for p in self.model.likelihood.parameters()])
        return [_HOLD * (self.model.num_data or 1) * (now - estimate).square().sum()]

    def _learning_terms(self) -> list[Tensor]:
        """Zeros, whose gradient keeps a learned prior from shrinking to nothing.

        The ELBO sets a layer's prior variance to ‖mean‖² / γ, and takes nearly every weight to be one of the
        γ that the data determines. Few rows cannot determine so many, so this caps γ.
        """
        learned = self.model.priors.learned
        scales = self.scales() if learned else {}
        terms = []
        for name, layer in learned.items():
            size = sum(scales[other].numel() for other in learned if learned[other] == layer)
            most = _WEIGHTS_PER_ROW * (self.model.num_data or 1) / len(self.model.priors.learned_layers)
            prior_scale = self.model.prior(name).stddev
            of_scales = ((scales[name].detach() / prior_scale).square() / 2 + prior_scale.log()).sum()
            terms.append((min(most / size, 1.0) - 1) * (of_scales - of_scales.detach()))
        return terms

    def _variances(self) -> dict[str, Tensor]:
        return {name: scale.square() for name, scale in self.scales().items()}
