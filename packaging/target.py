"""What a package is built for, and the little that every step of the build shares."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from k3s_shutdownd import __version__

PACKAGING = Path(__file__).resolve().parent
PROJECT = PACKAGING.parent
BUILD = PROJECT / "build/packaging"
LIBRARY = Path("usr/lib/k3s-shutdownd")
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
MAINTAINER = "k3s-shutdownd maintainers <maintainers@k3s-shutdownd.example>"
# To dpkg and rpm, only a tilde sorts a pre-release before its release.
VERSION = re.sub(r"\.?(a|b|rc|dev)(?=\d)", r"~\1", __version__)


@dataclass(frozen=True)
class Target:
    python: str
    arch: str

    @property
    def machine(self) -> str:
        return MACHINES[self.arch]

    @property
    def compiler(self) -> str | None:
        """An interpreter that writes the target's bytecode, which is the same on every architecture."""
        if self.python == f"{sys.version_info.major}.{sys.version_info.minor}":
            return sys.executable
        return shutil.which(f"python{self.python}", path="/usr/bin:/usr/local/bin")

    def render(self, template: str, **values: str) -> str:
        """A file of this directory, with each @name@ filled in."""
        values |= {"python": self.python, "arch": self.arch, "maintainer": MAINTAINER}
        return re.sub(r"@(\w+)@", lambda match: values[match[1]], (PACKAGING / template).read_text())

    def shell_functions(self) -> str:
        """Each maintainer script carries a copy, since some run while the package's files are absent."""
        settings = f"python=/usr/bin/python{self.python}\nhas_bytecode={'yes' if self.compiler else 'no'}\n"
        return "\n".join([self.render("lifecycle.sh"), settings, self.render("bytecode.sh")])

    def compile(self, directory: Path, installed_as: Path) -> None:
        if self.compiler:
            # Checked by hash, since not every way of installing keeps modification times.
            options = ["-q", "--invalidation-mode", "checked-hash", "-d", f"/{installed_as}"]
            run(self.compiler, "-IBS", "-W", "ignore", "-m", "compileall", *options, directory)


def run(*command: str | Path) -> str:
    return subprocess.run(command, cwd=PROJECT, check=True, stdout=subprocess.PIPE, text=True).stdout


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def files_under(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())
