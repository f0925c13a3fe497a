"""Writing a file so that a reader, or a power cut, finds the old content or the new one."""

import contextlib
import math
import os
import tempfile
from pathlib import Path

from k3s_shutdownd.model.errors import StoreError


def replace_file(path: Path, text: str, *, mode: int = 0o600, durable: bool = False) -> None:
    """Does nothing if the file already holds `text`, so that an idle daemon writes nothing."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == text.encode():
            return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                os.fchmod(descriptor, mode)
                file.write(text.encode())
                file.flush()
                if durable:
                    os.fsync(descriptor)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
        if durable:
            _sync_directory(path.parent)
    except OSError as error:
        raise StoreError(f"can't write {path}: {error.strerror}") from error


def room_in(directory: Path) -> float:
    """In bytes. Infinite if that can't be told."""
    with contextlib.suppress(OSError):
        usage = os.statvfs(directory)
        return 0 if usage.f_files and not usage.f_favail else usage.f_bavail * usage.f_frsize
    return math.inf


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
