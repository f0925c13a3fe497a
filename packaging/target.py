"""This module says what a package is built for, and has the little that every step of the build shares."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from k3s_shutdownd import __version__

PACKAGING = Path(__file__).resolve().parent
PROJECT = PACKAGING.parent
BUILD = PROJECT / "build/packaging"
LIBRARY = Path("usr/lib/k3s-shutdownd")
MACHINES = {"amd64": "x86_64", "arm64": "aarch64", "armhf": "armv7hl"}
PYTHON_MINORS = range(10, 16)
MAINTAINER = "k3s-shutdownd maintainers <maintainers@k3s-shutdownd.example>"
# To dpkg and rpm, only a tilde sorts a pre-release before its release.
VERSION = re.sub(r"\.?(a|b|rc|dev)(?=\d)", r"~\1", __version__)


@dataclass(frozen=True)
class Target:
    arch: str

    @property
    def machine(self) -> str:
        return MACHINES[self.arch]

    def render(self, template: str, **values: str) -> str:
        """Returns a file of this directory, with each @name@ filled in."""
        minors = {"oldest": PYTHON_MINORS[0], "newest": PYTHON_MINORS[-1], "too_new": PYTHON_MINORS[-1] + 1}
        values |= {"arch": self.arch, "maintainer": MAINTAINER} | {name: str(each) for name, each in minors.items()}
        return re.sub(r"@(\w+)@", lambda match: values[match[1]], (PACKAGING / template).read_text())

    def shell_functions(self) -> str:
        """Each maintainer script carries a copy, since some run while the package's files are absent."""
        return "\n".join([self.render("lifecycle.sh"), self.render("bytecode.sh")])


def compile_bytecode(directory: Path, installed_as: Path) -> None:
    """Compiles for the Python that builds. A node with another one compiles its own."""
    # Checked by hash, since not every way of installing keeps modification times.
    options = ["-q", "--invalidation-mode", "checked-hash", "-d", f"/{installed_as}"]
    run(sys.executable, "-IBS", "-W", "ignore", "-m", "compileall", *options, directory)


def run(*command: str | Path) -> str:
    return subprocess.run(command, cwd=PROJECT, check=True, stdout=subprocess.PIPE, text=True).stdout


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def files_under(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())
