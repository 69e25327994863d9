"""A prior on the weights of any network."""

import math
import secrets
from collections.abc import Collection, Iterable, Mapping
from weakref import WeakKeyDictionary

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn import checks, rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.named import resolve
from pyrobcnn.models.base import Model
from pyrobcnn.models.ledger import StateDict
from pyrobcnn.models.networks.weight_priors import Prior, WeightPriors
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.layers import NORMS, affine_layers, is_frozen_norm, last_layers, select
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.runner import Runner
from pyrobcnn.passes.survey import Survey
from pyrobcnn.passes.wrappers import forget_pass, plain_copy, private_copy
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import Received, expose, outer_plates, publish, record


class BayesianNetwork(Model):
    """A Pyro model: a prior on a network's weights, and a likelihood on its output.

    Args:
        net: Any module with the rows first in its inputs and its output. It gets a tuple x in order, and a
            dict x as keywords. The model works on a copy, so `net` never changes.
        likelihood: A `Likelihood`, or one of "categorical", "binary", "hinge", "gaussian", "student_t",
            "heteroscedastic", "mixture", "poisson" and "negative_binomial".
        num_data: The number of training rows. `fit` fills it in; plain SVI needs it.
        prior: A Pyro distribution for each number in the weights, such as `Laplace(0.0, 0.1)`. Or "learned",
            which is a Gaussian with a scale for each layer, chosen by the evidence. Or a dictionary from the
            names of layers or parameters to either. The default is N(0, prior_scale²).
        prior_scale: The standard deviation wherever `prior` states none, and where a learned one starts.
        layers: Names of the modules or parameters that get the prior. By default, every parameter
            that is neither frozen nor a normalisation layer's. The others are point estimates.
        output: The key, field or position of f, if the network returns several tensors.

    The sites are "net.<parameter>" for each weight, "f" for the output, and "y".
    """

    takes_bfloat16 = True

    def __init__(
        self,
        net: nn.Module,
        likelihood: str | Likelihood = "categorical",
        num_data: int | None = None,
        *,
        prior: Prior | None = None,
        prior_scale: float = 1.0,
        layers: str | Iterable[str] | None = None,
        output: str | int | None = None,
    ) -> None:
        net = private_copy(net)
        super().__init__(resolve(likelihood, lambda: _last_width(net)), num_data)
        self.net = net
        self.runner = Runner(net, output, self.likelihood.check_network, self.lock)
        self.weight_names = _with_prior(net, layers)
        self.layer_names = list(affine_layers(net))
        self.prior_scale = checks.positive("prior_scale", prior_scale)
        if isinstance(prior, Distribution) and prior_scale != 1:
            raise ValueError("`prior` already covers every weight. Leave out `prior_scale`.")
        self.priors = WeightPriors(prior, {name: net.get_parameter(name).shape for name in self.weight_names})
        self._offers: WeakKeyDictionary[nn.Module, tuple[int, Noise]] = WeakKeyDictionary()
        first = net.get_parameter(self.weight_names[0])
        self._came_on_cpu = first.is_cpu
        self.to(first.device, first.dtype).train()

    def forward(
        self, x: Inputs | None, y: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor | None:
        """The Pyro model.

        Args:
            x: N rows, or None to sample only the weights.
            y: The targets to observe. Without them, "y" is sampled.
            weights: How much each row counts, [N].

        Returns:
            f, [N, ...], after the dimensions of any outer plates.
        """
        with Received(Noise) as received:
            drawn = {name: pyro.sample(f"net.{name}", self.prior(name)) for name in self.weight_names}
        if x is None:
            return None
        if received.conditioned and y is not None:
            self._check_prior_is_learned()
        expose("model", self.point_parameters())
        x = self.inputs(rows.as_inputs(x, detach=False))
        # Only a training step may move BatchNorm's statistics: not Predictive, nor evaluate_loss.
        train = self.training and y is not None and torch.is_grad_enabled()
        noise = received.hint or self._offered_noise()
        f, *companions = self._run_particles(x, drawn, noise, train)
        with self.rows(x, y, whole=received.conditioned):
            return self.observe(f, y, weights, companions)

    def prior(self, name: str) -> TorchDistribution:
        """The prior of the weight that has this name in the network.

        A subclass may override this. It must give a distribution whose event is the whole weight.
        """
        return self.priors(name, self.net.get_parameter(name), self.prior_scale)

    def learned_scales(self) -> dict[str, float]:
        """The standard deviation of the prior, for each layer that learns it."""
        log_factors = [] if self.priors.log_factors is None else self.priors.log_factors.tolist()
        scales = [self.prior_scale * math.exp(log_factor) for log_factor in log_factors]
        return dict(zip(self.priors.learned_layers, scales, strict=True))

    def states_prior(self, name: str) -> bool:
        """Whether the user chose this weight's prior, which is then neither the default nor learned."""
        if type(self).prior is not BayesianNetwork.prior:
            return True
        return name not in self.priors.learned and (self.priors.is_stated(name) or self.prior_scale != 1)

    def run(self, x: Inputs, weights: Weights, noise: Noise, *, train: bool = False) -> tuple[Tensor, ...]:
        """One pass, in the model's precision: f, [N, ...], and then any companion heads."""
        return tuple(head.to(self.anchor.dtype) for head in self.runner.run(x, weights, noise, train=train))

    def run_many(self, x: Inputs, fixed: Weights, stacked: Weights, noise: Noise, num_draws: int) -> Tensor:
        """Run T passes, for f as [T, N, ...]. `stacked` holds the weights that differ between them."""
        return self.runner.run_many(x, fixed, stacked, noise, num_draws)[0].to(self.anchor.dtype)

    def survey(self, x: Inputs) -> Survey:
        """What trial passes on rows like those of `x` show of the network."""
        return self.runner.survey(x)

    def offer(self, guide: nn.Module, noise: Noise) -> None:
        """From a guide, hand `noise` to the model under `Predictive`.

        Only tensors pass through that, so the site "noise" carries a key. It is valid while the guide lives.
        """
        key = self._offers[guide][0] if guide in self._offers else 1 + secrets.randbits(52)
        self._offers[guide] = key, noise
        publish("noise", torch.tensor(key, dtype=torch.float64, device="cpu"))

    def output_shape(self, x: Inputs) -> torch.Size:
        return self.survey(x).output_shape

    def latents(self) -> dict[str, torch.Size]:
        return {site: weight.shape for site, weight in self.starting_values().items()}

    def outputs(self, x: Inputs, values: Mapping[str, Tensor]) -> Tensor:
        stacked = {name: values[f"net.{name}"] for name in self.weight_names}
        return self.run_many(x, {}, stacked, Noise(), len(stacked[self.weight_names[0]]))

    def footprint(self, x: Inputs, noisy: Collection[str] | None = None) -> Footprint:
        """`noisy` names the layers at which randomness enters, by default those with a prior."""
        found = self.survey(x)
        noisy = self.layers_of(self.weight_names) if noisy is None else noisy
        sizes = [size for _, size in found.calls]
        is_noisy = [name in noisy for name, _ in found.calls]
        after_noise = sizes[is_noisy.index(True) :] if any(is_noisy) else []
        widest = max([rows.row_size(x), *sizes])
        widest_after_noise = max([found.output_shape.numel(), *after_noise])
        return Footprint(widest, widest_after_noise)

    def layers_of(self, weight_names: Iterable[str]) -> Collection[str]:
        """The conv and dense layers that own these weights, or all of them if some belong elsewhere."""
        owners = {name.rpartition(".")[0] for name in weight_names}
        return owners if owners <= set(self.layer_names) else self.layer_names

    def starting_values(self) -> dict[str, nn.Parameter]:
        named = dict(self.net.named_parameters())
        return {f"net.{name}": named[name] for name in self.weight_names}

    def network_with(self, values: Mapping[str, Tensor]) -> nn.Module:
        forget_pass(self.net)
        net = plain_copy(self.net).eval()
        for name in self.weight_names:
            net.get_parameter(name).detach().copy_(values[f"net.{name}"].detach())
        net.zero_grad()
        return net.cpu() if self._came_on_cpu else net

    def learned_state(self) -> StateDict:
        frozen = tuple(f"net.{name}." for name, module in self.net.named_modules() if is_frozen_norm(module))
        return {key: value for key, value in super().learned_state().items() if not key.startswith(frozen)}

    def settings(self) -> dict[str, object]:
        prior = self.priors.described()
        return {
            "net": self.net,
            "likelihood": self.likelihood,
            "num_data": self.num_data,
            "prior_scale": self.prior_scale,
            "layers": self.weight_names,
            "output": self.runner.output,
            **({} if prior is None else {"prior": prior}),
        }

    def __getstate__(self) -> dict[str, object]:
        forget_pass(self.net)
        return super().__getstate__() | {"_offers": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state | {"_offers": WeakKeyDictionary()})

    def _check_prior_is_learned(self) -> None:
        if self.priors.log_factors is not None and not self.priors.log_factors.any():
            raise ValueError(
                "A sampler such as NUTS cannot learn the prior's scales, and nothing else has yet. State the "
                "prior, or first fit a MeanFieldGuide, and sample the model of its posterior."
            )

    def _offered_noise(self) -> Noise:
        no_key = torch.zeros((), dtype=torch.float64, device="cpu")
        key = int(record("noise", no_key, event_dim=0).flatten()[0])
        offers = {0: Noise()} | dict(self._offers.values())
        if key not in offers:
            raise ValueError(
                "These samples came from a guide of another model, or one that is gone. "
                "Pass Predictive the guide."
            )
        return offers[key]

    def _run_particles(self, x: Inputs, weights: Weights, noise: Noise, train: bool) -> tuple[Tensor, ...]:
        """A pass for each index of the outer plates, as heads of shape [*outer, N, ...]."""
        shapes = {name: p.shape for name, p in self.net.named_parameters()}
        outer = outer_plates()
        if not outer:
            single = {n: w if w.shape == shapes[n] else w.reshape(shapes[n]) for n, w in weights.items()}
            return self.run(x, single, noise, train=train)
        stacked = {
            name: w.reshape(-1, *shapes[name]).expand(outer.numel(), *shapes[name])
            for name, w in weights.items()
        }
        draws = self.runner.run_many(x, {}, stacked, noise, outer.numel(), train=train)
        return tuple(head.unflatten(0, outer).to(self.anchor.dtype) for head in draws)


def _with_prior(net: nn.Module, layers: str | Iterable[str] | None) -> list[str]:
    parameters = {name: p for name, p in net.named_parameters() if p.numel()}
    in_norms = {id(p) for m in net.modules() if isinstance(m, NORMS) for p in m.parameters()}
    if layers is None:
        names = [name for name, p in parameters.items() if p.requires_grad and id(p) not in in_norms]
    else:
        layers = [layers] if isinstance(layers, str) else list(layers)
        chosen = select(layers, parameters, "layer or parameter")
        names = [name for name in chosen if name in layers or id(parameters[name]) not in in_norms]
    if not names:
        raise ValueError("There are no weights to put a prior on. Choose a conv or dense layer in `layers`.")
    return names


def _last_width(net: nn.Module) -> int:
    """The width of the network's one head. With several it is 1, which a likelihood shares out."""
    head, *others = last_layers(net) or [""]
    return 1 if others else getattr(net.get_submodule(head), "out_features", 1)
