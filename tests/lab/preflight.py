"""What a machine needs in order to run the lab."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import cgroups
from .image import KEYRING

PROGRAMS = {
    "mmdebstrap": "mmdebstrap",
    "ip": "iproute2",
    "nft": "nftables",
    "openssl": "openssl",
    "nsenter": "util-linux",
    "unshare": "util-linux",
    "pivot_root": "util-linux",
    "mount": "mount",
}
MODULES = {"rattler": "py-rattler", "grpc_tools": "grpcio-tools", "grpclib": "grpclib"}
# Each runs in namespaces of its own, in a temporary directory.
PROBES = {
    "mkdir l u w m; mount -t overlay overlay -o lowerdir=l,upperdir=u,workdir=w,volatile m": (
        "The temporary directory can't hold an overlayfs: use Linux 5.10 or later, and set TMPDIR to a local disk."
    ),
    "ip link add lan type bridge; ip link add v0 type veth peer v1": "The kernel has no bridge or no veth devices.",
    "ip link add v0 type vxlan id 1 dstport 8472": "The kernel has no VXLAN devices.",
    "test -e /proc/sys/net/bridge/bridge-nf-call-iptables": "Bridges bypass netfilter: load the br_netfilter module.",
    "nft 'add table ip t; add chain ip t c; add rule ip t c tcp dport 1 reject with tcp reset'": (
        "The kernel has no nftables, or lacks its reject statement."
    ),
}


def missing() -> list[str]:
    """One sentence for each thing that this machine lacks."""
    if sys.platform != "linux":
        return ["The lab needs Linux."]
    lacks = [
        f"{name} is not installed (apt package {deb})." for name, deb in PROGRAMS.items() if not shutil.which(name)
    ]
    lacks += [
        f"The Python package {package} is not installed."
        for module, package in MODULES.items()
        if not importlib.util.find_spec(module)
    ]
    if not KEYRING.exists():
        lacks.append("Debian's signing keys are not installed (apt package debian-archive-keyring).")
    if not Path("/dev/fuse").exists():
        lacks.append("There is no /dev/fuse: load the fuse module.")
    if os.geteuid():
        return ["The lab must run as root.", *lacks]
    try:
        if not all(os.access(home, os.W_OK) for home in cgroups.homes()):
            lacks.append("The cgroup file system is read-only, as it is in an unprivileged container.")
    except RuntimeError as error:
        lacks.append(str(error))
    if not all(map(shutil.which, PROGRAMS)):
        return lacks
    if not _works("true"):
        return [*lacks, "Namespaces can't be created here; a container must be privileged."]
    return lacks + [sentence for script, sentence in PROBES.items() if not _works(script)]


def _works(script: str) -> bool:
    unshare = ["unshare", "--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup", "--fork"]
    with tempfile.TemporaryDirectory() as directory:
        return not subprocess.run([*unshare, "sh", "-ec", script], cwd=directory, capture_output=True).returncode
