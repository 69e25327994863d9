"""One encoder for an ensemble whose members were fitted on different data, and so encode differently."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.data.images import ImageEncoder
from pyrobcnn.data.names import listing
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.prediction.imputation import Imputer
from pyrobcnn.rows import Inputs

Encoder = TableEncoder | ImageEncoder


class View(NamedTuple):
    """How one member's inputs follow from the ensemble's. By default they are the same."""

    inputs: slice | None = None  # its part of a table's row
    scale: Tensor | None = None  # [C, 1, 1]: with `shift`, from one standardisation of images to another
    shift: Tensor | None = None

    def __call__(self, x: Inputs) -> Inputs:
        if self.inputs is not None:
            return rows.single(x, "This ensemble")[:, self.inputs]
        if self.scale is not None and self.shift is not None:
            images = rows.single(x, "This ensemble")
            return images * self.scale.to(images) + self.shift.to(images)
        return x


class SharedEncoding(NamedTuple):
    """What an ensemble reads raw data with, and each member's view of the result."""

    encoder: Encoder | None
    imputer: Imputer | None
    views: list[View]


def shared_encoding(encoders: Sequence[Encoder | None], imputers: Sequence[Imputer | None]) -> SharedEncoding:
    """Combine the members' encoders and imputers. Raises if they cannot read the same data."""
    first = encoders[0]
    if len(set(map(type, encoders))) > 1:
        raise ValueError(
            "The members take different kinds of data: tables, images or plain arrays. Mix like ones."
        )
    if first is None:
        return SharedEncoding(None, None, [View()] * len(encoders))
    for other in cast(Sequence[Encoder], encoders):
        if other.classes != first.classes:
            raise ValueError(
                f"One member has the classes {listing(first.classes)}, and another {listing(other.classes)}. "
                "Fit each on rows of all the classes."
            )
    if all(_are_alike(first, cast(Encoder, other)) for other in encoders):
        return SharedEncoding(first, imputers[0], [View()] * len(encoders))
    if isinstance(first, ImageEncoder):
        return SharedEncoding(first, None, [_image_view(first, cast(ImageEncoder, own)) for own in encoders])
    return _side_by_side(cast(Sequence[TableEncoder], encoders), imputers)


def _are_alike(first: Encoder, second: Encoder) -> bool:
    """An array is taken as it is, so encoders of arrays need only be as wide as each other."""
    if isinstance(first, TableEncoder) and isinstance(second, TableEncoder) and first.by_position:
        return second.by_position and first.width == second.width
    return first == second


def _side_by_side(encoders: Sequence[TableEncoder], imputers: Sequence[Imputer | None]) -> SharedEncoding:
    """A row holds every member's encoding of it."""
    if any(encoder.by_position for encoder in encoders):
        raise ValueError(
            "A member that was fitted on an array mixes only with others that had the same columns."
        )
    offsets = [*accumulate((encoder.width for encoder in encoders), initial=0)]
    joined = replace(
        encoders[0],
        columns=[column for encoder in encoders for column in encoder.columns],
        conventions=sorted({convention for encoder in encoders for convention in encoder.conventions}),
    )
    placed = {offset: own for offset, own in zip(offsets, imputers, strict=False) if own is not None}
    imputer = Imputer.side_by_side([*placed.values()], [*placed]) if placed else None
    return SharedEncoding(joined, imputer, [View(slice(*ends)) for ends in pairwise(offsets)])


def _image_view(shared: ImageEncoder, own: ImageEncoder) -> View:
    if replace(own.format, mean=shared.format.mean, std=shared.format.std) != shared.format:
        raise ValueError(
            "The members take images of different sizes or colours. Fit them with one image_size."
        )
    shared_mean, shared_std, mean, std = (
        torch.tensor(values)[:, None, None]
        for values in (shared.format.mean, shared.format.std, own.format.mean, own.format.std)
    )
    return View(scale=shared_std / std, shift=(shared_mean - mean) / std)
