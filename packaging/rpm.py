"""This module builds the .rpm."""

from collections.abc import Iterator
from pathlib import Path

from target import LIBRARY, PROJECT, VERSION, Target, run, write
from tree import stage

from k3s_shutdownd.install.system_files import CONFIG, is_own_directory


def build(target: Target, scratch: Path) -> Path:
    tree = scratch / "tree"
    stage(tree, target, zsh_directory="site-functions")
    spec = target.render(
        "k3s-shutdownd.spec",
        version=VERSION,
        tree=str(tree),
        functions=target.shell_functions().replace("%", "%%"),
        files="\n".join(_file_list(tree)),
    )
    write(scratch / "k3s-shutdownd.spec", spec)
    write(tree / "usr/share/licenses/k3s-shutdownd/LICENSE", (PROJECT / "LICENSE").read_text())

    macros = [f"--define={name} {scratch}" for name in ("_topdir", "_tmppath", "_dbpath")]
    run("rpmbuild", "-bb", "--quiet", f"--target={target.machine}-linux", *macros, scratch / "k3s-shutdownd.spec")
    return next(scratch.glob("RPMS/*/*.rpm"))


def _file_list(tree: Path) -> Iterator[str]:
    for path in sorted(tree.rglob("*")):
        name = path.relative_to(tree)
        if name.is_relative_to(LIBRARY):
            continue  # The spec names it as a whole.
        if name == CONFIG:
            yield f"%config(noreplace) /{name}"
        elif path.is_file():
            yield f"/{name}"
        elif is_own_directory(name):
            yield f"%dir /{name}"
