"""Laplace's approximation in all of a network's weights, with the network linearised in them.

N rows with D outputs each give a Jacobian J, [N·D, P]. The weights are measured in standard deviations of
their prior. With the information Λ, the curvature is then BᵀB for B = Λ^½ J, and its eigenvalues are those of
BBᵀ. That dual form is what is solved.

B gives the training rows away, and so does the exact posterior, whose variance dips at each of them. So the
result keeps the curvature of only the stronger half of the directions, and is held as draws.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.guides.evidence import Changes, Tuning
from pyrobcnn.guides.prior_checks import gaussian_moments
from pyrobcnn.locks import cached_property
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.noise import Noise
from pyrobcnn.progress import progress_bar
from pyrobcnn.rows import Inputs

MOST_WEIGHTS = 100_000
_MOST_SIDE = 2048  # of the matrix that is decomposed
_MOST_IN_JACOBIAN = 2**25
_MOST_OUTPUTS = 2**16
_VALUES_AT_ONCE = 2**22
_ROOT_DRAWS = 256  # which give a standard deviation to within 4%
_UPDATES = 40  # of the scales that are learned


def is_affordable(num_outputs: int, num_weights: int) -> bool:
    """Whether a Jacobian of that many numbers in f, over all the rows, in that many weights can be solved."""
    is_held = num_outputs <= _MOST_OUTPUTS and num_outputs * num_weights <= _MOST_IN_JACOBIAN
    return is_held and min(num_outputs, num_weights) <= _MOST_SIDE


class AllLayers:
    """The likelihood's curvature in every weight that has a prior.

    Args:
        model: The network, its prior and its likelihood.
        means: The trained weights.
        batches: The training rows, as tuples (x, y) or (x, y, weights).

    Attributes:
        f: The network's output on the rows, [N, D].
        y: Their targets.
    """

    def __init__(self, model: BayesianNetwork, means: Weights, batches: Sequence[tuple[Inputs, ...]]) -> None:
        self._model = model
        self._sizes = {name: mean.numel() for name, mean in means.items()}
        centres, scales = zip(*(gaussian_moments(model, name) for name in means), strict=True)
        self._scales = _flat(scales).double()
        self._offset = (_flat(means.values()) - _flat(centres)).double() / self._scales
        self.f, jacobian = _outputs_and_jacobian(model, means, [batch[0] for batch in batches])
        self._jacobian = jacobian.mul_(self._scales.to(jacobian))
        self.y = torch.cat([cast(Tensor, batch[1]) for batch in batches])
        self._weights = torch.ones_like(self.f[:, 0])
        if len(batches[0]) > 2:
            self._weights = torch.cat([cast(Tensor, batch[2]) for batch in batches])
        num_distinct = len({key for batch in batches for key in _row_keys(batch[0])})
        self._rank = max(num_distinct * self.f.shape[1] // 2, 1)

        information = model.likelihood.information(self.f, self.y) * self._weights[:, None, None]
        root = _square_root(information.double())
        self._factor = (root @ self._jacobian.double()).flatten(0, 1)  # B
        if not self._factor.isfinite().all():
            raise FloatingPointError("The curvature is not finite. Check the network's output on this data.")
        # With Gaussian noise the linearised network is a linear regression of these targets on B.
        self._is_regression = model.likelihood.gaussian_noise() is not None
        errors = self.y.reshape(self.f.shape) - self.f if self._is_regression else torch.zeros_like(self.f)
        self._residuals = (root @ errors.double()[..., None]).flatten()
        self._targets = self._residuals + self._factor @ self._offset
        if len(self._factor) > len(self._offset):  # a rotation leaves only P + 1 rows that are not 0
            triangle = torch.linalg.qr(torch.column_stack([self._factor, self._targets]), mode="r").R
            self._factor = triangle[:, :-1]
            self._targets = triangle[:, -1]

    def learn_scales(self, layers: Mapping[str, int]) -> Tensor:
        """Choose a scale for each layer, by MacKay's updates of the evidence. Call it before anything else.

        Each scale has to account for the trained weights. The linearised network's own mode could do without
        the hidden layers, whose features already fit the data, and would be sure of itself in every gap.

        Args:
            layers: For each weight whose scale is learned, its layer's number.

        Returns:
            The factor by which each layer's scale has changed.
        """
        count = max(layers.values()) + 1  # and the weights that keep their prior are one more group
        groups = [torch.full((size,), layers.get(name, count)) for name, size in self._sizes.items()]
        group = torch.cat(groups).to(self.f.device)
        parts = (self._factor[:, group == index] for index in range(count + 1))
        kernels = torch.stack([part @ part.T for part in parts])
        norms = kernels.new_zeros(count + 1).index_add(0, group, self._offset.square())
        identity = torch.eye(kernels.shape[1], dtype=kernels.dtype, device=kernels.device)
        variances = torch.ones_like(norms)
        with progress_bar("prior", _UPDATES, brief=True) as bar:
            for _ in range(_UPDATES):
                inverse = torch.linalg.inv(identity + torch.tensordot(variances, kernels, 1))
                num_determined = variances * (kernels.flatten(1) @ inverse.flatten())
                updated = (norms / num_determined).nan_to_num(1.0).clamp(1e-8, 1e8)
                variances[:count] = updated[:count]
                bar.update()
        factors = variances.sqrt()
        self._scales = self._scales * factors[group]
        self._offset = self._offset / factors[group]
        self._factor = self._factor * factors[group]
        self._jacobian.mul_(factors[group].to(self._jacobian))
        return factors[:count]

    def tuning(self) -> Tuning:
        """What choosing the prior's precision α, and the factor β on the curvature, needs."""
        values, _ = self._kept()
        return Tuning(values, self._offset, self._cost, self._changes, self.f, self.y, self._weights)

    def log_evidence(self, alpha: float) -> Tensor:
        """Laplace's estimate, with the prior's precision multiplied by α. It takes all of the curvature."""
        log_likelihood = self._model.likelihood.log_likelihood(self.f, self.y).double().sum()
        return log_likelihood + (self._residuals.square().sum() - self._cost(alpha)) / 2

    def root(self, alpha: float, beta: float) -> Tensor:
        """R, [K, P], for which RᵀR is the covariance of the weights: exactly, if P is at most K."""
        num_weights = len(self._offset)
        count = min(num_weights, _ROOT_DRAWS)
        orthonormal = torch.linalg.qr(self._offset.new_empty(num_weights, count).normal_()).Q.T
        standard = orthonormal * (num_weights / count) ** 0.5  # its Gram matrix has the mean I
        values, vectors = self._kept()
        along = standard @ self._factor.T @ vectors
        explained = (along * _shrinkage(values, alpha, beta)) @ vectors.T @ self._factor
        return (standard / alpha**0.5 - explained) * self._scales

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        """Of BBᵀ, in rising order."""
        values, vectors = torch.linalg.eigh(self._factor @ self._factor.T)
        return values.clamp_min(0), vectors

    def _kept(self) -> tuple[Tensor, Tensor]:
        values, vectors = self._spectrum
        return values[-self._rank :], vectors[:, -self._rank :]

    def _cost(self, alpha: float) -> float:
        """−2 log p(y), up to a constant."""
        values, vectors = self._spectrum
        log_determinant = (values / alpha).log1p().sum()
        if self._is_regression:
            return float(log_determinant + ((self._targets @ vectors).square() / (1 + values / alpha)).sum())
        return float(log_determinant + alpha * self._offset.square().sum())

    def _changes(self) -> Changes:
        values, vectors = self._kept()
        jacobian = self._jacobian.flatten(0, 1).double()
        directions = vectors.T @ self._factor
        standard = self._offset.new_empty(8, len(self._offset)).normal_()
        under_prior = standard @ jacobian.T
        along = standard @ directions.T
        responses = directions @ jacobian.T

        def changes(alpha: float, beta: float) -> Tensor:
            explained = (along * _shrinkage(values, alpha, beta)) @ responses
            return (under_prior / alpha**0.5 - explained).view(-1, *self.f.shape).to(self.f)

        return changes


