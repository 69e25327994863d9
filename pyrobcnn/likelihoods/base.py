"""What every likelihood offers, worked out from its `forward` alone."""

import torch
from pyro.distributions import Independent
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, constraints

from pyrobcnn.arguments import RemembersArguments
from pyrobcnn.latent import Points
from pyrobcnn.likelihoods import marginals
from pyrobcnn.likelihoods.class_prediction import LABEL_FIX, check_labels
from pyrobcnn.likelihoods.class_summary import ClassSummary
from pyrobcnn.likelihoods.number_summary import NumberSummary
from pyrobcnn.likelihoods.prediction import Prediction, shaped
from pyrobcnn.likelihoods.summary import Summary
from pyrobcnn.rows import Array, as_tensor

_INFORMATION_DRAWS = 64


class Likelihood(RemembersArguments):
    """How a model's output f explains the targets. A subclass needs only `forward`.

    Its parameters are learned as points. It is saved with the arguments that it was built from.
    """

    default_drop_prob = 0.05  # of `BernoulliGuide`
    default_lr = 1e-2  # of `fit`
    is_additive = False  # whether y is f plus noise, so that a GP can standardise it
    shifts_start = False  # whether f can lie too far from 0 for training to get there

    def forward(self, f: Tensor) -> Distribution:
        """The distribution of the targets given f.

        Args:
            f: The model's output, [N, ...]. In prediction it is float64, and N counts every draw of every
                row.

        Returns:
            Any Pyro or torch distribution whose first batch dimension is the rows. A `Categorical` gives a
            `ClassPrediction`, and anything else a `RegressionPrediction`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a forward(f) that returns a distribution.")

    def distribution(self, f: Tensor) -> Distribution:
        """Call `forward`, and check that it gives a distribution with the rows first."""
        d = self(f)
        if not isinstance(d, Distribution):
            raise TypeError(
                f"{type(self).__name__}.forward must return a distribution, not a {type(d).__name__}."
            )
        if d.batch_shape[:1] != f.shape[:1]:
            raise ValueError(
                f"For {len(f)} rows, {type(self).__name__}.forward gives a distribution with the batch shape "
                f"{list(d.batch_shape)}. Keep the rows as its first dimension, outside `to_event`."
            )
        return d

    def log_likelihood(self, f: Tensor, y: Tensor) -> Tensor:
        """What training maximises: log p(y | f) of each row, [N]. It reads no values back to the host."""
        d = self.distribution(f)
        return sum_by_row(d.log_prob(targets_of(d, y).to(f.dtype)))

    def information(self, f: Tensor, y: Tensor) -> Tensor:
        """The Fisher information that each row holds about its f, [N, D, D], for `LaplaceGuide`.

        By default it is the mean square of the score, over targets drawn from `forward`.
        """
        noise = self.gaussian_noise()
        if noise is not None:
            return torch.diag_embed(noise.expand_as(f) ** -2)
        with torch.enable_grad():
            repeated = f.detach().repeat(_INFORMATION_DRAWS, 1).requires_grad_()
            d = self.distribution(repeated)
            (score,) = torch.autograd.grad(d.log_prob(d.sample()).sum(), repeated)
        score = score.unflatten(0, (_INFORMATION_DRAWS, -1))
        return torch.einsum("snd,sne->nde", score, score) / _INFORMATION_DRAWS

    def check(self, f: Tensor, y: Tensor) -> None:
        """Raise if the targets cannot be scored. `f` is one made-up row."""
        d = self.distribution(f)
        y = targets_of(d, y)
        core = marginals.elementwise(d)
        if isinstance(core, Categorical):
            check_labels(y, core.param_shape[-1])
            return
        support = marginals.support(d)
        if any(isinstance(bound, Tensor) for bound in vars(support).values()):  # then it depends on f
            return
        inside = support.check(y.double())
        if not inside.all():
            allowed = "whole numbers from 0" if support is constraints.nonnegative_integer else support
            raise ValueError(
                f"y holds {y[~inside].flatten()[0].item():g}, outside the support of a "
                f"{type(core).__name__}: {allowed}. Correct y, or choose another likelihood."
            )

    def check_network(self, last: nn.Module | str | None, f: Tensor) -> None:
        """Raise if a network that ends in that layer, or in "<softmax>" or "<sigmoid>", cannot be meant."""

    def summary(self, f: Tensor, calibration: float) -> Summary:
        """What turns draws of rows like `f` into a prediction."""
        d = self.distribution(f)
        if isinstance(marginals.elementwise(d), Categorical):
            return ClassSummary(self.class_logits, calibration, f.dtype)
        is_unbounded = marginals.support(d) is constraints.real
        return NumberSummary(self, calibration, is_unbounded, self.gaussian_noise(), f.dtype)

    def predict(self, draws: Array) -> Prediction:
        """The prediction that draws of f from any model give.

        Args:
            draws: T draws of f at N rows, [T, N, ...].

        Returns:
            A `ClassPrediction` or a `RegressionPrediction`, averaged over the draws and not calibrated.
        """
        f = as_tensor("draws", draws, detach=False)
        if f.ndim < 3:
            raise ValueError(f"draws must have shape [draws, rows, outputs], but have {list(f.shape)}.")
        return self.summary(f[0, :1].detach(), 1.0).predict(Points(f))

    def class_logits(self, f: Tensor) -> Tensor:
        """The logits of a likelihood whose distribution is categorical, with the classes last."""
        d = marginals.elementwise(self.distribution(f))
        assert isinstance(d, Categorical)
        return d.logits

    def gaussian_noise(self) -> Tensor | None:
        """If y is f plus Gaussian noise, its standard deviation. GPs then have closed forms."""
        return None

    def starting_shift(self, f: Tensor, y: Tensor) -> Tensor:
        """If `shifts_start`, how far to shift each output of a network that now gives `f`."""
        raise NotImplementedError

    def start_noise(self, noise: Tensor, floor: Tensor, *, given: bool) -> None:
        """Take a GP's first guess at additive noise.

        Args:
            noise: Its standard deviation on each output, [D].
            floor: The least that it may become, [D].
            given: Whether the user chose `noise`, which then replaces even a level that is not learned.
        """

    def settings(self) -> dict[str, object]:
        """The constructor's arguments, for saving."""
        return self.arguments()


