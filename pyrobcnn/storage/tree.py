"""What a file holds, in today's format."""

from typing import TypedDict

from torch import Tensor

# A module's class and its constructor's arguments. Those that are modules are its parts.
Description = TypedDict(
    "Description", {"class": str, "settings": dict[str, object], "parts": dict[str, "Description"]}
)

# The kind of novelty's measure, its parts and its limit. For images, those of their pixels follow.
SavedFamiliar = tuple[str, tuple[object, ...], float] | tuple[str, tuple[object, ...], float, "SavedFamiliar"]


class Learned(TypedDict):
    """State dictionaries. A weight that the guide holds is left out of the model's."""

    model: dict[str, object]
    guide: dict[str, object]


class Packed(Learned):
    """A model and its guide: how to build them, and what they have learned."""

    description: dict[str, Description]  # of "model" and "guide"
    precision: Tensor
    frozen: list[str]
    counts_rows: bool  # whether `fit` set `num_data`, and not the user


class Training(TypedDict):
    """What a checkpoint needs to resume a run exactly, and to refuse another run."""

    identity: dict[str, object]
    seed: int
    fingerprint: list[float]
    optimizer: dict[str, object]
    schedule: dict[str, object]
    sums: Tensor
    step: int
    seconds: float
    best: Learned | None


class Saved(Packed, total=False):
    """An ensemble has `members` and `weights` in place of a model. Only a checkpoint has `training`."""

    history: dict[str, list[float]]
    units: dict[str, Tensor] | None
    derived: tuple[object, ...] | None
    calibration: float
    conformal: tuple[Tensor, int | None, int] | None
    encoder: dict[str, dict[str, object]] | None  # under "table" or "images"
    familiar: SavedFamiliar | None
    imputer: tuple[Tensor, ...] | None
    default_draws: tuple[int | None, int] | None
    metadata: dict[str, object]
    members: list["Saved"]
    weights: Tensor
    training: Training
