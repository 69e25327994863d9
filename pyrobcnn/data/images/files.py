"""Images in files of their own."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyrobcnn.data.images.source import ImageSource, code_labels
from pyrobcnn.data.kinds import IMAGE_SUFFIXES
from pyrobcnn.data.names import listing

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def open_files(folder: Path, names: Sequence[str]) -> ImageSource:
    """Files named relative to `folder`. The first subfolder in a name is its class."""
    labels = [name.partition("/")[0] if "/" in name else None for name in names]
    return ImageSource(folder, [folder / name for name in names], names, *code_labels(folder, labels))


def open_folder(folder: Path) -> ImageSource:
    images: list[str] = []
    others: list[str] = []
    for name in _walk(folder, "", frozenset()):
        (images if Path(name).suffix.lower() in IMAGE_SUFFIXES else others).append(name)
    if others and not images:
        raise ValueError(
            f"{folder} holds no images, only {listing(others, 3)}. "
            "To read a table or arrays, name the file itself."
        )
    source = open_files(folder, images)
    if others:
        warnings.warn(f"Left out of {folder} for not being image files: {listing(others, 3)}.", stacklevel=2)
    subfolders = {entry.name for entry in visible(folder) if entry.is_dir()}
    if empty := sorted(subfolders.difference(source.classes or [])):
        warnings.warn(
            f"Subfolders of {folder} with no images are not classes: {listing(empty)}.", stacklevel=2
        )
    return source


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries in order of name, without the ones that operating systems add."""
    with os.scandir(folder) as entries:
        kept = [
            entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_FILES
        ]
    return sorted(kept, key=lambda entry: entry.name)


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # a link back to a parent
        return
    for entry in visible(folder):
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
