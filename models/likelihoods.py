"""Likelihoods: how a model's output f, of shape [N, D], explains the targets."""

import math
from typing import Any

import pyro
import torch
import torch.nn.functional as F
from pyro.distributions import Categorical, Independent, Normal, TorchDistribution
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.sites import add_term


class Likelihood(nn.Module):
    def forward(self, f: Tensor) -> TorchDistribution:
        """The distribution of each row's target."""
        raise NotImplementedError

    def targets(self, y: Tensor, num_outputs: int) -> Tensor:
        """`y` in the shape that `forward` scores, or an error. Reads no values."""
        raise NotImplementedError

    def check(self, y: Tensor, num_outputs: int) -> None:
        """Raise if the targets cannot be scored."""
        self.targets(y, num_outputs)

    def observe(self, name: str, f: Tensor, y: Tensor) -> None:
        pyro.sample(name, self(f), obs=y)

    def settings(self) -> dict[str, Any]:
        return {}


class CategoricalLikelihood(Likelihood):
    """f holds logits. With `label_smoothing` the objective is a loss, and no longer a likelihood."""

    def __init__(self, *, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing = checks.rate("label_smoothing", label_smoothing)

    def logits(self, f: Tensor) -> Tensor:
        return f

    def forward(self, f: Tensor) -> TorchDistribution:
        return Categorical(logits=self.logits(f), validate_args=False)

    def observe(self, name: str, f: Tensor, y: Tensor) -> None:
        if not self.label_smoothing:
            return super().observe(name, f, y)
        smoothed = self.label_smoothing * f.log_softmax(-1).mean(-1)
        return add_term(name, smoothed + (1 - self.label_smoothing) * self(f).log_prob(y))

    def targets(self, y: Tensor, num_outputs: int) -> Tensor:
        if num_outputs < 2:
            raise ValueError("A classifier needs one output for each class, so at least 2, but has 1.")
        if y.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"Labels must have shape [rows], but have {list(y.shape)}. "
                "For one-hot labels pass y.argmax(1); for regression use likelihood='gaussian'."
            )
        return y.reshape(-1).long()

    def check(self, y: Tensor, num_outputs: int) -> None:
        labels = self.targets(y, num_outputs)
        wrong = (labels < 0) | (labels >= num_outputs) | (labels != y.reshape(-1))
        if wrong.any():
            raise ValueError(
                f"Label {y.reshape(-1)[wrong][0].item()} is out of range. The model has {num_outputs} "
                f"outputs, so labels must be whole numbers from 0 to {num_outputs - 1}."
            )

    def settings(self) -> dict[str, Any]:
        return {"label_smoothing": self.label_smoothing}


class HingeLikelihood(CategoricalLikelihood):
    """DSN's one-against-rest squared hinge loss, in the place of a negative log-likelihood.

    The score that minimises this loss is 2p − 1, so (f + 1)/2 estimates a class's probability.
    Prediction clips that estimate to [0.001, 1] and normalises it over the classes.
    """

    def __init__(self) -> None:
        super().__init__()

    def logits(self, f: Tensor) -> Tensor:
        return ((f + 1) / 2).clamp(1e-3, 1).log()

    def observe(self, name: str, f: Tensor, y: Tensor) -> None:
        signs = torch.where(y[:, None] == torch.arange(f.shape[-1], device=f.device), 1, -1)
        add_term(name, -F.relu(1 - signs * f).square().sum(-1))

    def settings(self) -> dict[str, Any]:
        return {}


class RegressionLikelihood(Likelihood):
    """A Gaussian around each target."""

    def mean_and_noise(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of y and the standard deviation of its noise."""
        raise NotImplementedError

    def num_targets(self, num_outputs: int) -> int:
        raise NotImplementedError

    def forward(self, f: Tensor) -> TorchDistribution:
        return Independent(Normal(*self.mean_and_noise(f), validate_args=False), 1, validate_args=False)

    def targets(self, y: Tensor, num_outputs: int) -> Tensor:
        columns = self.num_targets(num_outputs)
        if y.shape[1:] != (columns,) and not (columns == 1 and y.ndim == 1):
            raise ValueError(
                f"The model predicts {columns} target(s), so y must have shape [rows, {columns}], "
                f"but it has {list(y.shape)}. Reshape y, or change the model's number of outputs."
            )
        return y.reshape(-1, columns)


class GaussianLikelihood(RegressionLikelihood):
    """y = f + noise, with one standard deviation for each output, learned unless `learn` is false."""

    floor: Tensor

    def __init__(self, num_outputs: int = 1, *, noise: float = 0.3, learn: bool = True) -> None:
        super().__init__()
        start = torch.full((checks.count("num_outputs", num_outputs),), checks.positive("noise", noise))
        self.log_noise = nn.Parameter(start.log(), requires_grad=learn)
        self.register_buffer("floor", torch.zeros(num_outputs))  # a GP raises it to keep Cholesky safe

    @property
    def noise(self) -> Tensor:
        """The standard deviation of the noise, [D]."""
        return torch.hypot(self.log_noise.exp(), self.floor)

    def mean_and_noise(self, f: Tensor) -> tuple[Tensor, Tensor]:
        return f, self.noise.expand_as(f)

    def num_targets(self, num_outputs: int) -> int:
        if len(self.log_noise) not in (1, num_outputs):
            raise ValueError(
                f"The likelihood has noise for {len(self.log_noise)} outputs, but the model has "
                f"{num_outputs}. Pass likelihood=GaussianLikelihood({num_outputs})."
            )
        return num_outputs

    def settings(self) -> dict[str, Any]:
        return {"num_outputs": len(self.log_noise), "learn": self.log_noise.requires_grad}


class HeteroscedasticLikelihood(RegressionLikelihood):
    """Noise that depends on the input. For D targets, f holds D means and then D raw noise levels."""

    def mean_and_noise(self, f: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = f.chunk(2, dim=-1)
        return mean, F.softplus(raw) / (2 * math.log(2)) + 1e-3  # about ½ for an untrained network

    def num_targets(self, num_outputs: int) -> int:
        if num_outputs % 2:
            raise ValueError(
                "Input-dependent noise needs two outputs for each target, a mean and a noise level, "
                f"but the network has {num_outputs}."
            )
        return num_outputs // 2


def resolve(likelihood: str | Likelihood, num_outputs: int) -> Likelihood:
    """The likelihood that a name stands for."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    named = {
        "categorical": CategoricalLikelihood,
        "gaussian": lambda: GaussianLikelihood(num_outputs),
        "heteroscedastic": HeteroscedasticLikelihood,
        "hinge": HingeLikelihood,
    }
    return named[checks.choice("likelihood", likelihood, named)]()  # type: ignore[operator]
