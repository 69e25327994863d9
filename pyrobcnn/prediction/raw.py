"""Taking tables, images and labels as the user has them, through an encoder."""

from collections.abc import Iterator
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, StackDataset

from pyrobcnn import rows
from pyrobcnn.data.images import ImageEncoder
from pyrobcnn.data.images.reading import Images
from pyrobcnn.data.tables import Table, TableEncoder
from pyrobcnn.prediction.inputs import (
    Loadable,
    label_codes,
    labelled_blocks,
)
from pyrobcnn.rows import Array, Arrays, Inputs

Raw: TypeAlias = Arrays | Loadable | Table | Images


class TakesRaw:
    """Something that applies its `encoder`, if it has one, to data that is not yet tensors."""

    def __init__(self) -> None:
        self.encoder: TableEncoder | ImageEncoder | None = None

    @property
    def classes(self) -> NDArray:
        """The user's own label for each column of `probs`. Index it by a prediction's `labels`."""
        if self.encoder is None or not self.encoder.classes:
            raise AttributeError(
                "Only a classifier from an estimator or from `pyrobcnn fit` knows its classes' names."
            )
        return np.array(self.encoder.labels or self.encoder.classes)

    def encoded(self, x: Raw, *, detach: bool = True) -> Inputs | Loadable:
        """`x` as the model takes it."""
        given = self._encoded(x)
        return given if isinstance(given, Dataset | DataLoader) else rows.as_inputs(given, detach=detach)

    def _is_raw(self, x: object) -> bool:
        return self.encoder is not None and self.encoder.takes(x)

    def _encoded(self, x: object) -> object:
        return self.encoder.encode(x) if self.encoder and self._is_raw(x) else x  # type: ignore[arg-type]

    def _targets(self, x: object, y: Array) -> Array:
        """Beside raw inputs, labels are the user's own."""
        if not (self.encoder and self._is_raw(x) and self.encoder.classes):
            return y
        return label_codes(y, self.classes)

    def _labelled(self, x: object, y: Array | None) -> Iterator[tuple[Inputs, Tensor]]:
        if y is None:
            return labelled_blocks(x)
        data = self._encoded(x)
        targets = self._targets(x, y)
        if isinstance(data, Dataset):
            return labelled_blocks(StackDataset(data, cast(Dataset[Tensor], rows.as_tensor("y", targets))))
        return labelled_blocks((data, targets))
