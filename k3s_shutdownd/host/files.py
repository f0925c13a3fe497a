"""This module writes files so that a power cut leaves the old content or the new, and reads files that people edit."""

import contextlib
import math
import os
import ssl
import stat
import tempfile
from pathlib import Path

from k3s_shutdownd.core.errors import ConfigError, StoreError

MAX_BYTES = 1024 * 1024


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
    """Returns the free bytes, or infinity if that can't be told."""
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


def read_text_or_nothing(path: Path) -> str:
    """Use it for a file that may be missing or damaged, where whatever can be read is better than an error."""
    try:
        return read_bytes(path).decode(errors="replace").replace("\0", "")  # A power cut can leave runs of NULs.
    except ConfigError:
        return ""


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it doesn't raise at a loop of symlinks."""
    return Path(os.path.realpath(path))


def list_directory(path: Path) -> list[Path]:
    """Returns its entries by name, or none if it doesn't exist."""
    try:
        return sorted(path.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError:
        raise
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    try:
        # Opening a FIFO would wait for a writer, and opening a device can have effects of its own.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"{path}: not a regular file")
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except PermissionError:
        raise
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path}: larger than {MAX_BYTES // 1024} KiB")
    return content


def cause_of(error: BaseException, otherwise: str) -> str:
    """Libraries wrap the system's error, and add their own jargon to it."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    for each in reversed(chain):
        if isinstance(each, ssl.SSLCertVerificationError):
            return each.verify_message
        if isinstance(each, ssl.SSLError):
            return (each.reason or "not a valid certificate or key").replace("_", " ").lower()
        if isinstance(each, OSError) and each.errno:
            return (os.strerror(each.errno) if each.errno > 0 else each.strerror or otherwise).lower()
    return otherwise
