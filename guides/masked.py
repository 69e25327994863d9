"""What the Bernoulli and concrete families share: W = M · diag(z), with z ~ Bernoulli(keep_prob)."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.guides.network import NetworkGuide
from pyrobcnn.models.network import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.layers import layer_order, select
from pyrobcnn.passes.masks import Masks
from pyrobcnn.sites import publish


class MaskedGuide(NetworkGuide):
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
        self.start_probs = {
            name: checks.rate(f"drop_prob of {parent!r}", rate)
            for parent, rate in wanted.items()
            for name in select(parent, model.layer_names, "conv or dense layer")
        }

    @property
    def drop_probs(self) -> dict[str, float]:
        """The drop probability of each masked layer."""
        return dict(self.start_probs)

    def masks(self, *, shared: bool = False) -> Masks:
        """The masks of prediction."""
        rates = {name: rate for name, rate in self.drop_probs.items() if rate > 0}
        return Masks(rates, self.by == "channel", self.on == "input", shared=shared)

    def forward(self, x: Tensor, y: Tensor | None = None) -> None:
        super().forward(x, y)
        if y is None or not torch.is_grad_enabled():  # SVI has the hint, and needs no copy of it
            publish("masks", self.masks().encode(self.model.layer_names, self.model.anchor))

    def mask_kl(self, drop_probs: Mapping[str, Any]) -> Tensor:
        """The finite part of the KL, −H(z) − E[log p(W)], less the −log p(E[W]) that the sites hold.

        Masks are scaled to have mean 1, so E[W²] = E[W]² / keep_prob.
        """
        means = {id(self.model.net.get_parameter(name)): w for name, w in self.mean_weights().items()}
        total = self.model.anchor
        for name, drop in drop_probs.items():
            layer = self.model.net.get_submodule(name)
            masked = (p for key, p in layer.named_parameters() if self.on == "output" or key != "bias")
            factor = drop / (1 - drop) / (2 * self.model.prior_scale**2)
            for flat in (means[id(p)].flatten() for p in masked if id(p) in means):
                total = total + factor * flat.dot(flat)
            total = total - _units(layer, self.on) * _entropy(drop)
        return total

    def prediction_noise(self, x: Tensor, num_draws: int, joint: bool) -> tuple[Weights, Masks]:
        return {}, self.masks(shared=joint)

    def noisy_layers(self) -> Collection[str]:
        return self.start_probs.keys()

    def check(self, x: Tensor) -> None:
        called = {name for name, _ in self.model.survey(x).calls}
        if unused := [name for name in self.start_probs if name not in called]:
            raise ValueError(
                f"The network never calls {', '.join(unused)} when it predicts, so a mask there would "
                "do nothing. Name the layers to mask in `layers`."
            )

    def settings(self) -> dict[str, Any]:
        return {"drop_prob": self.start_probs, "by": self.by, "on": self.on}

    def _default_layers(self, on: str | None) -> list[str]:
        """The layers with a prior, but for the one where a mask would hit the data or the output."""
        net, order = self.model.net, layer_order(self.model.net)
        sampled = {id(net.get_parameter(name)) for name in self.model.weight_names}
        bayesian = [n for n in order if any(id(p) in sampled for p in net.get_submodule(n).parameters())]
        if on is None and bayesian == order[-1:]:  # a Bayesian head alone
            self.on = "input"
        if self.on == "input":
            return [name for name in bayesian if name != order[0]] or bayesian
        return [name for name in bayesian if name != order[-1]]


def _entropy(p: Any) -> Any:
    log = torch.log if isinstance(p, Tensor) else lambda value: math.log(value or 1)
    return -p * log(p) - (1 - p) * log(1 - p)


def _units(layer: Any, on: str) -> int:
    if isinstance(layer, nn.Linear):
        return layer.in_features if on == "input" else layer.out_features
    return layer.in_channels if on == "input" else layer.out_channels
