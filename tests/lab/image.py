"""The read-only layers of a node's disk, built once and cached: Debian, and Kubernetes on top of it."""

from __future__ import annotations

import fcntl
import hashlib
import inspect
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from .system import run

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
COMMON = (
    "systemd,systemd-sysv,dbus,containerd,runc,containernetworking-plugins,etcd-server,iproute2,iptables,nftables,"
    "busybox-static,python3,procps"
)
PACKAGES = {"bookworm": f"{COMMON},postgresql-15,redis-server,mosquitto,bindfs,libfaketime,fuse3", "trixie": COMMON}
# Units that would touch the shared kernel, that k3s replaces, or that only cost time.
MASKED = """
    containerd.service etcd.service postgresql.service nftables.service getty.target console-getty.service
    systemd-sysctl.service systemd-modules-load.service systemd-binfmt.service proc-sys-fs-binfmt_misc.automount
    sys-kernel-debug.mount sys-kernel-tracing.mount sys-kernel-config.mount systemd-pstore.service fstrim.timer
    e2scrub_all.timer e2scrub_reap.service apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer
    systemd-firstboot.service ldconfig.service systemd-random-seed.service systemd-journald-audit.socket
    redis-server.service mosquitto.service
"""


def debian(suite: str) -> Path:
    if suite not in PACKAGES:
        raise ValueError(f"the lab knows the suites {', '.join(PACKAGES)}, not {suite}")
    settings = '"$1"/etc/postgresql-common/createcluster.d'
    no_cluster = f"--setup-hook=mkdir -p {settings}; echo create_main_cluster=false >{settings}/lab.conf"
    return cached(suite, build_system, suite, PACKAGES[suite], MASKED, f"--keyring={KEYRING}", no_cluster)


def kubernetes(version: str) -> Path:
    return cached(f"kubernetes-{version}", _build_kubernetes, version)


def program(name: str) -> Path:
    """One of conda-forge's, for a pod to run."""
    return cached(name, _build_program, name) / name


def unpacked(package: str) -> Path:
    """One of Debian's with all that it needs, for a pod to run."""
    return cached(package, _unpack, package)


def cached(name: str, build: Callable[..., None], *recipe: str) -> Path:
    cache = Path(os.environ.get("LAB_CACHE") or Path.home() / ".cache/k3s-shutdownd-lab").absolute()
    key = hashlib.sha256(repr((inspect.getsource(build), recipe)).encode()).hexdigest()[:12]
    layer = cache / f"{name}-{key}"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not layer.exists():
            print(f"lab: building {layer}, once", file=sys.stderr)
            partial = cache / f"{name}.partial"
            run("rm", "-rf", "--one-file-system", partial)
            build(partial, *recipe)
            partial.rename(layer)
    return layer


def build_system(root: Path, suite: str, packages: str, masked: str, *options: str) -> None:
    run(
        # Its own mount namespace, so that an interrupted build leaves no /dev or /proc mounted in the cache.
        *("unshare", "--mount", "mmdebstrap", "--variant=apt", f"--include={packages}", "--dpkgopt=force-unsafe-io"),
        *(*options, suite, root),
        timeout=1800,
    )
    for unit in masked.split():
        (root / "etc/systemd/system" / unit).unlink(missing_ok=True)
        (root / "etc/systemd/system" / unit).symlink_to("/dev/null")
    for file in ("etc/hostname", "etc/machine-id", "var/lib/dbus/machine-id", "etc/resolv.conf"):
        (root / file).unlink(missing_ok=True)
    (root / "etc/resolv.conf").touch()
    (root / "var/log/journal").mkdir(exist_ok=True)


def install_from_conda(prefix: Path, *specs: str) -> None:
    # In a child, because rattler's threads would outlive the download.
    script = """if True:
        import asyncio, os, sys, rattler
        async def main(prefix, cache, *specs):
            gateway = rattler.Gateway(cache_dir=f"{cache}/index")
            host = rattler.VirtualPackage.detect()
            records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=host)
            await rattler.install(records, prefix, cache_dir=f"{cache}/packages", show_progress=False)
        asyncio.run(main(*sys.argv[1:]))
        os._exit(0)
    """
    cache = prefix.with_name("conda-cache")
    run(sys.executable, "-c", script, prefix, cache, *specs, timeout=1800)
    shutil.rmtree(cache)


def _build_kubernetes(root: Path, version: str) -> None:
    prefix = root / "conda"
    install_from_conda(prefix, *(f"kubernetes-{part} {version}.*" for part in ("server", "client")))
    (root / "usr/local/bin").mkdir(parents=True)
    for name in ("kubelet", "kubectl", "kube-proxy", "kube-apiserver", "kube-controller-manager", "kube-scheduler"):
        shutil.copy(prefix / "bin" / name, root / "usr/local/bin")
    shutil.rmtree(prefix)


def _unpack(root: Path, package: str) -> None:
    run("mmdebstrap", "--variant=extract", f"--include={package}", f"--keyring={KEYRING}", "bookworm", root)
    shutil.rmtree(root / "dev")  # Whoever copied these would read them for ever.


def _build_program(root: Path, name: str) -> None:
    install_from_conda(root / "conda", name)
    shutil.copy(root / "conda/bin" / name, root)
    shutil.rmtree(root / "conda")
