"""Laplace's approximation in one dense layer, with the rest of the network held fixed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from pyrobcnn import rows
from pyrobcnn.devices import sized_for
from pyrobcnn.guides.curvature import Full, Kronecker
from pyrobcnn.guides.evidence import Changes, Tuning
from pyrobcnn.guides.prior_checks import gaussian_moments
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.rows import Inputs

_VALUES_AT_ONCE = 2**23
_ROWS_AT_ONCE = 128
_MOST_ROWS = 4096
_MOST_VALUES = 2**24


class Seen(NamedTuple):
    """What a pass showed of some rows."""

    features: Tensor  # [N, F], each times the standard deviation of its weights' prior
    f: Tensor  # [N, D]
    y: Tensor
    weights: Tensor  # [N]
    jacobian: Tensor  # of f in the layer's output, [N, D, outputs]. It is empty if they are the same


class Sample:
    """A random choice of the rows that are added, of bounded size."""

    def __init__(self) -> None:
        self.parts: list[Seen] = []
        self.share = 1.0  # the chance that a row is kept

    def add(self, seen: Seen) -> None:
        """Keep a random share of these rows, and halve that share whenever too many are kept."""
        self.parts.append(_thinned(seen, self.share))
        row_size = sum(part[0].numel() for part in seen)
        most = min(_MOST_ROWS, 64 + _MOST_VALUES // row_size)
        if sum(len(part.f) for part in self.parts) > 2 * most:
            self.parts = [_thinned(part, 0.5) for part in self.parts]
            self.share = self.share / 2

    def joined(self) -> Seen:
        """The kept rows, with weights that make them stand for all the rows."""
        seen = Seen(*map(torch.cat, zip(*self.parts, strict=True)))
        return seen._replace(weights=seen.weights / self.share)


class LastLayer:
    """The likelihood's curvature in a layer's weights, which are measured in units of their prior's scale.

    Args:
        model: The network, its prior and its likelihood.
        means: The trained weights.
        names: Those of the layer's weight, and of its bias if that has a prior.
        is_full: Whether to keep the curvature whole, and not as a Kronecker product.
        batches: The training rows, as tuples (x, y) or (x, y, weights). It reads them once.

    Attributes:
        f: The network's output on a sample of the rows, [N, D].
        y: Their targets.
    """

    def __init__(
        self,
        model: BayesianNetwork,
        means: Weights,
        names: Sequence[str],
        is_full: bool,
        batches: Iterable[tuple[Inputs, ...]],
    ) -> None:
        self._model = model
        self._means = means
        self._names = names
        centre, self._scales = layer_prior(model, names)
        self._offset = (torch.column_stack([means[name] for name in names]) - centre) / self._scales
        self._log_likelihood = self._offset.new_zeros((), dtype=torch.float64)
        self._gradient = torch.zeros_like(self._offset, dtype=torch.float64)  # only for Gaussian noise

        outputs, features = self._offset.shape
        device = self._offset.device
        curvature = (Full if is_full else Kronecker)(outputs, features, device)
        per_row = outputs**2 * (features if is_full else 1)
        at_once = max(1, min(sized_for(device, _VALUES_AT_ONCE) // per_row, _ROWS_AT_ONCE))
        sample = Sample()
        for batch in batches:
            for some in rows.slices(rows.count(batch), at_once):
                seen = self._look_at(*(model.inputs(rows.take(part, some)) for part in batch))
                curvature.add(seen.features, self._information(seen))
                self._add_fit(seen)
                sample.add(seen)
        self._spectrum = curvature.spectrum()
        self._seen = sample.joined()
        self.f = self._seen.f
        self.y = self._seen.y

    def tuning(self) -> Tuning:
        """What choosing the prior's precision α, and the factor β on the curvature, needs."""
        values = self._spectrum.values
        return Tuning(values, self._offset, self._cost, self._changes, self.f, self.y, self._seen.weights)

    def log_evidence(self, alpha: float) -> Tensor:
        """Laplace's estimate, with the prior's precision multiplied by α."""
        estimate = self._log_likelihood - self._cost(alpha) / 2
        if self._model.likelihood.gaussian_noise() is None:
            return estimate
        # The weights may lie off the mode. Here a Newton step reaches it, and gains this much.
        left, right, values = self._spectrum
        slopes = left.T @ (self._gradient - alpha * self._offset).view(values.shape) @ right
        return estimate + (slopes.square() / (values + alpha)).sum() / 2

    def gaussian(self, alpha: float, beta: float) -> tuple[Tensor, Tensor, Tensor]:
        """The posterior of the weights themselves: its directions left ⊗ right, and the spread along each."""
        left, right, values = self._spectrum
        scales = self._scales.repeat(len(right) // len(self._scales))
        return left, scales[:, None] * right, (beta * values + alpha).rsqrt()

    def _cost(self, alpha: float) -> float:
        log_determinant = (self._spectrum.values / alpha).log1p().sum()
        return alpha * float(self._offset.square().sum()) + float(log_determinant)

    def _changes(self) -> Changes:
        seen = self._seen
        left, right, values = (part.to(self._offset) for part in self._spectrum)
        num_draws = min(max(2**16 // self._offset.numel(), 1), 8)
        standard = self._offset.new_empty(num_draws, *values.shape).normal_()

        def changes(alpha: float, beta: float) -> Tensor:
            spreads = (beta * values + alpha).rsqrt()
            offsets = (left @ (standard * spreads) @ right.T).reshape(-1, *self._offset.shape)
            outputs = torch.einsum("nf,sof->sno", seen.features, offsets)
            return torch.einsum("ndo,sno->snd", seen.jacobian, outputs) if seen.jacobian.numel() else outputs

        return changes

    def _look_at(self, x: Inputs, y: Inputs, weights: Inputs | None = None) -> Seen:
        layer = self._names[0].rpartition(".")[0]
        features, f, jacobian = self._model.runner.around(layer, x, self._means)
        return Seen(
            nn.functional.pad(features, (0, len(self._names) - 1), value=1.0) * self._scales,
            f,
            cast(Tensor, y),
            torch.ones_like(f[:, 0]) if weights is None else cast(Tensor, weights),
            f[:, :0] if jacobian is None else jacobian,
        )

    def _information(self, seen: Seen) -> Tensor:
        """The Fisher information that each row holds about the layer's output, [N, outputs, outputs]."""
        information = self._model.likelihood.information(seen.f, seen.y) * seen.weights[:, None, None]
        return seen.jacobian.mT @ information @ seen.jacobian if seen.jacobian.numel() else information

    def _add_fit(self, seen: Seen) -> None:
        likelihood = self._model.likelihood
        self._log_likelihood += likelihood.log_likelihood(seen.f, seen.y).double().sum()
        noise = likelihood.gaussian_noise()
        if noise is not None:
            scores = (seen.y.reshape(seen.f.shape) - seen.f) / noise**2
            scores = torch.einsum("nd,ndo->no", scores, seen.jacobian) if seen.jacobian.numel() else scores
            self._gradient += scores.double().T @ seen.features.double()


def layer_prior(model: BayesianNetwork, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """The prior's mean, [outputs, F], and its standard deviation, [F], with any bias as a last column."""
    moments = [gaussian_moments(model, name) for name in names]
    centre, scales = (torch.column_stack(parts) for parts in zip(*moments, strict=True))
    if (scales != scales[0]).any():
        raise ValueError(
            f"LaplaceGuide needs the prior of {' and '.join(names)} to have the same scale for every output. "
            "Give it that, or use MeanFieldGuide."
        )
    return centre, scales[0]


def _thinned(seen: Seen, share: float) -> Seen:
    kept = torch.rand(len(seen.f), device=seen.f.device) < share
    return Seen(*(part[kept] for part in seen))
