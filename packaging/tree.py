"""This module lays out the files of a package as they will be on a node."""

import gzip
import os
import shutil
import sys
from pathlib import Path

import dependencies
from target import LIBRARY, PROJECT, Target, compile_bytecode, files_under, run, write

from k3s_shutdownd.install.system_files import CONFIG_DROP_INS, system_files


def stage(tree: Path, target: Target, *, zsh_directory: str) -> None:
    shutil.copytree(dependencies.prepared(target), tree / LIBRARY, copy_function=os.link)

    for source in files_under(PROJECT / "k3s_shutdownd"):
        if source.suffix not in (".pyc", ".pyi"):
            write(tree / LIBRARY / source.relative_to(PROJECT), source.read_bytes())
    compile_bytecode(tree / LIBRARY / "k3s_shutdownd", LIBRARY / "k3s_shutdownd")
    write(tree / "usr/bin/k3s-shutdownd", target.render("launcher"), 0o755)
    (tree / CONFIG_DROP_INS).mkdir(parents=True)

    for path, text in system_files(Path("usr"), _completion_script, zsh_directory).items():
        if path.suffix == ".8":
            write(tree / f"{path}.gz", compressed(text))
        else:
            write(tree / path, text)


def compressed(text: str) -> bytes:
    return gzip.compress(text.encode(), mtime=0)


def _completion_script(shell: str) -> str:
    return run(sys.executable, "-m", "k3s_shutdownd", "completion", shell)
