"""What the guides of GPs share: a start from the data."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from pyrobcnn import checks, rows
from pyrobcnn.guides.base import Guide, Recipe
from pyrobcnn.latent import Gaussians, Latent, Marginals, Request
from pyrobcnn.models.gp.base import GaussianProcess
from pyrobcnn.rows import Inputs

_FEW_ROWS = 200
_START_ROWS = 20_000  # for the units and the centres
_NETWORK_START_ROWS = 2048
_BOUND_DRAWS = 256

NETWORK_RECIPE = Recipe(lr=0.02, batch_size=128, steps=1000, min_epochs=10)


class GPGuide(Guide):
    """The guide of a GP: it starts from the data, and gives the mean and variance of f in closed form.

    `predict_f` runs any network once, so that `draw`, `marginals` and `reset` all get its features as `x`.
    """

    model: GaussianProcess

    def __init__(self, model: GaussianProcess, restarts: int | None) -> None:
        super().__init__(model)
        checks.optional_counts(restarts=restarts)
        self.restarts = restarts
        self.started = False
        self.start_rows = _START_ROWS if model.body is None else _NETWORK_START_ROWS
        self._fitted_rows: int | None = None

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> Iterator[int]:
        """Each start sets the units, and the first guess of every parameter, from the data."""
        self.build()
        with torch.no_grad():
            x = self.model.embed(x)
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

    def reset(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        """Start the variational parameters, once the model's hyperparameters are set."""
        raise NotImplementedError

    def predict_f(self, x: Inputs, request: Request) -> Latent:
        """Under Gaussian noise, the mean and variance of f are all that a prediction needs."""
        x = self.model.embed(x)
        if not self._has_closed_form(request):
            return super().predict_f(x, request)
        marginals = self.marginals(x)
        return Gaussians(lambda: marginals, self._draws(x, request), marginals.noise)

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        if self._has_closed_form(request) and not request.return_samples:
            return rows.count(x)  # `marginals` has chunks of its own
        return super().rows_at_once(x, request)

    def at_mean(self, x: Inputs) -> Tensor:
        return self.marginals(rows.single(x, "A GP")).mean.mean(0, keepdim=True)

    def marginals(self, x: Tensor) -> Marginals:
        """The mean and variance of f, each [P, N, D], in the units of y."""
        raise NotImplementedError

    def log_evidence(self, x: Inputs, y: Tensor) -> Tensor:
        if self.model.body is not None:
            raise ValueError(
                "The network's weights are point estimates, which the evidence cannot charge for. Compare "
                "such models by their scores on held-out rows."
            )
        return self._log_evidence(self.model.embed(x), self.model.tensor(y))

    def _log_evidence(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _expected_log_likelihood(
        self, draw: Callable[[], Tensor], mean: Tensor, variance: Tensor, y: Tensor
    ) -> Tensor:
        """Of all the rows, in closed form from f's moments if there is one, and otherwise from draws."""
        likelihood = self.model.likelihood
        noise = likelihood.gaussian_noise()
        if noise is not None:
            return likelihood.log_likelihood(mean, y).sum() - (variance / noise**2).sum() / 2
        return torch.stack([likelihood.log_likelihood(draw(), y).sum() for _ in range(_BOUND_DRAWS)]).mean()

    def _has_closed_form(self, request: Request) -> bool:
        return request.approximation != "mean" and self.model.likelihood.gaussian_noise() is not None

    def get_extra_state(self) -> bool:
        """Save whether the guide has started, so that a later `fit` keeps its values."""
        return self.started

    def set_extra_state(self, state: bool) -> None:
        self.started = state

    def settings(self) -> dict[str, object]:
        return {"restarts": self.restarts}
