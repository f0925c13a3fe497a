"""`install`, `uninstall` and `completion` do what the packages do, for a copy that came from pip or pipx."""

import argparse
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import shtab

from k3s_shutdownd.cli.main import build_parser
from k3s_shutdownd.cli.output import say, warn
from k3s_shutdownd.core.errors import Error
from k3s_shutdownd.install.system_files import CONFIG, System, system_files
from k3s_shutdownd.store.paths import Paths

PREFIX = Path("usr/local")
PACKAGED_EXECUTABLE = "/usr/bin/k3s-shutdownd"


def install(_arguments: argparse.Namespace, _paths: Paths) -> int:
    os.umask(0o022)  # The directories that we make are for every user's shell and man.
    set_up(System(), find_executable(), completion_script)
    return 0


def uninstall(_arguments: argparse.Namespace, _paths: Paths) -> int:
    take_down(System(), find_executable())
    return 0


def set_up(system: System, executable: Path, completion_script: Callable[[str], str]) -> None:
    if system.has_package():
        raise Error("the k3s-shutdownd package is installed; upgrade or remove it with the package manager")
    command = _as_unit_command(executable)
    files = {
        path: text.replace(PACKAGED_EXECUTABLE, command) if path.suffix == ".service" else text
        for path, text in system_files(PREFIX, completion_script).items()
    }
    is_upgrade = system.has_record()
    system.write(files)
    system.run("after_upgrade" if is_upgrade else "after_install")
    say(f"Installed under {system.root / PREFIX}, to run {executable}. The settings are in {system.root / CONFIG}.")
    if any(path.stat().st_uid != 0 for path in (executable, *executable.parents)):
        warn(f"root will run {executable}, which another user can change.")


def take_down(system: System, executable: Path) -> None:
    if system.has_package():
        raise Error("the k3s-shutdownd package is installed; remove it with the package manager")
    if not system.recorded():
        say("Nothing to uninstall.")
        return
    system.run("before_removal", str(executable))
    kept = system.remove()
    system.run("after_removal")
    for path in kept:
        say(f"Kept {path}, which was changed.")
    say("Uninstalled. Reports are kept. Remove the program itself with pip or pipx.")


def find_executable() -> Path:
    """Returns the script that started us or, under `python -m`, the one that pip wrote for this Python."""
    for path in (Path(sys.argv[0]), Path(sysconfig.get_path("scripts"), "k3s-shutdownd")):
        if path.name == "k3s-shutdownd" and path.is_file():
            return path.resolve()
    raise Error("can't find the k3s-shutdownd executable; install the project with pip or pipx first")


def _as_unit_command(executable: Path) -> str:
    if re.search(r"""["'\\\x00-\x1f\x7f]""", str(executable)):
        raise Error(f"systemd can't run {str(executable)!r}; install it at a path without quotes or backslashes")
    escaped = str(executable).replace("%", "%%")
    return f'"{escaped}"' if " " in escaped else escaped


def completion(arguments: argparse.Namespace, _paths: Paths) -> int:
    print(completion_script(arguments.shell))
    return 0


def completion_script(shell: str) -> str:
    return str(shtab.complete(build_parser(), shell))
