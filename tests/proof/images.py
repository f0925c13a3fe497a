"""Layers that only the proof needs, built once and cached beside the lab's own."""

import re
import shutil
import sys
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
    return image._cached("bootable", image._build_debian, *recipe)


def containerd_2():
    """Only this package of Debian testing: its systemd no longer boots on a host with cgroup v1."""
    return _package("testing", "containerd")


def python(version):
    """conda-forge's build of 3.13 or later, under PYTHON_PREFIX."""
    return image._cached(f"python-{version}", _build_python, version, PYTHON_PREFIX)


def ubuntu(suite):
    keys = _package("trixie", "ubuntu-keyring")
    return image._cached(suite, _build_ubuntu, suite, str(keys / UBUNTU_KEYRING), image.COMMON, image.MASKED)


def _package(suite, name):
    """The files of one Debian package."""
    return image._cached(f"{name}-{suite}", _unpack, suite, name)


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


def _build_ubuntu(root, suite, keyring, packages, masked):
    # The lab expects a merged /usr, as Ubuntu's installer makes it.
    merge = 'for name in bin sbin lib lib64; do mkdir -p "$1"/usr/$name; ln -s usr/$name "$1"/$name; done'
    run(
        *("unshare", "--mount", "mmdebstrap", "--variant=apt", f"--keyring={keyring}", f"--include={packages}"),
        *("--components=main,universe", "--dpkgopt=force-unsafe-io", f"--setup-hook={merge}", suite, root),
        timeout=1800,
    )
    for unit in masked.split():
        (root / "etc/systemd/system" / unit).unlink(missing_ok=True)
        (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
    for file in ("etc/hostname", "etc/machine-id", "var/lib/dbus/machine-id", "etc/resolv.conf"):
        (root / file).unlink(missing_ok=True)
    (root / "etc/resolv.conf").touch()
    (root / "var/log/journal").mkdir(exist_ok=True)


def _build_python(root, version, prefix):
    # In a child, because rattler's threads would outlive the download.
    script = """if True:
        import asyncio, os, sys, rattler
        async def main(prefix, cache, version):
            gateway = rattler.Gateway(cache_dir=f"{cache}/index")
            host = rattler.VirtualPackage.detect()
            specs = [f"python {version}.* *_cp{version.replace('.', '')}"]
            records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=host)
            await rattler.install(records, prefix, cache_dir=f"{cache}/packages", show_progress=False)
        asyncio.run(main(*sys.argv[1:]))
        os._exit(0)
    """
    run(sys.executable, "-c", script, root / prefix, root / "cache", version, timeout=1800)
    shutil.rmtree(root / "cache")
