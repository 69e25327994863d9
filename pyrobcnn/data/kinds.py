"""Telling images from tables, without loading either."""

from pathlib import Path

from PIL import Image

from pyrobcnn.data.parquet import image_columns, is_parquet, read_schema

IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
IMAGE_SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in IMAGE_FORMATS}


def is_images(path: str | Path) -> bool:
    """Whether `path` is for `open_images`. Anything else is read as a table."""
    path = Path(path)
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES | {".npz"}:
        return True
    return any(is_parquet(file) and image_columns(read_schema(file)) for file in expand(path)[:1])


def expand(path: Path) -> list[Path]:
    """The path itself if it exists, or else the files that its name matches as a pattern."""
    if path.exists():
        return [path]
    return sorted(path.parent.glob(path.name)) if "*" in path.name else []
