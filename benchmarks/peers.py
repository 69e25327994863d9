"""Prediction as other tools do it. Each `Predict` gives the mean probabilities for one batch."""

import copy
from collections.abc import Callable, Sequence

import gpytorch
import pyro
import torch
from pyro.infer import Predictive
from torch import Tensor, nn

from pyrobcnn.guides.base import Guide

Predict = Callable[[Tensor, int], Tensor]


def with_dropout(net: nn.Module, layers: Sequence[str], *, on_input: bool = False) -> nn.Module:
    """A copy of the same network, with `nn.Dropout` beside the named layers."""
    net = copy.deepcopy(net)
    for name in layers:
        pair = [net.get_submodule(name), nn.Dropout(0.5)]
        net.set_submodule(name, nn.Sequential(*(reversed(pair) if on_input else pair)))
    return net


def plain_loop(net: nn.Module) -> Predict:
    return lambda x, draws: sum(net.train()(x).softmax(-1) for _ in range(draws)) / draws


def gaussian_loop(net: nn.Module, scale: float) -> Predict:
    def one_pass(x: Tensor) -> Tensor:
        weights = {name: w + scale * torch.randn_like(w) for name, w in net.named_parameters()}
        return torch.func.functional_call(net, weights, (x,)).softmax(-1)

    return lambda x, draws: sum(one_pass(x) for _ in range(draws)) / draws


def pyro_predictive(net: nn.Module) -> Predict:
    """Pyro without pyrobcnn. It must run in sequence: in parallel, all its dropout draws are the same."""

    def model(x: Tensor) -> None:
        pyro.deterministic("f", net.train()(x))

    return lambda x, draws: Predictive(model, num_samples=draws)(x)["f"].softmax(-1).mean(0)


def predictive_on(guide: Guide) -> Predict:
    """Stock Predictive on pyrobcnn's model, whose masks and memory layout it inherits."""

    def predict(x: Tensor, draws: int) -> Tensor:
        return (
            Predictive(guide.model, guide=guide, num_samples=draws, return_sites=["f"])(x)["f"]
            .softmax(-1)
            .mean(0)
        )

    return predict


def baal(net: nn.Module, folded: bool) -> Predict:
    from baal.bayesian.dropout import patch_module
    from baal.modelwrapper import ModelWrapper, TrainingArgs

    wrapper = ModelWrapper(
        patch_module(net, inplace=False).eval(), TrainingArgs(replicate_in_memory=folded, use_cuda=False)
    )
    return lambda x, draws: wrapper.predict_on_batch(x, draws).softmax(1).mean(-1)


def torch_uncertainty(net: nn.Module, folded: bool) -> Predict:
    from torch_uncertainty.methods import mc_dropout

    def predict(x: Tensor, draws: int) -> Tensor:
        return mc_dropout(net, draws, on_batch=folded).eval()(x).unflatten(0, (draws, -1)).softmax(-1).mean(0)

    return predict


class _ExactGP(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=x.shape[1]))

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def gpytorch_cached(x: Tensor, y: Tensor, exact: bool) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A hand-written GP's mean and variance. Unless `exact`, the variance is GPyTorch's approximate one."""
    gp = _ExactGP(x, y).to(x).eval()

    def predict(rows: Tensor) -> tuple[Tensor, Tensor]:
        with (
            torch.no_grad(),
            gpytorch.settings.fast_pred_var(),
            gpytorch.settings.max_cholesky_size(len(x) if exact else 800),
        ):
            y = gp.likelihood(gp(rows))
            return y.mean, y.variance

    return predict
