"""Augmentation against plain padding, cropping and flipping."""

import itertools

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from pyrobcnn.data.images.augment import Augmentation, Augmented


@given(st.integers(0, 2), st.booleans())
def test_each_image_is_a_crop_of_its_reflection_and_its_pixels_keep_their_labels(shift, mirror):
    labels, odd = torch.randperm(6 * 20).view(6, 4, 5), torch.arange(6) % 2 == 1
    images = torch.stack([labels, -labels], 1).float()
    changed, moved = Augmentation(mirror, shift)(images, labels, odd)
    assert torch.equal(changed[:, 0], moved.float())
    for padded, image, flips in zip(
        F.pad(images, [shift] * 4, "reflect"), changed, odd & mirror, strict=True
    ):
        corners = itertools.product(range(2 * shift + 1), repeat=2)
        crops = [padded[:, top : top + 4, left : left + 5] for top, left in corners]
        assert any(torch.equal(image.flip(-1) if flips else image, crop) for crop in crops)


def test_every_shift_occurs_and_jitter_is_one_line_for_each_image():
    images, labels = torch.arange(25.0).view(1, 1, 5, 5).expand(300, 1, 5, 5), torch.zeros(300)
    assert len(Augmentation(shift=1)(images, labels, labels.bool())[0][:, 0, 2, 2].unique()) == 9
    steps = Augmentation(jitter=0.2)(images, labels, labels.bool())[0].flatten(1).diff()
    assert steps.std(1).max() < 1e-4
    assert 0.8 <= steps.min() < 0.82 < 1.18 < steps.max() <= 1.2


def test_an_image_is_mirrored_in_every_other_epoch():
    x = torch.rand(2, 3, 4, 4)
    augmented = Augmented(TensorDataset(x, torch.arange(2)), Augmentation(mirror=True))
    first = [augmented[row][0] for row in range(2)]
    augmented.set_epoch(1)
    assert all(torch.equal(augmented[row][0], first[row].flip(-1)) for row in range(2))
