"""This module builds the .deb."""

import hashlib
from email.utils import formatdate
from pathlib import Path

from target import VERSION, Target, files_under, run, write
from tree import compressed, stage

from k3s_shutdownd.install.system_files import CONFIG


def build(target: Target, scratch: Path) -> Path:
    tree = scratch / "tree"
    stage(tree, target, zsh_directory="vendor-completions")

    changelog = target.render("debian/changelog", version=VERSION, date=formatdate(localtime=True))
    write(tree / "usr/share/doc/k3s-shutdownd/changelog.gz", compressed(changelog))
    write(tree / "usr/share/doc/k3s-shutdownd/copyright", target.render("debian/copyright"))
    write(tree / "usr/share/lintian/overrides/k3s-shutdownd", target.render("debian/lintian-overrides"))

    files = files_under(tree)
    kibibytes = sum(path.stat().st_size // 1024 + 1 for path in files)
    write(tree / "DEBIAN/control", target.render("debian/control", version=VERSION, kibibytes=str(kibibytes)))
    write(tree / "DEBIAN/triggers", "interest-noawait /usr/bin/python3\n")
    write(tree / "DEBIAN/conffiles", f"/{CONFIG}\n")
    write(tree / "DEBIAN/md5sums", "".join(_checksum(path, tree) for path in files if path != tree / CONFIG))
    for name in ("preinst", "postinst", "prerm", "postrm"):
        write(tree / "DEBIAN" / name, maintainer_script(target, name), 0o755)

    package = scratch / f"k3s-shutdownd_{VERSION}_{target.arch}.deb"
    # gzip is quick, and every dpkg reads it.
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z1", "--build", tree, package)
    return package


def maintainer_script(target: Target, name: str) -> str:
    return f"#!/bin/sh\nset -e\n\n{target.shell_functions()}\n{target.render(f'debian/{name}')}"


def _checksum(path: Path, tree: Path) -> str:
    return f"{hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()}  {path.relative_to(tree)}\n"
