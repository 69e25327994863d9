"""Images in a NumPy .npz archive."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from pyrobcnn.data.images.source import ImageSource, choose_split, code_labels, split_of
from pyrobcnn.data.images.spool import Spool
from pyrobcnn.data.limits import MAX_PIXELS, check_limit
from pyrobcnn.data.names import listing

_IMAGE_KEYS = ("images", "image", "imgs", "img", "x", "data", "inputs", "features", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")
_NAME_KEYS = ("class_names", "classes", "target_names", "label_names")


class ArrayImages(ImageSource):
    """A zip member can only be read in order, so the pixels are copied to a spool."""

    def __init__(self, path: Path, split: str | None) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                images, labels, names = _find_members(path, archive.namelist(), split)
                with archive.open(images) as file:
                    self._images = Spool(self._read_images(file))
                values = self._label_list(self._read_small(archive, labels)) if labels else None
                classes = [str(name) for name in self._read_small(archive, names).ravel()] if names else None
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{path} cannot be read as .npz ({error}). Save it with numpy.savez.") from None
        super().__init__(path, *code_labels(path, values or [None] * len(self._images), classes))

    def name(self, index: int) -> str:
        return f"{self.path.name}[{index}]"

    def pixels(self, index: int, side: int) -> np.ndarray:
        image = np.atleast_3d(np.frombuffer(self._images[index], self._dtype).reshape(self._shape))
        return image.transpose(1, 2, 0) if _channels_first(self._shape) else image

    def _read_images(self, file: IO[bytes]) -> Iterator[bytes]:
        shape, fortran, self._dtype = _read_header(file)
        if len(shape) not in (3, 4) or 0 in shape or self._dtype.kind not in "buif":
            raise ValueError(
                f"The images in {self.path} are {self._dtype} of shape {list(shape)}. "
                "Save numbers of shape [N, H, W], [N, H, W, C] or [N, C, H, W]."
            )
        self._shape = shape[1:]
        area = math.prod(self._shape[1:] if _channels_first(self._shape) else self._shape[:2])
        check_limit(area, MAX_PIXELS, f"Each image in {self.path}", "pixels", "Scale them down.")
        low, high = math.inf, -math.inf
        for batch in _batches(file, shape, fortran, self._dtype):
            low, high = min(low, float(batch.min())), max(high, float(batch.max()))
            yield from (image.tobytes() for image in batch)
        if self._dtype != np.uint8:
            self.scale = _white(self._dtype, low, high)

    def _read_small(self, archive: zipfile.ZipFile, member: str) -> np.ndarray:
        with archive.open(member) as file:
            if _read_header(file)[2].hasobject:
                raise ValueError(
                    f"{member[:-4]!r} in {self.path} holds pickled objects, which are never loaded. "
                    "Save it as numbers, or as text with .astype(str)."
                )
            file.seek(0)
            values = npy.read_array(file, allow_pickle=False)
        return np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values

    def _label_list(self, labels: np.ndarray) -> list:
        count = len(self._images)
        if labels.shape in ((count,), (count, 1)):
            return labels.ravel().tolist()
        if labels.shape[:-1] == (count,) and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1).tolist()
        raise ValueError(
            f"{self.path} has {count:,} images, but labels of shape {list(labels.shape)}. "
            "Give each image one label."
        )


def _find_members(
    path: Path, members: Sequence[str], wanted: str | None
) -> tuple[str, str | None, str | None]:
    """The arrays of images, of labels and of class names."""
    keys = {member: member.removesuffix(".npy") for member in members if member.endswith(".npy")}
    if splits := {split for key in keys.values() if (split := split_of(key))}:
        chosen = choose_split(path, splits, wanted, "Save the one you want in a file of its own, as x and y.")
        keys = {member: key for member, key in keys.items() if split_of(key) in (chosen, None)}
    roles = {"_".join(w for w in re.split(r"[_-]", k.lower()) if not split_of(w)): m for m, k in keys.items()}
    images, labels, names = (
        next((roles[key] for key in usual if key in roles), None)
        for usual in (_IMAGE_KEYS, _LABEL_KEYS, _NAME_KEYS)
    )
    if images is None and len(keys) != 1:
        raise ValueError(
            f"{path} has the arrays [{listing(list(keys.values()))}]. Name the images x, and any labels y."
        )
    return images or next(iter(keys)), labels, names


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def _batches(file: IO[bytes], shape: tuple[int, ...], fortran: bool, dtype: np.dtype) -> Iterator[np.ndarray]:
    size = math.prod(shape[1:]) * dtype.itemsize
    step = shape[0] if fortran else max(1, (1 << 22) // size)  # in Fortran order, no image is contiguous
    for start in range(0, shape[0], step):
        count = min(step, shape[0] - start)
        data = file.read(count * size)
        if len(data) < count * size:
            raise EOFError("the images are cut short")
        yield np.frombuffer(data, dtype).reshape(count, *shape[1:], order="F" if fortran else "C")


def _channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] not in (1, 3) and shape[0] < shape[2]


def _white(dtype: np.dtype, low: float, high: float) -> float:
    if dtype == np.uint16 and high > 255:
        return 65_535.0
    return 255.0 if low >= 0 and 2 < high <= 255 else 1.0
