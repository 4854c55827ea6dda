"""Users' paths, and writing files so that no kill or power cut leaves one half written."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`. Unlike pathlib, leaves one that names no user as it is."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):  # The second: a NUL in the name.
        return Path(path)


def fsync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's list of names, are on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_output(path: str | Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, whose file replaces `path` on success."""
    path = Path(path)
    temporary = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield temporary
        fsync(temporary)
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    fsync(path.parent)