def _shrinkage(values: Tensor, alpha: float, beta: float) -> Tensor:
    """(α^−½ − (α + βλ)^−½) / λ, in a form that holds as λ goes to 0."""
    before = alpha**0.5
    after = (alpha + beta * values).sqrt()
    return beta / (before * after * (before + after))


def _outputs_and_jacobian(model: BayesianNetwork, means: Weights, xs: list[Inputs]) -> tuple[Tensor, Tensor]:
    per_row = model.output_shape(xs[0]).numel() * sum(mean.numel() for mean in means.values())
    at_once = min(max(_VALUES_AT_ONCE // per_row, 1), 128)
    chunks = [rows.take(x, some) for x in xs for some in rows.slices(rows.count(x), at_once)]
    outputs = []
    jacobians = []
    with progress_bar("Jacobian", len(chunks), brief=True) as bar:
        for chunk in chunks:
            outputs.append(model.run(chunk, means, Noise())[0])
            jacobians.append(model.runner.jacobian(chunk, means))
            bar.update()
    return torch.cat(outputs), torch.cat(jacobians)


def _square_root(matrices: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices.nan_to_num(0, 0, 0))
    root = (vectors * values.clamp_min(0).sqrt()[:, None]) @ vectors.mT
    return torch.where(matrices.isfinite(), root, torch.nan)


def _row_keys(x: Inputs) -> Iterable[int]:
    """A number for each row, which equal rows share."""
    table = torch.cat([part.cpu().reshape(len(part), -1).double() for part in rows.tensors(x)], 1)
    return (hash(row.tobytes()) for row in table.detach().numpy())


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
