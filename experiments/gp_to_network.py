"""One hidden layer of cosine, ReLU or tanh units approaches its GP as it widens. Then the network guides.

The hyperparameters are fixed, and each width has the exact posterior over its output weights.
"""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from experiments.harness import Experiment
from pyrobcnn import Posterior, RegressionPrediction, fit
from pyrobcnn.evaluation import plots
from pyrobcnn.guides import BaselineGuide, BernoulliGuide, MeanFieldGuide, VSSGPGuide
from pyrobcnn.likelihoods.belief import Gaussian
from pyrobcnn.models import MLP, BayesianNetwork, ExactGP, GaussianLikelihood, SpectralGP

LENGTHSCALE, NOISE, WIDTHS = 0.5, 0.1, (5, 50, 1000)
KERNELS = {"cos": "squared_exponential", "relu": "arc_cosine", "tanh": None}
GRID = torch.linspace(-3, 3, 150, dtype=torch.float64)


def conditioned(model: SpectralGP | ExactGP, x: Tensor, y: Tensor) -> RegressionPrediction:
    guide = VSSGPGuide(model, frequencies="fixed") if isinstance(model, SpectralGP) else BaselineGuide(model)
    guide.start(x, y)
    return Posterior(model, guide).predict(GRID)


def tanh_gp(x: Tensor, y: Tensor) -> RegressionPrediction:
    """This kernel has no closed form, so integrate over the weight and the bias on a grid."""
    nodes = torch.tensor(np.linspace(-6, 6, 161))
    w, b = torch.cartesian_prod(nodes, nodes).T
    root = (2 * (-0.5 * (w**2 + b**2)).softmax(0)).sqrt()
    train, new = (root * (points[:, None] / LENGTHSCALE * w + b).tanh() for points in (x, GRID))
    cross = new @ train.T
    gain = torch.linalg.solve(train @ train.T + NOISE**2 * torch.eye(len(x)), cross.T).T
    variance = (new.square().sum(1) - (gain * cross).sum(1))[:, None]
    belief = Gaussian((gain @ y)[:, None], (variance + NOISE**2).sqrt(), variance.sqrt())
    return RegressionPrediction.of(belief, belief.mean.dtype)


def distance(a: RegressionPrediction, b: RegressionPrediction) -> float:
    """The root mean square, over the grid, of the 2-Wasserstein distance between two predictions."""
    return ((a.mean - b.mean).square() + (a.epistemic_std - b.epistemic_std).square()).mean().sqrt().item()


def main(argv: Sequence[str] | None = None) -> None:
    run = Experiment("gp_to_network", __doc__, argv)
    x = torch.cat([torch.rand(15) - 1.5, torch.rand(15) + 0.5]).double()
    y = (2.5 * x).sin() + 0.3 * x + 0.07 * torch.randn(30)
    x, y = ((values - values.mean()) / values.std(correction=0) for values in (x, y))
    fixed = {"lengthscale": LENGTHSCALE, "noise": NOISE}

    figure, distances = Figure(figsize=(13, 6.2), layout="constrained"), {}
    for axes, (units, kernel) in zip(
        figure.subplots(3, 6, sharex=True, sharey=True), KERNELS.items(), strict=True
    ):
        limit = conditioned(ExactGP(1, kernel=kernel, **fixed), x, y) if kernel else tanh_gp(x, y)
        panels, distances[units] = {}, {}
        for width in run.size(WIDTHS, (2, 3, 4)):
            fits = [
                conditioned(SpectralGP(1, num_features=width, features=units, **fixed), x, y)
                for _ in range(10)
            ]
            panels[f"K = {width}"] = fits[0]
            distances[units][width] = sum(distance(one, limit) for one in fits) / len(fits)
        panels["the GP"] = limit
        for name, make_guide in {
            "Bernoulli, K = 50": BernoulliGuide,
            "mean field, K = 50": MeanFieldGuide,
        }.items():
            model = BayesianNetwork(
                MLP(1, widths=[50], activation=units), GaussianLikelihood(noise=NOISE, learn=False)
            )
            posterior = fit(
                model, make_guide(model), (x, y), epochs=run.size(1000, 2), lr=0.03, device=run.device
            )
            panels[name] = posterior.predict(GRID, 500, joint=True)
        for ax, (title, prediction) in zip(axes, panels.items(), strict=True):
            plots.bands(ax, GRID, prediction, data=(x, y))
            ax.set(title=title if units == "cos" else None, xlim=(-3, 3), ylim=(-4.5, 4.5))
        axes[0].set_ylabel(units)
    print(distances)
    run.save({"distance_to_gp": distances}, figure)


if __name__ == "__main__":
    main()
