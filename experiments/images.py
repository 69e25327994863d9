"""Preprocessing and augmentation. Every statistic comes from the training images."""

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from experiments.datasets import Split
from pyrobcnn.data.images.augment import Augmentation, Augmented


def by_channel(data: Split) -> Split:
    """Each colour at mean 0 and standard deviation 1."""
    std, mean = torch.std_mean(data.x, (0, 2, 3), keepdim=True)
    return data._replace(x=(data.x - mean) / std, x_test=(data.x_test - mean) / std)


def zca(data: Split) -> Split:
    """The talk's CIFAR-10 input: each image at mean 0 and norm 55, then ZCA whitening with ε = 0.1."""
    train, test = (x.flatten(1) for x in (data.x, data.x_test))
    train, test = (55 * F.normalize(x - x.mean(1, keepdim=True)) for x in (train, test))
    train, test = train - train.mean(0), test - train.mean(0)
    variances, directions = torch.linalg.eigh(train.T @ train / len(train))
    whitening = directions / (variances + 0.1).sqrt() @ directions.T
    return data._replace(
        x=(train @ whitening).view(data.x.shape), x_test=(test @ whitening).view(data.x_test.shape)
    )


def augmented(data: Split, augmentation: Augmentation) -> Augmented:
    return Augmented(TensorDataset(*data.train), augmentation)
