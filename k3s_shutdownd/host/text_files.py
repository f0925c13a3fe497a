"""Reading small files that people edit. Failures are ConfigErrors, except that a PermissionError passes through."""

import os
import stat
from pathlib import Path

from k3s_shutdownd.model.errors import ConfigError

MAX_BYTES = 1024 * 1024


def read_text_or_nothing(path: Path) -> str:
    """For a file that may be missing or damaged, where whatever can be read is better than an error."""
    try:
        return read_bytes(path).decode(errors="replace").replace("\0", "")  # a power cut can leave runs of NULs
    except ConfigError:
        return ""


def list_directory(path: Path) -> list[Path]:
    """Its entries by name, or none if it doesn't exist."""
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
