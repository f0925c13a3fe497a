"""A machine with k3s on it, and what it has recorded."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import k3s, pod_network
from .disk import Disk
from .machine import Machine
from .network import node_address
from .system import from_wall_clock, run
from .workloads import EVIDENCE, SAN

if TYPE_CHECKING:
    from .cluster import Lab


class Node(Machine):
    def __init__(self, lab: Lab, name: str, role: str, unit: str | None, args: Sequence[str]) -> None:
        self.lab, self.role, self.args, self.index = lab, role, tuple(args), len(lab.nodes)
        self.unit = (unit or ("k3s" if role == "server" else "k3s-agent")).removesuffix(".service")
        self.ip = node_address(self.index)
        self.waits_for_etcd = True  # see Lab.add; a change counts from the next boot
        options = k3s.parse_arguments([role, *args])
        self.data_dir, self.kubelet_root = options.data_dir, options.kubelet_root
        directory = lab.dir / "nodes" / name
        # containerd's overlays can't sit on an overlay, and kubelet can't measure one.
        plain = {"/var/lib/rancher", self.kubelet_root}
        if not Path(self.data_dir).is_relative_to("/var/lib/rancher"):
            plain.add(self.data_dir)
        binds = {path: directory / path.strip("/").replace("/", "-") for path in plain}
        disk = Disk(directory, lab.layers, {**binds, SAN: lab.san})
        groups = [group / f"node-{name}" for group in lab.cgroups]
        super().__init__(name, disk, lab.lan.plug(f"v{self.index}", self.ip), groups, lab.janitor)

    def boot(self) -> None:
        if not self.is_on:
            k3s.introduce_servers(self)
            pod_network.forget(self.netns)
        super().boot()

    def install(self, deb_path: str | Path) -> str:
        self.put("/root/package.deb", Path(deb_path).read_bytes())
        return self.sh("DEBIAN_FRONTEND=noninteractive dpkg -i /root/package.deb")

    def journal(self, *matches: str, boot: str | None = None, since: float = 0) -> list[dict[str, Any]]:
        """Entries that fit journalctl's matches or options, each with its time on the lab's clock under "at".

        `boot` is a value that `boot_id` had, and `since` a value of `now()`.
        """
        # The image's own journalctl, since the host's may be too old for these files.
        usr = self.disk.layers[-1] / "usr"
        libraries = usr / f"lib/{os.uname().machine}-linux-gnu"
        argv = [next(libraries.glob("ld-linux*")), "--library-path", f"{libraries}:{libraries}/systemd"]
        argv += [usr / "bin/journalctl", "--directory", self.path("/var/log/journal"), "--all", "--quiet", "-o", "json"]
        if since:
            argv.append(f"--since=@{since - from_wall_clock(0):.6f}")
        entries = [json.loads(line) for line in run(*argv, *matches).split("\n") if line]
        return [
            {**entry, "at": from_wall_clock(int(entry["__REALTIME_TIMESTAMP"]) / 1e6)}
            for entry in entries
            if boot is None or entry["_BOOT_ID"] == boot.replace("-", "")
        ]

    def evidence(self, since: float = 0) -> list[tuple[float, str, str]]:
        """(time, who, what) for all that the lab's pods went through on this node, oldest first.

        `who` is the pod's name, or "pod/container" for a container that isn't called "app".
        """
        lines = [line for file in self.path(EVIDENCE).glob("*.log") for line in file.read_text().splitlines()]
        events = [(float(at), who, what) for at, who, what in (line.split(maxsplit=2) for line in lines)]
        # /proc/uptime rounds down to 10 ms. The sort is stable, so one pod's events within a tick keep their order.
        return sorted((event for event in events if event[0] >= since - 0.01), key=lambda event: event[0])
