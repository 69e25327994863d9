"""Opening images: paths, folders, PIL images, arrays, .npz files and Parquet."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from pyrobcnn.data.images.arrays import label_list, open_archive, white_of
from pyrobcnn.data.images.decode import Picture
from pyrobcnn.data.images.shards import open_shards
from pyrobcnn.data.images.source import ImageSource, choose_split, code_labels, distinct_labels, split_of
from pyrobcnn.data.kinds import IMAGE_SUFFIXES, expand
from pyrobcnn.data.names import listing
from pyrobcnn.data.parquet import is_parquet
from pyrobcnn.messages import warn

Images = str | PathLike[str] | Image.Image | np.ndarray | Iterable[str | PathLike[str] | Picture]
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def open_images(images: Images, labels: ArrayLike | None = None, *, split: str | None = None) -> ImageSource:
    """Open an array [N, ...]; a list of paths, PIL images or arrays; or a path.

    A path names a folder, an image file, an .npz file, or Parquet shards (a file, a folder or a pattern).
    Where it holds several splits, `split` ("train", "test" or "val") picks one, with a warning. Without it,
    that is an error. `labels`, one for each image, take the place of any that are stored.
    """
    source = _open_path(Path(images), split) if isinstance(images, str | PathLike) else _open_list(images)
    if labels is None:
        return source
    values = label_list(source.origin, np.asarray(labels, dtype=object), len(source))
    given = [label for label in values if label is not None and label == label]  # NaN differs from itself
    if len({isinstance(label, str) for label in given}) > 1:
        raise ValueError("The labels mix text and numbers. Give them all one type.")
    own = distinct_labels(values)
    codes: dict[object, int] = {label: code for code, label in enumerate(own)}
    indices = np.array([codes.get(label, -1) for label in values], dtype=np.int64)
    return replace(source, classes=[str(label) for label in own], labels=indices, own_labels=own)


def _open_list(images: Image.Image | Iterable[str | PathLike[str] | Picture]) -> ImageSource:
    if isinstance(images, np.ndarray) and images.dtype.kind in "buif" and _may_be_one(images.shape):
        raise ValueError(
            f"An array of shape {list(images.shape)} looks like one image. Pass [image], or [N, H, W, C]."
        )
    items = [images] if isinstance(images, Image.Image) else images
    pictures = [_picture(item) for item in items]
    names = [str(item) if isinstance(item, Path) else f"image {at}" for at, item in enumerate(pictures)]
    scale = white_of("the input", [item[None] for item in pictures if isinstance(item, np.ndarray)])
    return ImageSource("the input", pictures, names, None, np.full(len(pictures), -1), scale)


def _may_be_one(shape: tuple[int, ...]) -> bool:
    """Whether an array looks more like one image than a stack of them."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4) and shape[1] > 4)


def _picture(item: str | PathLike[str] | Picture) -> Picture:
    if isinstance(item, str | PathLike):
        return Path(item)
    return item if isinstance(item, Image.Image) else np.asarray(item)


def _open_path(path: Path, split: str | None) -> ImageSource:
    if path.is_dir():
        return _open_folder(path, split)
    files = expand(path)
    if not files:
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if all(map(is_parquet, files)):
        return open_shards(path, files, split)
    if files == [path] and path.suffix.lower() == ".npz":
        return open_archive(path, split)
    if all(file.suffix.lower() in IMAGE_SUFFIXES for file in files):
        return _open_files(path.parent, [file.name for file in files])
    raise ValueError(f"{path} is not images. Name a folder, an image file, an .npz file or Parquet shards.")


def _open_folder(folder: Path, split: str | None) -> ImageSource:
    entries = _visible(folder)
    shards = [folder / entry.name for entry in entries if entry.name.lower().endswith(".parquet")]
    if shards:
        return open_shards(folder, shards, split)
    subfolders = [entry.name for entry in entries if entry.is_dir()]
    splits = {key: name for name in subfolders if (key := split_of(name))}
    if "train" in splits and len(splits) > 1:  # alone, "train" may well be a class of vehicle
        chosen = choose_split(folder, splits, split, f"Name one of them, such as {folder / splits['train']}.")
        return _open_folder(folder / splits[chosen], split)
    return _open_class_folders(folder)


def _open_files(folder: Path, names: Sequence[str]) -> ImageSource:
    """Files named relative to `folder`. The first subfolder in a name is its class."""
    labels = [name.partition("/")[0] if "/" in name else None for name in names]
    return ImageSource(folder, [folder / name for name in names], names, *code_labels(folder, labels))


def _open_class_folders(folder: Path) -> ImageSource:
    images: list[str] = []
    others: list[str] = []
    for name in _walk(folder, "", frozenset()):
        if Path(name).suffix.lower() in IMAGE_SUFFIXES:
            images.append(name)
        else:
            others.append(name)
    if others and not images:
        raise ValueError(
            f"{folder} holds no images, only {listing(others, 3)}. "
            "To read a table or arrays, name the file itself."
        )
    source = _open_files(folder, images)
    if others:
        warn(f"Left out of {folder} for not being image files: {listing(others, 3)}.")
    subfolders = {entry.name for entry in _visible(folder) if entry.is_dir()}
    empty = sorted(subfolders.difference(source.classes or []))
    if empty:
        warn(f"Subfolders of {folder} with no images are not classes: {listing(empty)}.")
    return source


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries in order of name, without the ones that operating systems add."""
    with os.scandir(folder) as entries:
        kept = [each for each in entries if each.name[0] != "." and each.name.lower() not in _SYSTEM_FILES]
    return sorted(kept, key=lambda entry: entry.name)


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """The files at any depth, each named from `prefix` on."""
    real = folder.resolve()
    if real in above:  # a link back to a parent
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
