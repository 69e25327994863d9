"""Opening images: paths, folders, PIL images, arrays, .npz files and Parquet."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from pyrobcnn.data.images.arrays import label_list, open_archive, white_of
from pyrobcnn.data.images.decode import Picture
from pyrobcnn.data.images.files import open_files, open_folder, visible
from pyrobcnn.data.images.shards import open_shards
from pyrobcnn.data.images.source import ImageSource, choose_split, distinct_labels, split_of
from pyrobcnn.data.kinds import IMAGE_SUFFIXES, expand
from pyrobcnn.data.parquet import is_parquet

Images = str | PathLike[str] | Image.Image | np.ndarray | Iterable[str | PathLike[str] | Picture]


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
    if len({isinstance(label, str) for label in values if label is not None and label == label}) > 1:
        raise ValueError("The labels mix text and numbers. Give them all one type.")
    own = distinct_labels(values)
    codes: dict[object, int] = {label: code for code, label in enumerate(own)}
    indices = np.array([codes.get(label, -1) for label in values], dtype=np.int64)
    return replace(source, classes=[str(label) for label in own], labels=indices, own_labels=own)


def _open_list(images: Image.Image | Iterable[str | PathLike[str] | Picture]) -> ImageSource:
    items = [images] if isinstance(images, Image.Image) else images
    pictures = [_picture(item) for item in items]
    names = [str(item) if isinstance(item, Path) else f"image {at}" for at, item in enumerate(pictures)]
    scale = white_of("the input", [item[None] for item in pictures if isinstance(item, np.ndarray)])
    return ImageSource("the input", pictures, names, None, np.full(len(pictures), -1), scale)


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
        return open_files(path.parent, [file.name for file in files])
    raise ValueError(f"{path} is not images. Name a folder, an image file, an .npz file or Parquet shards.")


def _open_folder(folder: Path, split: str | None) -> ImageSource:
    entries = visible(folder)
    if shards := [folder / entry.name for entry in entries if entry.name.lower().endswith(".parquet")]:
        return open_shards(folder, shards, split)
    splits = {key: entry.name for entry in entries if entry.is_dir() and (key := split_of(entry.name))}
    if "train" in splits and len(splits) > 1:  # alone, "train" may well be a class of vehicle
        chosen = choose_split(folder, splits, split, f"Name one of them, such as {folder / splits['train']}.")
        return _open_folder(folder / splits[chosen], split)
    return open_folder(folder)
