"""The members' draws, which run side by side, against passes of the plain network."""

import pytest
import torch

from pyrobcnn.guides.members import MembersGuide
from pyrobcnn.latent import Request
from pyrobcnn.likelihoods.censored import CensoredMixtureLikelihood
from pyrobcnn.models.table import TableModel, TableNet
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.seeding import Stream, derive
from tests.cases import assert_same_mean

X = torch.randn(7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def members(widths, *, balanced, drop_prob=0.25, numeric=(0, 2)):
    model = TableModel(TableNet(3, 9, numeric=numeric, widths=widths), CensoredMixtureLikelihood()).double()
    rates = {f"hidden.{depth}": drop_prob for depth in range(len(widths))}
    guide = MembersGuide(model, rates, members=3, balanced=balanced)
    for weight in guide.parameters():
        weight.data.normal_(0, 0.3)
    return guide


def draws(guide, x, count, seed=0):
    return torch.cat([group.mean for group in guide.predict_f(x, Request(count, seed)).marginals()])


@pytest.mark.parametrize("numeric", [(), (0, 2)])
@pytest.mark.parametrize("widths", [[], [8], [8, 12], [8, 4, 12]])
def test_a_draw_is_a_pass_of_one_member_under_its_masks(widths, numeric):
    guide = members(widths, balanced=False, numeric=numeric)
    with Stream(derive(0, 0), portable=True):
        noise = guide.noise(joint=True)
        each = [guide.model.run_many(X, guide.member(index), {}, noise, 4) for index in range(3)]
    torch.testing.assert_close(draws(guide, X, 12), torch.stack(each, 1).flatten(0, 1))


def test_balanced_draws_of_a_linear_function_have_its_exact_mean_and_an_unbiased_variance():
    guide = members([16], balanced=True)
    last = guide.mean_weights()
    sets = torch.stack([draws(guide, X[:1], 6, seed).view(2, 3, 9) for seed in range(300)])

    seen = []
    with guide.model.net.out.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        for index in range(3):
            scaled = {name: w / 0.75 if "hidden" in name else w for name, w in guide.member(index).items()}
            torch.func.functional_call(guide.model.net, scaled, X[:1])
    terms = last["out.weight"] * torch.stack(seen)[:, None]
    torch.testing.assert_close(sets.mean(1), (0.75 * terms.sum(2) + last["out.bias"]).expand(300, 3, 9))
    assert_same_mean(sets.var(1, correction=0).sum((1, 2)), (0.75 * 0.25 * terms.square().sum()).expand(2))


def test_a_row_is_the_same_in_any_company_and_has_a_gradient():
    guide = members([8, 8], balanced=True)
    posterior = Posterior(guide.model, guide)

    def outputs(x):
        prediction = posterior.predict(x, seed=0, joint=True)
        return torch.cat([prediction.mean, prediction.epistemic_std, *prediction.interval()], 1)

    crowd = torch.cat([X, 50 * torch.randn(9000, 3, dtype=torch.float64)])
    alone = torch.cat([outputs(row[None]) for row in X])
    torch.testing.assert_close(outputs(crowd)[: len(X)], alone, rtol=1e-12, atol=1e-12)
    assert torch.autograd.gradcheck(outputs, X[:1].clone().requires_grad_(), eps=1e-3, atol=1e-3)


def test_each_version_of_a_row_meets_one_member_under_the_masks_of_a_whole_row():
    guide = members([8, 8], balanced=True)
    versions = torch.randn(6, 2, 3, dtype=torch.float64)
    (found,) = guide.predict_over(versions, Request(joint_seed=0)).marginals()
    whole = [draws(guide, rows, None).view(3, 3, 2, 9)[:, at // 2] for at, rows in enumerate(versions)]
    torch.testing.assert_close(found.mean, torch.cat(whole, 1))


def test_reading_a_block_at_a_time_gives_what_the_whole_prediction_does():
    guide = members([8], balanced=True)
    posterior = Posterior(guide.model, guide)
    x = torch.randn(9000, 3, dtype=torch.float64)
    sizes = []

    def medians(prediction):
        sizes.append(len(prediction.mean))
        return prediction.quantile(0.5)

    expected = posterior.predict(x, seed=0, joint=True).quantile(0.5)
    assert torch.equal(posterior.predict_only(x, medians, seed=0), expected)
    assert max(sizes) < len(x)
