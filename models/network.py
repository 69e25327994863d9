"""A prior on the weights of any network."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor, nn
from torch.func import functional_call

from pyrobcnn import checks
from pyrobcnn.models.base import Model
from pyrobcnn.models.likelihoods import CategoricalLikelihood, Likelihood, resolve
from pyrobcnn.models.priors import IsotropicNormal
from pyrobcnn.passes.cpu import PoolingWithoutIndices, keep_freed_memory
from pyrobcnn.passes.draws import Weights, in_parallel, in_sequence
from pyrobcnn.passes.layers import NORMS, RUNNING_NORMS, affine_layers, layer_order, select
from pyrobcnn.passes.masks import Masks, OwnDropout
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.survey import Survey, as_rows, survey, to_channels_last
from pyrobcnn.sites import Received, expose, outer_plates, record


class WithCompanions(NamedTuple):
    """What a deeply supervised network returns in training. The likelihood scores every head."""

    scores: Tensor
    companions: tuple[Tensor, ...]


class BayesianNetwork(Model):
    """A Pyro model: N(0, prior_scale²) on a network's weights, and a likelihood on its output.

    Args:
        net: Any module from [N, ...] to [N, D]. The model works on a copy, so `net` never changes.
        likelihood: "categorical", "gaussian", "heteroscedastic", "hinge", or a likelihood object.
        num_data: The number of training rows. `fit` fills it in; plain SVI needs it.
        prior_scale: The prior's standard deviation.
        layers: Names of the modules or parameters that get the prior. By default, every parameter
            that is neither frozen nor a normalisation layer's. The others are point estimates.

    The sites are "net.<parameter>" for each weight, "f" for the output, and "y".
    """

    def __init__(
        self,
        net: nn.Module,
        likelihood: str | Likelihood = "categorical",
        num_data: int | None = None,
        *,
        prior_scale: float = 1.0,
        layers: str | Iterable[str] | None = None,
    ) -> None:
        net = _private_copy(net)
        super().__init__(resolve(likelihood, _last_width(net) if likelihood == "gaussian" else 1), num_data)
        self.net = net
        self.weight_names = _with_prior(net, layers)
        self.layer_names = list(affine_layers(net))
        self.prior_scale = checks.positive("prior_scale", prior_scale)
        self._surveys: dict[tuple[Any, ...], Survey] = {}
        first = net.get_parameter(self.weight_names[0])
        self.to(first.device, first.dtype).train()

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        expose("model", self.point_parameters())
        x = self.inputs(x)
        with Received() as received:
            weights = {name: pyro.sample(f"net.{name}", self.prior(name)) for name in self.weight_names}
        noise = received.hint or self._published_masks()
        # Only a training step may move BatchNorm's statistics: not Predictive, nor evaluate_loss.
        train = self.training and y is not None and torch.is_grad_enabled()
        heads = self._run_particles(x, weights, noise, train, outer_plates())
        with self.rows(x, y):
            return self.observe(heads[0], y, heads[1:])

    def prior(self, name: str) -> IsotropicNormal:
        return IsotropicNormal(self.prior_scale, self.net.get_parameter(name))

    def run(self, x: Tensor, weights: Weights, noise: Noise, *, train: bool = False) -> Tensor:
        """One pass, as [heads, N, D]. There is one head, but for a deeply supervised network in training."""
        found = self.survey(x)
        x = to_channels_last(x) if found.channels_last else x
        dropout = OwnDropout(noise) if found.has_dropout else nullcontext()
        only_values = found.channels_last and x.is_cpu and not torch.is_grad_enabled()
        pooling = PoolingWithoutIndices() if only_values else nullcontext()
        with self._mode(train), dropout, pooling, noise.applied(self.net, weights, found, len(x)):
            output = functional_call(self.net, dict(weights), (x,))
        heads = (output.scores, *output.companions) if isinstance(output, WithCompanions) else (output,)
        return torch.stack([as_rows(head, len(x)) for head in heads]).to(self.anchor.dtype)

    def survey(self, x: Tensor) -> Survey:
        """What a trial pass on rows like these shows. It runs once for each shape."""
        key = (x.shape[1:], x.dtype)
        if key not in self._surveys:
            keep_freed_memory()
            with self._mode(train=False):
                found = survey(self.net, x)
            if found.ends_in_softmax and isinstance(self.likelihood, CategoricalLikelihood):
                raise ValueError(
                    "The network ends in a softmax, but the likelihood takes logits and applies its own. "
                    "Remove the softmax, or make it a log-softmax."
                )
            self._surveys[key] = found
        return self._surveys[key]

    def output_size(self, x: Tensor) -> int:
        return self.survey(x).num_outputs

    def point_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        sampled = {f"net.{name}" for name in self.weight_names}
        return ((name, p) for name, p in self.named_parameters() if name not in sampled)

    def settings(self) -> dict[str, Any]:
        return {
            "net": self.net,
            "likelihood": self.likelihood,
            "num_data": self.num_data,
            "prior_scale": self.prior_scale,
            "layers": self.weight_names,
        }

    def _published_masks(self) -> Masks:
        """Masks are no sample of the weights, so under Predictive the guide passes their rates here."""
        none = self.anchor.new_zeros(len(self.layer_names) + 3)
        vector = record("masks", none, event_dim=1)
        return Masks({}) if vector is none else Masks.decode(vector, self.layer_names)

    def _run_particles(
        self, x: Tensor, weights: Weights, noise: Noise, train: bool, outer: torch.Size
    ) -> Any:
        """`run` for each index of the outer plates, as heads of shape [*outer, N, D]."""
        shapes = {name: p.shape for name, p in self.net.named_parameters()}
        if not outer:
            single = {n: w if w.shape == shapes[n] else w.reshape(shapes[n]) for n, w in weights.items()}
            return self.run(x, single, noise, train=train).unbind()
        self.survey(x)
        stacked = {
            name: w.reshape(-1, *shapes[name]).expand(outer.numel(), *shapes[name])
            for name, w in weights.items()
        }
        has_statistics = train and any(isinstance(m, RUNNING_NORMS) for m in self.net.modules())
        repeat = in_sequence if has_statistics else in_parallel
        draws = repeat(lambda w: self.run(x, w, noise, train=train), stacked, outer.numel())
        return draws.unflatten(0, outer).unbind(-3)

    @contextmanager
    def _mode(self, train: bool) -> Iterator[None]:
        paused = [m for m in self.net.modules() if m.training and (not train or _is_frozen_norm(m))]
        for module in paused:
            module.__dict__["training"] = False
        try:
            yield
        finally:
            for module in paused:
                module.__dict__["training"] = True


def _private_copy(net: nn.Module) -> nn.Module:
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be an instance of torch.nn.Module, but is {net!r}.")
    if any(nn.parameter.is_lazy(p) for p in net.parameters()):
        raise ValueError("The network has lazy layers. Run it once on a batch, so that they have weights.")
    net = copy.deepcopy(net)
    if not any(p.requires_grad for p in net.parameters()):  # frozen whole, as for deployment
        net.requires_grad_(True)
    return net


def _with_prior(net: nn.Module, layers: str | Iterable[str] | None) -> list[str]:
    parameters = dict(net.named_parameters())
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
    order = layer_order(net)
    return getattr(net.get_submodule(order[-1]), "out_features", 1) if order else 1


def _is_frozen_norm(module: nn.Module) -> bool:
    if not isinstance(module, RUNNING_NORMS) or not module.affine:
        return False
    return not any(p.requires_grad for p in module.parameters())
