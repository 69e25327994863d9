"""An exact GP turned into a sparse one, which holds none of its training rows."""

from collections.abc import Mapping
from typing import cast

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from pyrobcnn.models.clusters import clusters
from pyrobcnn.models.gp.exact import ExactGP
from pyrobcnn.models.gp.svgp import SVGP
from pyrobcnn.models.ledger import StateDict

_USUAL_ROWS = 16  # in a cluster
_LEAST_ROWS = 8
_BLOCK = 32  # inducing points that are added at a time
_UNEXPLAINED = 0.25  # of the predictive variance, that the inducing points may leave
_JITTER = 1e-8
_ROOT = "chol_variational_covar"  # GPyTorch's name for the Cholesky factor of q's covariance


class CompactSVGP(SVGP):
    """An SVGP that saves the root of q's covariance as a triangle in float32, in a quarter of the space."""

    def own_state(self) -> StateDict:
        """The state dictionary, with each root as a vector of M(M + 1)/2 values."""
        state = super().own_state()
        rows, columns = torch.tril_indices(self.num_inducing, self.num_inducing)
        for key, value in state.items():
            if key.endswith(_ROOT):
                state[key] = cast(Tensor, value).detach()[rows, columns].float()
        return state

    def load_learned_state(self, state: Mapping[str, object]) -> None:
        """Load what `own_state` gave."""
        unpacked = dict(state)
        rows, columns = torch.tril_indices(self.num_inducing, self.num_inducing)
        for key, value in state.items():
            if key.endswith(_ROOT):
                root = self.anchor.new_zeros(self.num_inducing, self.num_inducing)
                root[rows, columns] = self.tensor(cast(Tensor, value))
                unpacked[key] = root
        super().load_learned_state(unpacked)


@torch.no_grad()
def without_rows(exact: ExactGP, most_inducing: int = 384) -> CompactSVGP:
    """Approximate a trained exact GP by an SVGP that holds none of its training rows.

    The SVGP has the same hyperparameters, and the optimal q(u) under them. Its inducing points are drawn from
    a Gaussian for each cluster of eight or more distinct rows, so they depend on the rows only through those
    clusters' means and covariances. They are not optimised, since that would pull them onto the rows.

    Args:
        exact: A GP that holds its training rows, with `average=False`. It is left as it is.
        most_inducing: The most inducing points. They are drawn from torch's random stream until they explain
            f nearly as well as the rows do. What they leave unexplained widens the prediction.

    Returns:
        The SVGP, on the same device. Use it under a `BaselineGuide`.
    """
    rows = exact.get_extra_state()
    if not rows:
        raise ValueError("This exact GP has no training rows to approximate. Fit it first.")
    x = rows["x"]
    weights = rows.get("weights", torch.ones_like(rows["y"]))
    points = _drawn_like(x, most_inducing)
    points = points[: _num_needed(exact, points)]

    sparse = _with_hyperparameters_of(exact, len(points))
    for output, y in enumerate(rows["y"].T):
        sparse.set_optimal_q(output, points, x, y, weights[:, output])
    sparse.load_learned_state(sparse.own_state())  # rounds q, so that a saved copy predicts the same
    return sparse


def _drawn_like(x: Tensor, count: int) -> Tensor:
    """Points, [count, Q], from a mixture with the mean and covariance of each cluster of the rows."""
    x = x.unique(dim=0)
    spread = x.std(0, correction=0)
    standardised = (x - x.mean(0)) / torch.where(spread > 0, spread, 1)
    centres, labels = clusters(standardised, usual_size=_USUAL_ROWS, least_size=_LEAST_ROWS, most=count)
    roots = []
    for cluster, centre in enumerate(centres):
        offsets = standardised[labels == cluster] - centre
        variances, directions = torch.linalg.eigh(offsets.T @ offsets / len(offsets))
        roots.append(directions * variances.clamp_min(0).sqrt())

    # Each cluster gets points in proportion to its rows, and they come in random order.
    evenly_spaced = torch.linspace(0, len(x) - 1, count).round().long()
    owners = labels.sort().values[evenly_spaced[torch.randperm(count)]]
    noise = torch.randn(count, x.shape[1], 1, dtype=x.dtype).to(x.device)
    drawn = centres[owners] + (torch.stack(roots)[owners] @ noise)[..., 0]
    return x.mean(0) + spread * drawn


def _num_needed(exact: ExactGP, points: Tensor) -> int:
    """How many of the points it takes until the next block of them tells little more about any output."""
    unexplained = []
    for gp in exact.processes:
        prior = gp.kernel(points).to_dense() + _JITTER * torch.eye(len(points)).to(points)
        given_earlier = psd_safe_cholesky(prior).diagonal().square()  # f's variance, given the points before
        predictive = gp.posterior(points).lazy_covariance_matrix.diagonal() + gp.likelihood.noise
        unexplained.append(given_earlier / predictive)
    shares = torch.stack(unexplained).amax(0)
    for start in range(0, len(points), _BLOCK):
        if shares[start : start + _BLOCK].mean() < _UNEXPLAINED:
            return min(start + _BLOCK, len(points))
    return len(points)


def _with_hyperparameters_of(exact: ExactGP, num_inducing: int) -> CompactSVGP:
    settings = exact.settings()
    del settings["max_fit_rows"], settings["average"]
    sparse = CompactSVGP(num_inducing=num_inducing, **settings)  # type: ignore[arg-type]
    sparse.to(exact.anchor.device)
    sparse.kernels.load_state_dict(exact.kernels.state_dict())
    sparse.likelihood.load_state_dict(exact.likelihood.state_dict())
    for name in ("x_mean", "x_scale", "y_mean", "y_scale", "slope", "intercept"):
        getattr(sparse, name).copy_(getattr(exact, name))
    return sparse
