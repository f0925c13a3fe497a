"""The container images. There is no registry, so they are one busybox layer under several names."""

from __future__ import annotations

import hashlib
import io
import json
import os
import tarfile
from pathlib import Path

from .system import run

PAUSE, BUSYBOX, SIGINT = "lab.test/pause:1", "lab.test/busybox:1", "lab.test/sigint:1"
CONFIGS = {
    PAUSE: {"Cmd": ["sh", "-c", "trap exit TERM; sleep inf & wait"]},
    BUSYBOX: {},
    SIGINT: {"StopSignal": "SIGINT"},
}
POSTGRES_UID = 999


def archive(rootfs: Path, configs: dict[str, dict] = CONFIGS) -> bytes:
    """All the images, as `docker save` would write them."""
    busybox = rootfs / "bin/busybox"
    links = {f"bin/{applet}": "busybox" for applet in run(busybox, "--list").split() if applet != "busybox"}
    links |= {"lib": "usr/lib", "lib64": "usr/lib64"}  # a pod that mounts the node's /usr can run its programs
    users = f"root:x:0:0::/:/bin/sh\npostgres:x:{POSTGRES_UID}:{POSTGRES_UID}::/:/bin/sh\n"
    layer = _tar({"bin/busybox": busybox.read_bytes(), "etc/passwd": users.encode()}, links)
    common = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]},
    }
    files, manifest = {"layer.tar": layer}, []
    for index, (tag, config) in enumerate(configs.items()):
        files[f"{index}.json"] = json.dumps({**common, "config": {"Env": ["PATH=/bin:/usr/bin"], **config}}).encode()
        manifest.append({"Config": f"{index}.json", "RepoTags": [tag], "Layers": ["layer.tar"]})
    return _tar({**files, "manifest.json": json.dumps(manifest).encode()}, {})


def _tar(files: dict[str, bytes], links: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, body in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(body), 0o755
            tar.addfile(entry, io.BytesIO(body))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return buffer.getvalue()
