"""The default for photographs. A tiny transformer with random weights stands in for the pretrained one."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from pyrobcnn import BayesianImageClassifier, load
from pyrobcnn.cli.main import main
from pyrobcnn.data.images import open_images
from pyrobcnn.estimators.images.architectures import network_for, suitable_arch
from pyrobcnn.estimators.images.choice import image_task
from pyrobcnn.estimators.methods import NETWORK_METHODS
from pyrobcnn.models import Backbone, Dinov2

pytestmark = pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")
QUICK = {"image_size": 28, "epochs": 20, "random_state": 0, "verbose": False, "device": "cpu"}


@pytest.fixture(autouse=True, scope="module")
def downloads():
    """Whether each body that was built asked for its weights."""
    create = timm.create_model
    asked = []

    def tiny(name, pretrained, **options):
        asked.append(pretrained)
        return create(name, embed_dim=24, depth=1, num_heads=2, init_values=1.0, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", tiny)
        yield asked


def photographs(count, seed=0):
    """Noise, which is redder in one class and bluer in the other."""
    labels = np.arange(count) % 2
    pixels = np.random.default_rng(seed).integers(0, 180, (count, 28, 28, 3))
    return (pixels + 70 * np.eye(3, dtype=int)[2 * labels][:, None, None]).astype(np.uint8), labels


def task_of(x, y, arch="auto"):
    return image_task(open_images(x, y), arch, 28, seed=0, device="cpu", epochs=20, augment=False)


@pytest.fixture(scope="module")
def classifier(downloads):
    return BayesianImageClassifier(**QUICK).fit(*photographs(100))


def patches():
    """Of 32 × 32 pixels, from a real photograph."""
    china = load_sample_image("china.jpg")[::2, ::2]
    return np.stack(
        [china[top : top + 32, left : left + 32] for top in (90, 130, 170) for left in (30, 90, 150)]
    )


def digits(zoom):
    return (15 * load_digits().images[:20]).astype(np.uint8).repeat(zoom, 1).repeat(zoom, 2)


@pytest.mark.parametrize(
    ("images", "arch"),
    [
        (patches, "dinov2"),
        (lambda: patches()[..., 1], "dinov2"),
        (lambda: patches()[:, :8, :8], "lenet"),
        (lambda: patches()[..., [0, 1, 2, 0, 1]], "lenet"),
        (lambda: digits(4), "lenet"),
        (lambda: digits(4)[..., None].repeat(3, 3), "lenet"),
        (lambda: 1 - digits(4) / 255, "lenet"),
        (lambda: digits(16), "dinov2"),
    ],
)
def test_auto_suits_the_images(images, arch):
    assert suitable_arch(open_images(images()))[0] == arch


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ([(100, 150), (150, 100), (90, 90)], (224, 224)),
        ([(64, 256), (70, 280)], (112, 448)),
        ([(32, 32)], (168, 168)),
        ([(64, 64)] * 1001, (168, 168)),
        ([(64, 64)] * 10_001, (112, 112)),
    ],
)
def test_the_size_follows_the_images_shape_and_number(shapes, size):
    blank = {shape: np.zeros(shape, np.uint8) for shape in set(shapes)}
    net, image_format = network_for(
        "dinov2", open_images([blank[shape] for shape in shapes], [0] * len(shapes)), None, 2
    )
    assert (image_format.height, image_format.width) == size
    assert net(torch.zeros(1, 3, *size)).shape == (1, 2)


@pytest.mark.parametrize("stored", [lambda x: x / 64 - 2, lambda x: 16 * x.astype(np.uint16)])
def test_pixels_of_an_unusual_range_reach_the_body_standardised(stored):
    source = open_images(stored(patches()))
    _, image_format = network_for("dinov2", source, 28, 2)
    std, mean = torch.std_mean(torch.tensor(np.stack([image_format.load(source, at) for at in range(9)])))
    assert abs(mean) < 0.1
    assert 0.8 < std < 1.2


def test_it_learns_says_what_it_chose_and_scores_every_image(classifier):
    assert "DINOv2, frozen" in classifier.chosen_
    assert classifier.posterior_.encoder.format.interpolation == "bicubic"
    assert "look like photographs" in classifier.chosen_
    assert classifier.held_out_scores().rows == 100
    assert classifier.score(*photographs(50, 1)) == 1


def test_one_familiar_image_in_twenty_is_novel_and_all_of_another_kind(classifier):
    familiar = classifier.predict_distribution(photographs(400, 1)[0]).novelty
    assert 0.005 < (familiar > 1).double().mean() < 0.12  # the limit rests on 100 images
    assert (classifier.predict_distribution(patches()).novelty > 1).all()


def test_each_image_is_encoded_once_and_every_method_predicts_as_the_whole_network(monkeypatch):
    task = task_of(*photographs(20))
    features = Dinov2.features
    seen = []
    monkeypatch.setattr(Dinov2, "features", lambda net, x: seen.append(len(x)) or features(net, x))
    kept, held = torch.arange(20).split(16)
    posteriors = [task.train(method, kept).posterior for method in NETWORK_METHODS]
    quick = [task.predict(posterior, held) for posterior in posteriors]
    assert sum(seen) == 20
    for posterior, expected in zip(posteriors, quick, strict=True):
        found = posterior.predict(task.subset(held), seed=0)
        torch.testing.assert_close(found.probs, expected.probs, atol=0.1, rtol=0)
        torch.testing.assert_close(found.novelty, expected.novelty, atol=1e-3, rtol=0)
        assert torch.equal(found.labels, task.labels[held])


@pytest.mark.parametrize(("arch", "few"), [("auto", 300), ("mlp", 300), ("mlp", 0)])
def test_copies_do_not_vouch_for_each_other(arch, few, monkeypatch):
    monkeypatch.setattr("pyrobcnn.estimators.images.end_to_end._FEW_FROM_SCRATCH", few)
    x = np.random.default_rng(0).integers(0, 250, (120, 2, 2, 3)).repeat(14, 1).repeat(14, 2).astype(np.uint8)
    y = np.arange(120) % 2  # which has nothing to do with the images
    task = task_of(np.concatenate([x, x, x + 1]), np.tile(y, 3), arch)
    folds = task.folds(torch.arange(360), 5, 0).view(3, 120)
    assert torch.equal(folds[1], folds[0])
    assert (folds[2] == folds[0]).double().mean() > 0.95
    prediction, labels = task.train("point", torch.arange(360)).held_out
    assert len(labels) <= 126
    assert -prediction.log_prob(labels).mean() > 0.6


@pytest.mark.parametrize("labels", [[0, 1], [0, 1, 1], [0, 1, 2, 2, 2, 2, 2, 2]])
@pytest.mark.parametrize("arch", ["auto", "mlp"])
def test_a_class_may_have_one_image(labels, arch):
    x, _ = photographs(len(labels))
    with pytest.warns(UserWarning, match="under 5 different images.*'0', '1'. Add images.*never held out"):
        prediction = BayesianImageClassifier(arch, **QUICK).fit(x, labels).predict_distribution(patches())
    assert prediction.probs.shape == (9, len(set(labels)))
    assert prediction.probs.isfinite().all()
    assert prediction.novelty.isfinite().all()


def test_the_commands_take_its_file_and_download_nothing(
    classifier, downloads, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    x, y = photographs(12, 1)
    for at, (pixels, label) in enumerate(zip(x, y, strict=True)):
        Path(f"new/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((40 + at, 35)).save(f"new/{label}/{at}.png")
    classifier.save("m")
    downloads.clear()
    assert main(["evaluate", "m", "new", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["error"] == 0
    assert main(["export", "m", "--seed", str(classifier.seed_), "--out", "m.onnx"]) == 0
    encoded = np.stack(list(load("m").encoder.encode(x)))
    assert not any(downloads)

    expected = classifier.predict_distribution(x)
    probs, novelty = onnxruntime.InferenceSession("m.onnx").run(["probs", "novelty"], {"x": encoded})
    np.testing.assert_allclose(probs, expected.probs, atol=1e-4)
    np.testing.assert_allclose(novelty, expected.novelty, atol=1e-3)
    assert main(["compare", "new", "--image-size", "28", "--epochs", "3", "--methods", "auto"]) == 0


@pytest.mark.parametrize("is_forbidden", [False, True])
def test_without_the_weights_the_error_says_what_to_do(is_forbidden, monkeypatch, tmp_path, capsys):
    def offline(*args, **options):
        raise OSError("no connection")

    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_forbidden)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "elsewhere/hub")
    x, y = photographs(4)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    assert main(["fit", str(tmp_path / "a.npz"), "--out", str(tmp_path / "m")]) == 1
    error = capsys.readouterr().err
    assert "hf download timm/vit_small_patch14_dinov2.lvd142m" in error
    assert "--arch lenet" in error
    assert "not in elsewhere/hub" in error
    assert ("HF_HUB_OFFLINE" in error) == is_forbidden
    assert ("no connection" in error) != is_forbidden
    assert "Check the name" not in error
    with pytest.raises(ValueError, match="Check the name"):
        Backbone("timm/resnet18.nonesuch", 2)
