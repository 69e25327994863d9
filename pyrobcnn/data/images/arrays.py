"""Images in NumPy arrays, and in .npz archives of them."""

import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from pyrobcnn.data.images.decode import channels_last
from pyrobcnn.data.images.source import ImageSource, choose_split, code_labels, split_of, spool
from pyrobcnn.data.limits import MAX_PIXELS, check_limit
from pyrobcnn.data.names import Label, listing

_IMAGE_KEYS = ("images", "image", "imgs", "img", "x", "data", "inputs", "features", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")
_NAME_KEYS = ("class_names", "classes", "target_names", "label_names")


def open_archive(path: Path, split: str | None) -> ImageSource:
    try:
        with zipfile.ZipFile(path) as archive:
            members = _find_members(path, archive.namelist(), split)
            images, labels, classes = (_read(archive, member) if member else None for member in members)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} cannot be read as .npz ({error}). Save it with numpy.savez.") from None
    assert images is not None
    scale = white_of(path, [images])
    values = [None] * len(images) if labels is None else label_list(path, labels, len(images))
    class_names = None if classes is None else [str(name) for name in classes.ravel()]
    names = [f"{path.name}[{index}]" for index in range(len(images))]
    return ImageSource(path, images, names, *code_labels(path, values, class_names), scale)


def white_of(origin: Path | str, stacks: Sequence[np.ndarray]) -> float | None:
    """Check stacks of images, and give the likeliest value of white in those that are not uint8."""
    for stack in stacks:
        if stack.ndim not in (3, 4) or not stack.size or stack.dtype.kind not in "buif":
            raise ValueError(
                f"The images in {origin} are {stack.dtype} of shape {list(stack.shape)}. "
                "Save numbers of shape [N, H, W], [N, H, W, C] or [N, C, H, W]."
            )
        area = math.prod(channels_last(stack[0]).shape[:2])
        check_limit(area, MAX_PIXELS, f"An image in {origin}", "pixels", "Scale it down.")
    if not (stacks := [stack for stack in stacks if stack.dtype != np.uint8]):
        return None
    low, high = min(stack.min() for stack in stacks), max(stack.max() for stack in stacks)
    if stacks[0].dtype == np.uint16 and high > 255:
        return 65_535.0
    return 255.0 if low >= 0 and 2 < high <= 255 else 1.0


def label_list(origin: Path | str, labels: np.ndarray, count: int) -> list[Label | None]:
    if labels.shape in ((count,), (count, 1)):
        return [label.item() if isinstance(label, np.generic) else label for label in labels.ravel()]
    if labels.shape[:-1] == (count,) and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1).tolist()
    raise ValueError(f"{origin} has {count:,} images, but labels of shape {labels.shape}. Label every image.")


def _find_members(path: Path, members: Sequence[str], wanted: str | None) -> list[str | None]:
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
        raise ValueError(f"{path} holds [{listing([*keys.values()])}]. Name the images x, and any labels y.")
    return [images or next(iter(keys)), labels, names]


def _read(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    """A zip member can only be read in order, so it is copied to a spool."""
    with archive.open(member) as file:
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = header(file)
        if dtype.hasobject:
            raise ValueError(
                f"{member[:-4]!r} in {archive.filename} holds pickled objects, which are never loaded. "
                "Save numbers of shape [N, ...], or text with .astype(str)."
            )
        data = spool(iter(lambda: file.read(1 << 22), b""))
    if len(data) < math.prod(shape) * dtype.itemsize:
        raise EOFError(f"{member} is cut short")
    values = np.ndarray(shape, dtype, data, order="F" if fortran else "C")
    return np.char.decode(values, errors="replace") if dtype.kind == "S" else values
