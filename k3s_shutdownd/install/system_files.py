"""One list of files makes the program part of a system, both for the packages and for `k3s-shutdownd install`."""

import contextlib
import hashlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from k3s_shutdownd.core.errors import Error, StoreError
from k3s_shutdownd.host.files import replace_file

# Paths are relative to the root of the system, or of a package's tree.
CONFIG = Path("etc/k3s-shutdownd/config.yaml")
CONFIG_DROP_INS = Path("etc/k3s-shutdownd/config.yaml.d")
RECORD = Path("usr/local/lib/k3s-shutdownd/installed.json")
PACKAGED_UNIT = Path("usr/lib/systemd/system/k3s-shutdownd.service")

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries systemd/, packaging/ and the manual inside the package. A checkout has them beside it.
SOURCE = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent


def system_files(
    prefix: Path, completion_script: Callable[[str], str], zsh_directory: str = "site-functions"
) -> dict[Path, str]:
    """Returns the text of each file, by its destination."""
    sources = {
        CONFIG: SOURCE / "packaging/config.yaml",
        prefix / "share/man/man8/k3s-shutdownd.8": SOURCE / "packaging/k3s-shutdownd.8",
        prefix / "share/doc/k3s-shutdownd/examples/alerts.yaml": SOURCE / "packaging/alerts.yaml",
        prefix / "lib/systemd/catalog/k3s-shutdownd.catalog": SOURCE / "systemd/k3s-shutdownd.catalog",
    }
    for page in (SOURCE / "README.md", *sorted(SOURCE.glob("docs/**/*.md"))):
        sources[prefix / "share/doc/k3s-shutdownd" / page.relative_to(SOURCE)] = page
    for source in sorted(
        [*SOURCE.glob("systemd/*.service"), *SOURCE.glob("systemd/*.timer"), *SOURCE.glob("systemd/*.d/*.conf")]
    ):
        # No unit goes to /etc/systemd/system, since k3s's scripts take every k3s*.service there for a k3s.
        directory = "lib/systemd" if source.parent.name == "logind.conf.d" else "lib/systemd/system"
        sources[prefix / directory / source.relative_to(SOURCE / "systemd")] = source
    with _explained():
        texts = {path: source.read_text(encoding="utf-8") for path, source in sources.items()}
    return texts | {
        prefix / "share/bash-completion/completions/k3s-shutdownd": completion_script("bash"),
        prefix / "share/zsh" / zsh_directory / "_k3s-shutdownd": completion_script("zsh"),
    }


def is_own_directory(path: Path) -> bool:
    """Says whether the directory goes when we do. The others belong to the system."""
    return "k3s-shutdownd" in path.parts or path.name.endswith((".service.d", ".scope.d"))


@dataclass(frozen=True)
class System:
    """This is a system without our package. A record of checksums tells which of its files we wrote."""

    root: Path = Path("/")

    def has_package(self) -> bool:
        return (self.root / PACKAGED_UNIT).exists()

    def has_record(self) -> bool:
        return (self.root / RECORD).exists()

    def write(self, files: dict[Path, str]) -> None:
        """Writes nothing if a file that isn't ours is in the way. An existing config stays as it is."""
        with _explained():
            old = self._read_record()
            new = {path: _checksum(text.encode()) for path, text in files.items()}
            if os.path.lexists(self.root / CONFIG):
                del new[CONFIG]
            for path in new:
                if self._checksum_of(path) not in (None, old.get(path), new[path]):
                    raise Error(
                        f"{self.root / path} is in the way, and isn't as `install` wrote it; move it and try again"
                    )

            # New files are on record before they exist, so that an interrupted install can be undone.
            self._write_record(new | old)
            for path in new:
                replace_file(self.root / path, files[path], mode=0o644, durable=True)
            (self.root / CONFIG_DROP_INS).mkdir(parents=True, exist_ok=True)
            for path in old.keys() - files.keys():
                self._remove(path, old.pop(path))
            self._write_record(old | new)

    def recorded(self) -> list[Path]:
        with _explained():
            return list(self._read_record())

    def remove(self) -> list[Path]:
        """Returns the files that stay because someone has changed them."""
        with _explained():
            with contextlib.suppress(OSError):  # It isn't empty.
                (self.root / CONFIG_DROP_INS).rmdir()
            kept = [self.root / path for path, known in self._read_record().items() if not self._remove(path, known)]
            self._remove(RECORD, self._checksum_of(RECORD))
        return kept

    def run(self, step: str, *arguments: str) -> None:
        """Runs a function of lifecycle.sh, as the packages' own scripts do."""
        command = ["/bin/sh", "-ec", '. "$0"; "$@"', str(SOURCE / "packaging/lifecycle.sh"), step, *arguments]
        environment = os.environ | {"DPKG_ROOT": str(self.root).rstrip("/")}
        if status := subprocess.run(command, env=environment, check=False).returncode:
            raise Error(f"the step {step} failed with status {status}")

    def _remove(self, path: Path, checksum: str | None) -> bool:
        if self._checksum_of(path) not in (None, checksum):
            return False
        (self.root / path).unlink(missing_ok=True)
        for directory in filter(is_own_directory, path.parents):
            with contextlib.suppress(OSError):  # It isn't empty.
                (self.root / directory).rmdir()
        return True

    def _checksum_of(self, path: Path) -> str | None:
        file = self.root / path
        if file.is_symlink():
            return "link"  # We write none.
        return _checksum(file.read_bytes()) if file.exists() else None

    def _read_record(self) -> dict[Path, str]:
        if not self.has_record():
            return {}
        try:
            return {Path(path): checksum for path, checksum in json.loads((self.root / RECORD).read_bytes()).items()}
        except (ValueError, AttributeError) as error:
            raise StoreError(f"{self.root / RECORD} is damaged; delete it and run 'k3s-shutdownd install'") from error

    def _write_record(self, record: dict[Path, str]) -> None:
        text = json.dumps({str(path): checksum for path, checksum in record.items()}, indent=2, sort_keys=True)
        replace_file(self.root / RECORD, text + "\n", mode=0o644, durable=True)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"can't use {error.filename}: {error.strerror}") from error
