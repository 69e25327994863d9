"""What the guides of GPs share: a start from the data."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from pyrobcnn import checks, rows
from pyrobcnn.guides.base import Guide
from pyrobcnn.latent import Gaussians, Latent, Marginals, Request
from pyrobcnn.models.gp.base import GaussianProcess
from pyrobcnn.rows import Inputs

_FEW_ROWS = 200


class GPGuide(Guide):
    """The guide of a GP: it starts from the data, and gives the mean and variance of f in closed form."""

    model: GaussianProcess
    start_rows = 20_000  # for the units and the centres

    def __init__(self, model: GaussianProcess, restarts: int | None) -> None:
        super().__init__(model)
        checks.optional_counts(restarts=restarts)
        self.restarts = restarts
        self.started = False
        self._fitted_rows: int | None = None

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> Iterator[int]:
        """Each start sets the units, and the first guess of every parameter, from the data."""
        candidates = self.model.starts(x, y, weights, self.restarts)
        for start in candidates:
            with torch.no_grad():
                self.model.apply_start(start)
                self.reset(x, y, weights)
            self.started = True
            yield len(candidates)

    def doubts_start(self, num_rows: int) -> bool:
        """Hyperparameters that few rows drove to an extreme have no gradient to bring them back."""
        before = self._fitted_rows or self.model.num_data or num_rows
        return num_rows != before and (before < _FEW_ROWS or num_rows > 2 * before)

    def finish(self, batches: Iterable[tuple[Inputs, ...]]) -> None:
        self._fitted_rows = self.model.num_data

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        """Start the variational parameters, once the model's hyperparameters are set."""
        raise NotImplementedError

    def predict_f(self, x: Inputs, request: Request) -> Latent:
        """Under Gaussian noise, the mean and variance of f are all that a prediction needs."""
        if not self._has_closed_form(request):
            return super().predict_f(x, request)

        def marginals() -> Marginals:
            mean, variance = self.moments(x)
            return Marginals(mean[None], variance[None])

        return Gaussians(marginals, self._draws(x, request))

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        if self._has_closed_form(request) and not request.return_samples:
            return rows.count(x)  # `moments` has chunks of its own
        return super().rows_at_once(x, request)

    def at_mean(self, x: Inputs) -> Tensor:
        mean, _ = self.moments(x)
        return mean[None]

    def moments(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """The mean and variance of f, each [N, D], in the units of y."""
        raise NotImplementedError

    def _has_closed_form(self, request: Request) -> bool:
        return request.approximation != "mean" and self.model.likelihood.gaussian_noise() is not None

    def get_extra_state(self) -> bool:
        """Save whether the guide has started, so that a later `fit` keeps its values."""
        return self.started

    def set_extra_state(self, state: bool) -> None:
        self.started = state

    def settings(self) -> dict[str, object]:
        return {"restarts": self.restarts}
