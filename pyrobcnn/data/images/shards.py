"""Images in Parquet files, in the Hugging Face layout."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from pyrobcnn.data.images.source import ImageSource, choose_split, code_labels, split_of, spool
from pyrobcnn.data.names import Label, fold, listing
from pyrobcnn.data.parquet import image_columns, opened, read_schema

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")


def open_shards(path: Path, shards: Sequence[Path], split: str | None) -> ImageSource:
    """The images and labels in Parquet files.

    Parquet decompresses a whole page to reach one row, so the encoded images are copied to a spool.

    Args:
        path: The file, folder or pattern that the user named.
        shards: The files that it stands for.
        split: The split to read, if their names show several.
    """
    shards = _one_split(path, shards, split)
    layout = _layout(shards[0])
    image, label, classes = layout
    odd = next((shard for shard in shards[1:] if _layout(shard) != layout), None)
    if odd:
        raise ValueError(f"{odd} has other columns or class names than {shards[0]}. Keep the two sets apart.")
    names = []
    ends = [0]

    def files() -> Iterator[bytes]:
        for shard in shards:
            for name, file in _names_and_files(shard, image):
                names.append(name)
                ends.append(ends[-1] + len(file))
                yield file

    pictures = np.split(spool(files()), ends[1:])[:-1]
    labels = [cell for shard in shards for cell in _labels(shard, label)] if label else [None] * len(names)
    return ImageSource(path, pictures, names, *code_labels(path, labels, classes))


def _one_split(path: Path, shards: Sequence[Path], wanted: str | None) -> list[Path]:
    splits = [split_of(shard.stem) for shard in shards]
    if not any(splits):
        return list(shards)
    named = [split or shard.stem.partition("-")[0] for split, shard in zip(splits, shards, strict=True)]
    pattern = shards[-1].with_name(shards[-1].stem.partition("-")[0] + "*")
    fix = f"Name one file, or a pattern in quotes, such as '{pattern}'."
    chosen = choose_split(path, set(named), wanted, fix)
    return [shard for shard, split in zip(shards, named, strict=True) if split == chosen]


def _layout(shard: Path) -> tuple[str, str | None, list[str] | None]:
    """The image column, the label column, and the class names."""
    schema = read_schema(shard)
    images = image_columns(schema)
    if len(images) != 1:
        raise ValueError(
            f"{shard} needs exactly one image column, a struct of 'bytes' and 'path', among "
            f"{listing(schema.names)}. If it is a table, name the file itself rather than its folder."
        )
    class_names = _class_names(schema)
    usual = [name for wanted in _LABEL_COLUMNS for name in schema.names if fold(name) == wanted]
    label = next(iter([*usual, *class_names]), None)
    if label and pa.types.is_nested(schema.field(label).type):
        raise ValueError(f"Column {label!r} of {shard} holds several labels for each image. Keep one.")
    return images[0], label, class_names.get(label or "")


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {name: features[name] for name in schema.names if "names" in features.get(name, ())}
        return {name: [str(label) for label in feature["names"]] for name, feature in labels.items()}
    except (KeyError, TypeError, ValueError):
        return {}


def _names_and_files(shard: Path, column: str) -> Iterator[tuple[str, bytes]]:
    with opened(shard) as file:
        batches = file.iter_batches(32, columns=[column], use_threads=False)
        cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
        for row, cell in enumerate(cells):
            name = f"{shard.name}[{row}]"
            if not cell or not cell["bytes"]:
                raise ValueError(f"{name} holds no image. Remove the row, or embed the image's bytes.")
            yield cell.get("path") or name, cell["bytes"]


def _labels(shard: Path, column: str) -> list[Label | None]:
    with opened(shard) as file:
        return file.read([column]).column(0).to_pylist()
