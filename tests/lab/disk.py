"""A node's disk as the host sees it: an overlay on the cached image, and a few plain directories."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


class Disk:
    def __init__(self, directory: Path, layers: list[Path], binds: dict[str, Path]) -> None:
        self.dir, self.layers = directory, layers
        self.binds = dict(sorted(binds.items()))  # outer ones first
        self.upper = directory / "upper"
        self.upper.mkdir(parents=True)

    def path(self, path: str) -> Path:
        inside = Path(os.path.normpath("/" + path.lstrip("/")))
        if inside.parts[1:2] in (("bin",), ("sbin",), ("lib",)):
            inside = "/usr" / inside.relative_to("/")
        for target, source in reversed(self.binds.items()):
            if inside.is_relative_to(target):
                return source / inside.relative_to(target)
        return self.upper / inside.relative_to("/")

    def put(self, path: str, body: bytes, mode: int) -> None:
        target = self._confined(self.path(path))
        for parent in reversed(target.parents):
            if not parent.exists():
                parent.mkdir()
                # A directory in the upper layer hides the mode of the image's, such as that of /tmp.
                if parent.is_relative_to(self.upper) and (original := self._in_image(parent)):
                    shutil.copymode(original, parent)
        if target.is_char_device():  # how overlayfs notes a deleted file
            target.unlink()
        target.write_bytes(body)
        target.chmod(mode)

    def read(self, path: str) -> bytes:
        file = self.path(path)
        if not os.path.lexists(file) and file.is_relative_to(self.upper):
            file = self._in_image(file) or file
        if not self._confined(file).is_file():
            raise FileNotFoundError(path)
        return file.read_bytes()

    def _in_image(self, file: Path) -> Path | None:
        candidates = (layer / file.relative_to(self.upper) for layer in self.layers)
        return next((candidate for candidate in candidates if candidate.exists()), None)

    def _confined(self, file: Path) -> Path:
        """Seen from the host, a node's absolute symlink points at the host's files."""
        roots = (self.dir, *self.binds.values(), *self.layers)
        if not any(file.resolve().is_relative_to(root.resolve()) for root in roots):
            raise RuntimeError(f"{file} leads out of the node's disk")
        return file
