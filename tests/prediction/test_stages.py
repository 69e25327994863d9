"""The novelty of a pretrained body, which compares its last stages."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pyrobcnn import Posterior, load
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import Backbone, BayesianNetwork
from pyrobcnn.prediction.features import side_by_side
from pyrobcnn.prediction.novelty import Responses, Stages
from pyrobcnn.storage import container
from pyrobcnn.storage.migrations import from_version_2

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")


def posterior_of(name, **options):
    model = BayesianNetwork(Backbone(name, 3, pretrained=False, **options), layers=["head"])
    return Posterior(model, BernoulliGuide(model))


def test_with_one_cluster_it_is_the_geometric_mean_of_shrunk_mahalanobis_distances():
    stages = [torch.randn(20, width) @ torch.randn(width, width) for width in (3, 7)]
    expected = np.ones(5)
    for stage in stages:
        known, new = np.split(F.normalize(stage).double().numpy(), [15])
        covariance = np.cov(known.T, bias=True)
        precision = np.linalg.inv(np.eye(len(covariance)) + covariance / covariance.diagonal().mean())
        gaps = new - known.mean(0)
        expected *= (gaps @ precision * gaps).sum(1) ** 0.25
    features = side_by_side(stages).double()
    np.testing.assert_allclose(Stages.of(features[:15]).distances(features[15:]), expected, rtol=1e-4)


@pytest.mark.parametrize(("name", "side"), [("test_resnet", 32), ("test_convnext", 32), ("test_vit", 160)])
def test_the_earlier_stage_is_the_one_that_timm_gives(name, side):
    posterior = posterior_of(name)
    x = torch.randn(3, 3, side, side)
    body = posterior.mean_network().body
    earlier = body.forward_intermediates(x, intermediates_only=True)[-2].mean((2, 3))
    tolerance = 0.01 if name == "test_vit" else 1e-4  # timm leaves out the class token, one of 101
    expected = side_by_side([earlier, body(x)])
    torch.testing.assert_close(posterior._features(x), expected, atol=tolerance, rtol=0)


def test_it_is_saved_and_notices_another_kind_of_image(tmp_path):
    x = torch.rand(60, 3, 32, 32)
    posterior = posterior_of("test_convnext").fit_novelty(x)
    assert isinstance(posterior.familiar.measure, Stages)
    posterior.save(tmp_path / "m")
    torch.testing.assert_close(*(p.predict(x, 2).novelty for p in (load(tmp_path / "m"), posterior)))
    assert (posterior.predict(x * torch.tensor([1, 0, 0])[:, None, None], 2).novelty > 1).all()


def test_a_backbone_in_a_file_of_format_2_keeps_its_novelty(tmp_path):
    x = torch.rand(30, 3, 32, 32)
    posterior = posterior_of("test_resnet", by_stages=False).fit_novelty(x)
    assert isinstance(posterior.familiar.measure, Responses)
    saved = dict(posterior.contents())
    del saved["description"]["model"]["parts"]["net"]["settings"]["by_stages"]
    from_version_2(saved)
    container.write(tmp_path / "m", saved)
    torch.testing.assert_close(*(p.predict(x, 2).novelty for p in (load(tmp_path / "m"), posterior)))
