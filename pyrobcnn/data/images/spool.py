"""Random access to records that can only be read in order, without holding them in memory."""

import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from pathlib import Path


class Spool:
    """Byte strings in a temporary file, which lasts as long as this object."""

    def __init__(self, records: Iterable[bytes]) -> None:
        descriptor, name = tempfile.mkstemp(prefix="pyrobcnn-")
        self._path = Path(name)
        weakref.finalize(self, _remove, self._path, os.getpid())
        self._offsets = array("q", [0])
        with os.fdopen(descriptor, "wb") as file:
            for record in records:
                self._offsets.append(self._offsets[-1] + file.write(record))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[index]
        with self._path.open(
            "rb"
        ) as file:  # opened for each read, so that loader processes share no position
            file.seek(self._offsets[index])
            return file.read(self._offsets[index + 1] - self._offsets[index])


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
