"""Atomic writing: a reader sees the old file or the new one, never a part."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds, and is removed if it fails.

    A file that is replaced keeps its mode and its group, and until then only its owner can read the scratch
    file. The error for a full disk names `path`.
    """
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file to write.")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            yield target
        else:
            with _replacing(target) as scratch:
                yield scratch
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        fix = "Free some space, or write it elsewhere."
        raise OSError(error.errno, f"Cannot write {path} ({error.strerror}). {fix}") from None


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    old = target.stat() if target.exists() else None
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        if old is not None:
            scratch.touch(mode=0o600, exist_ok=False)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if old is not None:
            _copy_access(old, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, new: Path) -> None:
    mode = stat.S_IMODE(old.st_mode)
    if new.stat().st_gid != old.st_gid:
        try:
            os.chown(new, -1, old.st_gid)
        except OSError:  # the rights of the old group must not pass to ours
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(new.stat().st_mode) != mode:  # some file systems have one mode, and refuse any other
        new.chmod(mode)
