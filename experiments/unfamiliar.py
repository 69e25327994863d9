"""How well each score tells familiar inputs from unfamiliar ones."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyrobcnn import ClassPrediction
from pyrobcnn.evaluation import scores

SCORES: dict[str, Callable[[ClassPrediction], Tensor]] = {
    "novelty": lambda p: p.novelty,
    "softmax": lambda p: -p.confidence,
    "entropy": lambda p: p.entropy,
    "mutual_information": lambda p: p.mutual_information,
}


def told_apart(familiar: ClassPrediction, others: Mapping[str, ClassPrediction]) -> dict[str, dict]:
    """For each unfamiliar set: each score's AUROC, and the shares of both sets with a novelty above 1."""
    return {
        name: {key: scores.auroc(score(familiar), score(other)) for key, score in SCORES.items()}
        | {"flagged": [(p.novelty > 1).double().mean().item() for p in (familiar, other)]}
        for name, other in others.items()
    }


def in_colour(x: Tensor, side: int) -> Tensor:
    return F.interpolate(x.expand(-1, 3, -1, -1), side, mode="bilinear", antialias=True)


def as_pixels(x: Tensor) -> np.ndarray:
    """As a user would hold them."""
    return (255 * x).round().to(torch.uint8).permute(0, 2, 3, 1).numpy()
