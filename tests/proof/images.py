"""Layers that only the proof needs, built once and cached beside the lab's own."""

import re
import tempfile
from pathlib import Path

from tests.lab import image, run

VM_PACKAGES = "linux-image-cloud-amd64,udev,kmod,e2fsprogs,nfs-common,nfs-ganesha,nfs-ganesha-vfs"
VM_MASKED = "nfs-ganesha.service nfs-ganesha-lock.service rpcbind.service rpcbind.socket"
UBUNTU_KEYRING = "usr/share/keyrings/ubuntu-archive-keyring.gpg"
PYTHON_PREFIX = "opt/python"


def bootable():
    """Debian 13 with its kernel, and both ends of NFS."""
    recipe = ("trixie", f"{image.COMMON},{VM_PACKAGES}", f"{image.MASKED} {VM_MASKED}")
    return image.cached("bootable", image.build_system, *recipe, f"--keyring={image.KEYRING}")


def with_nut_and_ansible():
    """Debian 12 with NUT, and with what Ansible's apt module needs."""
    recipe = ("bookworm", f"{image.COMMON},nut-server,nut-client,python3-apt", image.MASKED)
    return image.cached("managed", image.build_system, *recipe, f"--keyring={image.KEYRING}")


def containerd_2():
    """Only this package of Debian testing: its systemd no longer boots on a host with cgroup v1."""
    return _package("testing", "containerd")


def python(version):
    """conda-forge's build of 3.13 or later, under PYTHON_PREFIX."""
    return image.cached(f"python-{version}", _build_python, version, PYTHON_PREFIX)


def ubuntu(suite):
    keys = _package("trixie", "ubuntu-keyring")
    # The lab expects a merged /usr, as Ubuntu's installer makes it.
    merge = 'for name in bin sbin lib lib64; do mkdir -p "$1"/usr/$name; ln -s usr/$name "$1"/$name; done'
    options = (f"--keyring={keys / UBUNTU_KEYRING}", "--components=main,universe", f"--setup-hook={merge}")
    return image.cached(suite, image.build_system, suite, image.COMMON, image.MASKED, *options)


def _package(suite, name):
    """The files of one Debian package."""
    return image.cached(f"{name}-{suite}", _unpack, suite, name)


def _unpack(root, suite, name):
    """With the host's apt and its settings, but with a source and lists of our own."""
    mirror = re.search(r"\S+://\S+", (image.debian("trixie") / "etc/apt/sources.list").read_text())[0]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "sources.list").write_text(f"deb [signed-by={image.KEYRING}] {mirror} {suite} main\n")
        Path(scratch, "lists/partial").mkdir(parents=True)
        places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": ""}
        apt = ("env", "-C", scratch, "apt-get", *(f"-oDir::{key}={scratch}/{path}" for key, path in places.items()))
        run(*apt, "update", "--error-on=any")
        run(*apt, "download", f"{name}/{suite}")
        run("dpkg-deb", "--extract", *Path(scratch).glob("*.deb"), root)


def _build_python(root, version, prefix):
    image.install_from_conda(root / prefix, f"python {version}.* *_cp{version.replace('.', '')}")
