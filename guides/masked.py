"""What the Bernoulli and concrete families share: W = M · diag(z), with z ~ Bernoulli(keep_prob)."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.guides.prior_checks import check_independent
from pyrobcnn.locks import cached_property
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.models.priors import IsotropicNormal
from pyrobcnn.passes.layers import last_layers, layer_order, select
from pyrobcnn.passes.masks import Masks
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs


class MaskedGuide(NetworkGuide):
    """A guide that multiplies the inputs or the outputs of some layers by random masks."""

    def __init__(
        self,
        model: BayesianNetwork,
        drop_prob: float | Mapping[str, float],
        layers: str | Iterable[str] | None,
        by: str,
        on: str | None,
    ) -> None:
        super().__init__(model)
        self.by = checks.choice("by", by, ("element", "channel"))
        self.on = "output" if on is None else checks.choice("on", on, ("output", "input"))
        self._guessed_layers = layers is None and not isinstance(drop_prob, Mapping)
        if isinstance(drop_prob, Mapping):
            if layers is not None:
                raise ValueError("drop_prob already names the layers. Leave out `layers`.")
            wanted = dict(drop_prob)
        else:
            checks.rate("drop_prob", drop_prob)
            names = self._default_layers(on) if layers is None else layers
            wanted = dict.fromkeys([names] if isinstance(names, str) else names, drop_prob)
            if not wanted:
                raise ValueError("There is no conv or dense layer to mask. Name some in `layers`.")
        self.start_probs: dict[str, float] = {}
        for parent, rate in wanted.items():
            for name in select(parent, model.layer_names, "conv or dense layer"):
                self.start_probs[name] = checks.rate(f"drop_prob of {parent!r}", rate)

    @property
    def drop_probs(self) -> dict[str, float]:
        """The drop probability of each masked layer."""
        return dict(self.start_probs)

    def noise(self, *, joint: bool) -> Noise:
        rates = {name: rate for name, rate in self.drop_probs.items() if rate > 0}
        return Masks(rates, self.by == "channel", self.on == "input", shared=joint)

    def by_moments(self, x: Inputs) -> Tensor:
        return self.carry(x, self.mean_weights(), {})

    @cached_property
    def masked_weights(self) -> dict[str, list[str]]:
        """For each masked layer, the names of the weights with a prior that its mask multiplies."""
        net = self.model.net
        names = {id(net.get_parameter(name)): name for name in self.model.weight_names}
        found = {}
        for layer in self.start_probs:
            own = net.get_submodule(layer).named_parameters()
            masked = [p for key, p in own if self.on == "output" or key != "bias"]
            found[layer] = [names[id(p)] for p in masked if id(p) in names]
        return found

    def mask_entropy(self, drop_probs: Mapping[str, float | Tensor]) -> float | Tensor:
        """H(z), with one variable for each masked unit or channel."""
        net = self.model.net
        return sum(_units(net.get_submodule(name), self.on) * _entropy(p) for name, p in drop_probs.items())

    def mask_kl(self, drop_probs: Mapping[str, float | Tensor]) -> Tensor:
        """The finite part of the KL, −H(z) − E[log p(W)], less the −log p(E[W]) that the sites hold."""
        means = self.mean_weights()
        kl = self.model.anchor - self.mask_entropy(drop_probs)
        for layer, drop_prob in drop_probs.items():
            for name in self.masked_weights[layer]:
                kl = kl + self.masking_cost(name, means[name], drop_prob)
        return kl

    def masking_cost(self, name: str, mean: Tensor, drop_prob: float | Tensor) -> Tensor:
        """log p(E[W]) − E[log p(W)], where each number in W is 0 or else its mean / keep_prob."""
        prior = self.model.prior(name)
        if isinstance(prior, IsotropicNormal):
            return gaussian_factor(drop_prob, prior.scale) * mean.flatten().dot(mean.flatten())
        check_independent(self.model, name)
        keep_prob = 1 - drop_prob
        if_kept = prior.log_prob(mean / keep_prob)
        if_dropped = prior.log_prob(torch.zeros_like(mean))
        return prior.log_prob(mean) - keep_prob * if_kept - drop_prob * if_dropped

    def noisy_layers(self) -> Collection[str]:
        return self.start_probs.keys()

    def check(self, x: Inputs) -> None:
        found = self.model.survey(x)
        if self._guessed_layers and self.on == "output" and found.ending in self.start_probs:
            raise ValueError(
                f"The default masks would fall on {found.ending}, whose output is the network's own. "
                "Name the layers to mask in `layers`."
            )
        called = {name for name, _ in found.calls}
        unused = [name for name in self.start_probs if name not in called]
        if unused:
            raise ValueError(
                f"The network never calls {', '.join(unused)} when it predicts, so a mask there would "
                "do nothing. Name the layers to mask in `layers`."
            )

    def settings(self) -> dict[str, object]:
        return {"drop_prob": self.start_probs, "by": self.by, "on": self.on}

    def _default_layers(self, on: str | None) -> list[str]:
        """The layers with a prior, but for those where a mask would hit the data or the output."""
        net = self.model.net
        order = layer_order(self.model.net)
        sampled = {id(net.get_parameter(name)) for name in self.model.weight_names}
        bayesian = [n for n in order if any(id(p) in sampled for p in net.get_submodule(n).parameters())]
        heads = last_layers(net)
        if on is None and heads.issuperset(bayesian):  # a Bayesian head alone
            self.on = "input"
        if self.on == "input":
            return [name for name in bayesian if name != order[0]] or bayesian
        return [name for name in bayesian if name not in heads]


def gaussian_factor(drop_prob: float | Tensor, scale: float) -> float | Tensor:
    """`masking_cost` under N(0, scale²), as a factor on the mean's squared norm."""
    return drop_prob / (1 - drop_prob) / (2 * scale**2)


def _entropy(p: float | Tensor) -> float | Tensor:
    if isinstance(p, Tensor):
        return -p * p.log() - (1 - p) * (1 - p).log()
    return -p * math.log(p or 1) - (1 - p) * math.log(1 - p)


def _units(layer: nn.Module, on: str) -> int:
    kind = "features" if isinstance(layer, nn.Linear) else "channels"
    return cast(int, getattr(layer, f"in_{kind}" if on == "input" else f"out_{kind}"))
