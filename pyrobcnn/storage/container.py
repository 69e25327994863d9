"""The file format: a tree of plain values and tensors, in one versioned safetensors file."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pyrobcnn.storage.atomic import PathLike, atomic_path
from pyrobcnn.storage.migrations import MIGRATIONS
from pyrobcnn.storage.tree import Saved

FORMAT_VERSION = len(MIGRATIONS) + 1

_MAX_HEADER_BYTES = 100_000_000  # safetensors' limit


def write(path: PathLike, tree: Mapping[str, object]) -> None:
    """Save `tree` atomically. All of it but the tensors goes in the file's header, whose size is limited."""
    tensors: dict[str, Tensor] = {}
    contents = json.dumps(_encode(tree, "", tensors))
    header = {"format": "pyrobcnn", "format_version": str(FORMAT_VERSION), "contents": contents}
    header["checksum"] = _checksum(contents, tensors)
    _check_size(path, header, tensors)
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, header))


def _check_size(path: PathLike, header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    size = len(json.dumps(header))
    size += sum(len(name) + 200 for name in tensors)  # ample for a tensor's type, shape and offsets
    if size > _MAX_HEADER_BYTES:
        raise ValueError(
            f"Cannot save {path}: its metadata and other plain values take {size / 1e6:,.0f} MB, and the "
            f"limit is {_MAX_HEADER_BYTES / 1e6:,.0f} MB. In `metadata`, store large arrays as tensors, "
            "which do not count, or keep them in a file of their own."
        )


def read(path: PathLike) -> Saved:
    """The file's tree, brought up to today's format."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            _check_header(path, header)
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}  # not a view of the file
        needs_checksum = "checksum" in header or header["format_version"] != "1"
        if needs_checksum and header["checksum"] != _checksum(header["contents"], tensors):
            raise ValueError("its checksum does not match")
        saved = cast(Saved, _decode(json.loads(header["contents"]), tensors))
        for migrate in MIGRATIONS[int(header["format_version"]) - 1 :]:
            migrate(saved)
        return saved
    except _ForeignFileError:
        raise
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        if Path(path).suffix.lower() == ".onnx":
            raise ValueError(
                f"{path} is named as an ONNX file, which ONNX Runtime opens. Give the saved model itself."
            ) from error
        raise ValueError(
            f"{path} is truncated, damaged, or not a pyrobcnn file ({error}). "
            "Give a whole file that Posterior.save or `pyrobcnn fit` wrote."
        ) from error


class _ForeignFileError(ValueError):
    """The file may be whole, but this release cannot read it."""


def _checksum(contents: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(contents.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        flat = tensor.as_strided((tensor.numel(),), (1,))  # one element counts as contiguous at any stride
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_header(path: PathLike, header: dict[str, str]) -> None:
    version = header.get("format_version", "")
    if header.get("format") != "pyrobcnn" or not version.isdecimal() or int(version) == 0:
        raise _ForeignFileError(
            f"{path} is a safetensors file, but not a pyrobcnn model. "
            "Load its weights into your network, and wrap that in BayesianNetwork."
        )
    if int(version) > FORMAT_VERSION:
        raise _ForeignFileError(
            f"{path} has format version {version}, which is newer than this pyrobcnn reads "
            f"({FORMAT_VERSION}). Upgrade pyrobcnn."
        )


def _encode(value: object, name: str, tensors: dict[str, Tensor]) -> object:
    """JSON in which each object has one key, naming a type that JSON lacks."""
    if isinstance(value, Tensor):
        while name in tensors:
            name += "'"
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, dict):
        prefix = f"{name}." if name else ""
        pairs = [[_encode(k, name, tensors), _encode(v, f"{prefix}{k}", tensors)] for k, v in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic | np.ndarray):
        return _encode(value.tolist(), name, tensors)
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"Cannot save {name}, which is a {type(value).__name__}. A file holds only tensors, numbers, "
        "text, and lists and dictionaries of those."
    )


def _decode(value: object, tensors: dict[str, Tensor]) -> object:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    items = cast(list[tuple[object, object]], _decode(content, tensors))
    build: dict[str, Callable[[], object]] = {
        "tuple": lambda: tuple(items),
        "dict": lambda: dict(items),
        "counter": lambda: Counter(dict(items)),
    }
    return build[kind]()