def targets_of(d: Distribution, y: Tensor) -> Tensor:
    """Reshape `y` to the shape that `d` scores."""
    shape = (d.batch_shape + d.event_shape)[1:]
    return shaped(y, shape, LABEL_FIX) if isinstance(d, Categorical) else shaped(y, shape)


def sum_by_row(values: Tensor) -> Tensor:
    """Sum [N, ...] to [N]."""
    return values if values.ndim == 1 else values.flatten(1).sum(1)


def with_zero(logits: Tensor) -> Tensor:
    """The logits of a no and a yes, along a new last dimension."""
    return torch.stack([torch.zeros_like(logits), logits], -1)


def refuse_squashed(last: nn.Module | str | None, *squashes: str) -> None:
    """Raise if the network ends in one of `squashes`, such as "softmax", and so gives no logits."""
    for name in squashes:
        if last == f"<{name}>":
            alternative = ", or make it a log-softmax" if name == "softmax" else ""
            raise ValueError(
                f"The network ends in a {name}, but the likelihood takes logits and applies its own. "
                f"Remove the {name}{alternative}."
            )


def check_width(likelihood: Likelihood, own: Tensor, f: Tensor) -> None:
    """Raise unless the likelihood has one parameter for all outputs, or one for each."""
    if len(own) not in (1, f.shape[-1]):
        name = type(likelihood).__name__
        raise ValueError(
            f"The likelihood has parameters for {len(own)} outputs, but the model has {f.shape[-1]}. "
            f"Pass likelihood={name}({f.shape[-1]})."
        )


def independent(d: Distribution) -> Distribution:
    """`d.to_event(1)`, without the validation that would read values back to the host."""
    return Independent(d, 1, validate_args=False)
