"""Images for training and for prediction: folders, .npz arrays and Parquet."""

from pathlib import Path

from pyrobcnn.data.images.arrays import ArrayImages
from pyrobcnn.data.images.files import FileImages, open_folder, visible
from pyrobcnn.data.images.shards import ShardImages
from pyrobcnn.data.images.source import ImageSource, choose_split, split_of
from pyrobcnn.data.kinds import IMAGE_SUFFIXES, expand
from pyrobcnn.data.parquet import is_parquet


def open_images(path: str | Path, *, split: str | None = None) -> ImageSource:
    """Open a folder, an image file, an .npz file, or Parquet shards (a file, a folder or a pattern).

    Where `path` holds several splits, `split` ("train", "test" or "val") picks one, with a warning.
    Without it, that is an error.
    """
    path = Path(path)
    if path.is_dir():
        return _open_folder(path, split)
    files = expand(path)
    if not files:
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if all(map(is_parquet, files)):
        return ShardImages(path, files, split)
    if files == [path] and path.suffix.lower() == ".npz":
        return ArrayImages(path, split)
    if all(file.suffix.lower() in IMAGE_SUFFIXES for file in files):
        return FileImages(path.parent, [file.name for file in files])
    raise ValueError(f"{path} is not images. Name a folder, an image file, an .npz file or Parquet shards.")


def _open_folder(folder: Path, split: str | None) -> ImageSource:
    entries = visible(folder)
    if shards := [folder / entry.name for entry in entries if entry.name.lower().endswith(".parquet")]:
        return ShardImages(folder, shards, split)
    splits = {key: entry.name for entry in entries if entry.is_dir() and (key := split_of(entry.name))}
    if "train" in splits and len(splits) > 1:  # alone, "train" may well be a class of vehicle
        chosen = choose_split(folder, splits, split, f"Name one of them, such as {folder / splits['train']}.")
        return _open_folder(folder / splits[chosen], split)
    return open_folder(folder)
