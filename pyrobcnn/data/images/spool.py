"""Random access to bytes that can only be read in order, without holding them in memory."""

import tempfile
from collections.abc import Iterable

import numpy as np


def spool(chunks: Iterable[bytes]) -> np.ndarray:
    """The bytes as uint8, mapped from a temporary file that has no name, so that none can be left behind."""
    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        file.flush()
        return np.asarray(np.memmap(file, mode="r")) if file.tell() else np.zeros(0, np.uint8)
