"""Paths as a process would see them whose root directory is `root`."""

import os
from pathlib import Path

_MAX_SYMLINKS = 40  # the kernel's limit


def under(root: Path, path: str | Path) -> Path:
    return root / os.path.normpath(Path("/", path)).lstrip("/")


def follow(root: Path, path: Path) -> Path:
    """Resolves the symlinks in a path under `root`. Unlike with `Path.resolve`, an absolute one stays under it."""
    resolved, pending, links = root, list(path.relative_to(root).parts), 0
    while pending:
        part = pending.pop(0)
        if part.startswith("/"):
            resolved = root
        elif part == "..":
            resolved = root if resolved == root else resolved.parent
        elif links < _MAX_SYMLINKS and (resolved / part).is_symlink():
            pending[:0] = (resolved / part).readlink().parts
            links += 1
        else:
            resolved /= part
    return resolved
