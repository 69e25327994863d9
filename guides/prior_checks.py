"""What a guide needs of a network's prior, and the errors for a prior that it cannot honour."""

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints

from pyrobcnn.models.base import Model
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.models.networks.stated import elementwise
from pyrobcnn.sites import HANDLERS


def check_covers_weights(model: BayesianNetwork) -> None:
    """Raise unless each prior is a density on all real values of its whole weight, and samples no site."""
    with HANDLERS, poutine.block(), poutine.trace() as tracer:
        priors = {name: model.prior(name) for name in model.weight_names}
    if tracer.trace.stochastic_nodes:
        raise ValueError(
            f"The model's prior() samples the site {tracer.trace.stochastic_nodes[0]!r}, which this guide "
            "does not cover. Pass prior='learned', or run one of Pyro's autoguides or NUTS."
        )
    for name, prior in priors.items():
        shape = model.net.get_parameter(name).shape
        if prior.batch_shape or prior.event_shape != shape:
            raise ValueError(
                f"The prior of {name} must have the whole weight as its event. Return "
                f"distribution.expand({list(shape)}).to_event({len(shape)}) from prior()."
            )
        support: object = prior.support
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        if not isinstance(support, type(constraints.real)):
            raise ValueError(
                f"The prior of {name} is a {_family(prior)}, which rules out some values, and this guide can "
                "reach them all. Use AutoNormal or NUTS, which keep to a prior's support."
            )


def refuse_learned(model: Model, guide: str) -> None:
    """Raise if the model learns its prior. `guide` names one whose objective is no bound on the evidence."""
    if isinstance(model, BayesianNetwork) and model.priors.learned:
        raise ValueError(
            f"{guide} cannot learn a prior: its objective is no bound on the evidence, and improves without "
            "end as the scale and the weights shrink to 0. State the prior, or use MeanFieldGuide, or "
            "LaplaceGuide on a trained network."
        )


def check_independent(model: BayesianNetwork, name: str) -> None:
    """Raise unless the prior treats each number in a masked weight on its own."""
    prior = model.prior(name)
    if elementwise(prior).event_shape:
        raise ValueError(
            f"The prior of {name} is a {_family(prior)}, which ties its numbers together, so the KL of a "
            "mask on it has no closed form. Mask other layers, or use MeanFieldGuide."
        )


@torch.no_grad()
def gaussian_moments(model: BayesianNetwork, name: str) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of a weight's prior, in its shape. `LaplaceGuide` needs a Gaussian."""
    prior = elementwise(model.prior(name))
    if not isinstance(prior, Normal):
        raise ValueError(
            f"LaplaceGuide needs independent Gaussian priors, but that of {name} is a {_family(prior)}. Give "
            "it a Normal, name a `layer` that has one, or use MeanFieldGuide."
        )
    weight = model.net.get_parameter(name)
    return prior.loc.to(weight).expand_as(weight), prior.scale.to(weight).expand_as(weight)


def _family(prior: Distribution) -> str:
    return type(elementwise(prior)).__name__
