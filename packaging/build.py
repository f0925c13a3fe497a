"""Builds a self-contained .deb or .rpm, and prints its path."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Package the source beside this file, whatever copy may be installed.
sys.path.insert(1, str(Path(__file__).resolve().parent.parent))

import deb
import rpm
from target import BUILD, MACHINES, PROJECT, Target

from k3s_shutdownd.core.errors import Error

FORMATS = {"deb": (deb.build, "dpkg-deb", "dpkg"), "rpm": (rpm.build, "rpmbuild", "rpm")}


def main() -> None:
    native = next((arch for arch, machine in MACHINES.items() if machine == platform.machine()), None)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("--python", help=argparse.SUPPRESS)  # Scripts may still give it. A package fits every Python.
    parser.add_argument("--arch", choices=MACHINES, default=native, required=not native, help="default: this machine's")
    parser.add_argument("--out", metavar="DIR", type=Path, default=PROJECT / "dist", help="default: dist")
    arguments = parser.parse_args()

    build, tool, tool_package = FORMATS[arguments.format]
    if not shutil.which(tool):
        raise Error(f"{tool} is missing; on Debian it is in the package '{tool_package}'")

    os.umask(0o022)
    BUILD.mkdir(parents=True, exist_ok=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        package = build(Target(arguments.arch), Path(scratch))
        print(shutil.move(package, arguments.out.resolve() / package.name))


if __name__ == "__main__":
    try:
        main()
    except (Error, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"build.py: {error}")
