"""The closed form of a mixture of Gaussians, against the same mixture through `forward` and SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from pyrobcnn.latent import Points
from pyrobcnn.likelihoods.averaged import Averaged
from pyrobcnn.likelihoods.belief import Blend, Gaussian, Pooled, Rescaled
from pyrobcnn.likelihoods.flattening import FlattenedBlend
from pyrobcnn.likelihoods.gaussian_mixture import GaussianMixture
from pyrobcnn.likelihoods.warp import Warp, Warped
from pyrobcnn.models import HeteroscedasticLikelihood, MixtureLikelihood


def belief(draws, num_clusters=None):
    summary = MixtureLikelihood(2).summary(draws[0], 1.0)
    return summary.predict(Points(draws, num_clusters)).belief


def test_it_is_the_likelihood_averaged_over_the_draws():
    draws = 2 * torch.randn(6, 5, 18, dtype=torch.float64)
    y = 3 * torch.randn(5, 2, dtype=torch.float64)
    ours = belief(draws)
    oracle = Averaged(MixtureLikelihood(2), draws)
    assert isinstance(ours, GaussianMixture)
    torch.testing.assert_close(ours.moments, oracle.moments)
    for method in ("cdf", "log_prob", "log_prob_of_each"):
        torch.testing.assert_close(getattr(ours, method)(y), getattr(oracle, method)(y))


def test_clusters_keep_the_moments_and_close_draws_keep_the_quantiles():
    centres = torch.randn(3, 5, 18, dtype=torch.float64)
    draws = centres.repeat(4, 1, 1) + 0.03 * torch.randn(12, 5, 18, dtype=torch.float64)
    draws[:, 0, 0] = -1e4  # a weight that rounds to 0
    merged = belief(draws, 3)
    whole = belief(draws)
    assert merged.means.shape[1] == 3
    torch.testing.assert_close(merged.moments, whole.moments)
    torch.testing.assert_close(merged.interval(0.95), whole.interval(0.95), rtol=0, atol=5e-3)


@given(st.integers(0, 10**6), st.sampled_from([1e-6, 0.025, 0.3, 0.5, 0.9, 1 - 1e-6]), st.floats(0, 3))
def test_quantiles_of_far_narrow_and_slight_components(seed, level, wildness):
    rng = np.random.default_rng(seed)
    weights = np.exp(3 * wildness * rng.normal(size=(4, 6)))
    weights /= weights.sum(0)
    means = 10**wildness * rng.normal(size=(4, 6))
    spreads = np.exp(wildness * rng.normal(size=(4, 6)))
    parts = (torch.tensor(values)[:, None, :, None] for values in (weights, means, spreads))
    found = GaussianMixture.of(*parts, None).quantile(level)[:, 0].tolist()
    for end, w, mean, spread in zip(found, weights.T, means.T, spreads.T, strict=True):
        each = stats.norm(mean, spread)
        root = optimize.brentq(lambda y: w @ each.cdf(y) - level, -1e7, 1e7, xtol=1e-14, maxiter=500)  # noqa: B023
        assert end == pytest.approx(root, abs=1e-6 * spread.min() + 1e-9 * spread.max())


def test_a_row_that_is_not_a_number_spoils_no_other():
    draws = torch.randn(2, 3, 18, dtype=torch.float64)
    draws[:, 1] = torch.nan
    assert belief(draws).quantile(0.9).isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("knees", [(2.0, 2.0), (2.0, 5.0)])
def test_an_ensembles_quantiles_are_those_of_its_cdf_whether_or_not_the_warps_agree(knees, whole):
    def warped(latent, knee):
        knee, top, floor = torch.tensor([[knee], [30.0], [0.0]], dtype=torch.float64)
        return Warped(Rescaled(latent, knee, top / 10), Warp(knee, top, floor, whole))

    mean, spread = torch.randn(2, 15, 2, dtype=torch.float64)
    parts = [
        warped(belief(torch.randn(4, 5, 18, dtype=torch.float64)), knees[0]),
        warped(Averaged(HeteroscedasticLikelihood(), torch.randn(3, 5, 4)), knees[0]),
        Pooled(warped(Gaussian(mean, spread.exp(), spread), knees[1]), torch.arange(15).view(3, 5)),
    ]
    weights = torch.tensor([0.2, 0.5, 0.3], dtype=torch.float64)
    expected = Blend(parts, weights).interval(0.8)
    ours = FlattenedBlend(parts, weights)
    torch.testing.assert_close(ours.interval(0.8), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(ours.interval_in_fixed_steps(0.8), expected, rtol=0, atol=1e-3)
