import csv
import io
import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from pyrobcnn import load
from pyrobcnn.data.images import open_images
from pyrobcnn.estimators.images.choice import image_task
from pyrobcnn.models import Backbone


@pytest.fixture(autouse=True)
def _photos(cli):
    rng = np.random.default_rng(0)
    for name, brightness in (("dark", 40), ("light", 200)):
        Path("photos", name).mkdir(parents=True)
        for index in range(8):
            pixels = brightness + rng.integers(-30, 30, (12 + index % 2, 12, 3))
            image = Image.fromarray(pixels.astype(np.uint8)).convert("L" if index == 3 else "RGB")
            image.save(f"photos/{name}/{index}.png")


@pytest.fixture
def _one_fit(monkeypatch):
    """No folds, for the networks that are slow to train."""
    monkeypatch.setattr("pyrobcnn.estimators.images.end_to_end._FEW_FROM_SCRATCH", 0)


def test_a_folder_trains_predicts_and_compares(cli):
    assert cli("fit photos --epochs 15 --out m").status == 0
    rows = list(csv.DictReader(io.StringIO(cli("predict m photos --samples 10").out)))
    assert list(rows[0])[:2] == ["file", "label"]
    assert len(rows) == 16
    assert all(Path(row["file"]).parent.name == row["label"] for row in rows)
    assert json.loads(cli("evaluate m photos --json").out)["error"] == 0

    assert cli("compare photos --methods meanfield concrete --epochs 1").status == 0
    page = Path("comparison/report.html").read_text("utf-8")
    assert all(words in page for words in ("doubts most", "least like the training", "novelty above 1"))
    assert "The rarest class" not in page  # it has too few images for a curve


def test_the_report_shows_a_wrong_label_with_its_file(cli):
    rng = np.random.default_rng(1)
    Image.fromarray(rng.integers(10, 70, (12, 12, 3), dtype=np.uint8)).save("photos/light/a&b.png")
    Image.fromarray(rng.integers(10, 70, (12, 12, 3), dtype=np.uint8)).save("photos/ has no label.png")
    assert cli("compare photos --arch mlp --methods point --epochs 5 --splits 5").status == 0
    sections = Path("comparison/report.html").read_text("utf-8").split("<h2>")
    (mistakes,) = (section for section in sections if section.startswith("The surest mistakes"))
    assert re.search("<figcaption>(.*?): ", mistakes)[1] == "light/a&amp;b.png<br>labelled light<br>dark"


@pytest.mark.parametrize(
    ("channels", "flags", "learns"), [(3, "", False), (3, "--no-augment", True), (1, "", True)]
)
def test_only_colour_images_are_mirrored_and_that_can_be_turned_off(cli, channels, flags, learns):
    x = np.random.default_rng(0).integers(0, 255, (16, 8, 8, channels), dtype=np.uint8)
    x[:, :, :4] //= 4
    np.savez("a.npz", x=np.concatenate([x, x[:, :, ::-1]]), y=np.arange(32) // 16)
    assert ("were mirrored" in cli(f"fit a.npz --arch mlp --epochs 20 {flags} --out m").err) != learns
    assert (json.loads(cli("evaluate m a.npz --json").out)["nll"] < 0.1) == learns


@pytest.mark.parametrize("arch", ["nin", "dsn"])
@pytest.mark.usefixtures("_one_fit")
def test_the_talks_deeper_networks_learn(cli, arch):
    assert cli(f"fit photos --arch {arch} --epochs 12 --out m").status == 0
    assert json.loads(cli("evaluate m photos --json --samples 5").out)["error"] == 0


@pytest.mark.parametrize("arch", ["nin", "dsn", "mlp"])
def test_each_built_in_network_trains_on_arrays(cli, arch):
    np.savez(
        "a.npz", x=np.random.default_rng(0).integers(0, 255, (6, 5, 5), dtype=np.uint8), y=np.arange(6) % 2
    )
    assert cli(f"fit a.npz --arch {arch} --epochs 1 --out m").status == 0
    assert type(load("m").model.net).__name__ == arch.upper()


@pytest.mark.usefixtures("_one_fit")
def test_the_fast_network_is_whitened_and_learns(cli):
    assert cli("fit photos --arch fast --epochs 25 --out m").status == 0
    assert load("m").model.net.whitening.abs().max() > 1
    assert json.loads(cli("evaluate m photos --json --samples 5").out)["error"] == 0
    assert cli("fit photos --arch fast --method concrete --epochs 1 --out m").status == 0


def test_a_backbone_is_fine_tuned_under_a_bayesian_head_and_reloads_offline(cli, monkeypatch):
    create, made = timm.create_model, []

    def offline(name, pretrained, **options):
        made.append((pretrained, create(name, pretrained=False, **options)))
        return made[-1][1]

    monkeypatch.setattr(timm, "create_model", offline)
    assert cli("fit photos --arch timm/test_resnet.r160_in1k --epochs 2 --out m").status == 0
    posterior = load("m")
    assert [pretrained for pretrained, _ in made] == [True, False]
    assert posterior.guide.drop_probs == {"head": 0.3}
    before, after = made[0][1], posterior.model.net.body
    assert not torch.equal(after.conv1[0].weight, before.conv1[0].weight)
    assert torch.equal(after.bn1.running_var, before.bn1.running_var)
    assert len(cli("predict m photos/dark/0.png").out.splitlines()) == 2
    assert posterior.encoder.format.crop == before.pretrained_cfg["crop_pct"] < 1


@pytest.mark.parametrize("name", ["timm/nonesuch", "hf-hub:someone/resnet18", "local-dir:resnet18"])
def test_a_backbone_comes_only_from_timms_registry(name):
    with pytest.raises(ValueError, match="timm has no model"):
        Backbone(name, 2, pretrained=False)


def test_errors_name_their_cause(cli):
    assert "--arch must be" in cli("fit photos --arch vgg --out m").err
    assert "no labels" in cli("fit photos/dark --out m").err
    cli("fit photos --epochs 1 --out m")
    assert "--keep is for tables" in cli("predict m photos --keep id").err
    assert "overwrite" in cli("predict m photos --out photos/dark/0.png").err
    Path("t.csv").write_text("a,b\n1,2\n")
    assert "trained on images" in cli("predict m t.csv").err
    Path("photos/light/broken.png").write_text("not an image")
    status, out, err = cli("predict m photos")
    assert (status, out) == (1, "")
    assert "broken.png" in err


def test_a_backbones_least_size_is_checked_before_training(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create(name, **options | {"pretrained": False})
    )
    source = open_images(np.zeros((4, 20, 20, 3), np.uint8), [0, 1, 0, 1])
    task = partial(
        image_task, source, "timm/test_convnext.r160_in1k", seed=0, device="cpu", epochs=1, augment=False
    )
    with pytest.raises(ValueError, match=r"cannot take images of 16 × 16.*Leave out image_size=.*160"):
        task(16)
    assert task(None).encoder.format.height == 64
    fixed = image_task(source, "timm/test_vit.r160_in1k", None, seed=0, device="cpu", epochs=1, augment=False)
    assert fixed.encoder.format.height == 160
