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
    """The images and labels of an .npz file. `split` picks among arrays such as x_train and x_test."""
    try:
        with zipfile.ZipFile(path) as archive:
            image_member, label_member, name_member = _find_members(path, archive.namelist(), split)
            images = _read(archive, image_member)
            labels = _read(archive, label_member) if label_member else None
            classes = _read(archive, name_member) if name_member else None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} cannot be read as .npz ({error}). Save it with numpy.savez.") from None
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
    stacks = [stack for stack in stacks if stack.dtype != np.uint8]
    if not stacks:
        return None
    low = min(stack.min() for stack in stacks)
    high = max(stack.max() for stack in stacks)
    if stacks[0].dtype == np.uint16 and high > 255:
        return 65_535.0
    return 255.0 if low >= 0 and 2 < high <= 255 else 1.0


def label_list(origin: Path | str, labels: np.ndarray, count: int) -> list[Label | None]:
    """One label for each of `count` images, from an array [N], [N, 1], or one-hot [N, C]."""
    if labels.shape in ((count,), (count, 1)):
        return [label.item() if isinstance(label, np.generic) else label for label in labels.ravel()]
    if labels.shape[:-1] == (count,) and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1).tolist()
    raise ValueError(f"{origin} has {count:,} images, but labels of shape {labels.shape}. Label every image.")


def _find_members(
    path: Path, members: Sequence[str], wanted: str | None
) -> tuple[str, str | None, str | None]:
    """The arrays of images, of labels and of class names."""
    keys = {member: member.removesuffix(".npy") for member in members if member.endswith(".npy")}
    splits = set(filter(None, map(split_of, keys.values())))
    if splits:
        chosen = choose_split(path, splits, wanted, "Save the one you want in a file of its own, as x and y.")
        keys = {member: key for member, key in keys.items() if split_of(key) in (chosen, None)}
    roles = {_role(key): member for member, key in keys.items()}

    def first_of(usual: Sequence[str]) -> str | None:
        return next((roles[key] for key in usual if key in roles), None)

    images = first_of(_IMAGE_KEYS)
    if images is None and len(keys) != 1:
        raise ValueError(f"{path} holds [{listing([*keys.values()])}]. Name the images x, and any labels y.")
    return images or next(iter(keys)), first_of(_LABEL_KEYS), first_of(_NAME_KEYS)


def _role(key: str) -> str:
    """An array's name without its split: "x" for "X_train"."""
    words = re.split(r"[_-]", key.lower())
    return "_".join(word for word in words if not split_of(word))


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
