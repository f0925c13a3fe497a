"""containerd without k3s: starting it alone, and reading its state when it won't start."""

import contextlib
import json
import os
import subprocess
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from k3s_shutdownd.host.files import room_in
from k3s_shutdownd.host.procfs import identify
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.k3s import containerd_command
from k3s_shutdownd.model.errors import CriError
from k3s_shutdownd.model.installation import Installation
from k3s_shutdownd.model.pod_mounts import is_empty_dir
from k3s_shutdownd.model.pods import Container, Json, Pod
from k3s_shutdownd.model.processes import Process, pod_uid_in

_PREFIX = "io.kubernetes.cri."
_ROOM_FOR_A_HOOK = 16 * 1024


class Containerd:
    def __init__(self, installation: Installation) -> None:
        self._installation = installation

    async def start(self) -> Process:
        return await in_thread(self._start)

    async def pods_on_file(self) -> list[Pod]:
        """The pods whose containers have an OCI bundle, which each keeps for as long as its shim lives."""
        return await in_thread(self._read_bundles)

    async def has_bundles(self) -> bool:
        return await in_thread(lambda: any(self._bundles()))

    def has_room(self) -> bool:
        """For the few small files that it takes to run a hook. The directory is in memory."""
        return room_in(self._installation.runtime_state) >= _ROOM_FOR_A_HOOK

    def _bundles(self) -> Iterator[Path]:
        return self._installation.runtime_state.glob("io.containerd.runtime.v2.task/k8s.io/*/config.json")

    def _start(self) -> Process:
        command = containerd_command(self._installation)
        with contextlib.ExitStack() as stack:
            try:
                log = stack.enter_context(command.log.open("ab"))
            except OSError:
                log = stack.enter_context(Path(os.devnull).open("ab"))
            try:
                child = subprocess.Popen(
                    command.argv,
                    env=command.env,
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise CriError(f"can't run {command.argv[0]}: {error.strerror}") from error
        process = identify(child.pid)
        threading.Thread(target=child.wait, daemon=True).start()
        if process is None:
            raise CriError(f"containerd exited at once; see {command.log}")
        return process

    def _read_bundles(self) -> list[Pod]:
        by_pod: dict[str, dict[str, Json]] = defaultdict(dict)
        for file in self._bundles():
            with contextlib.suppress(OSError, ValueError, KeyError):
                spec = json.loads(file.read_bytes())
                sandbox = spec["annotations"][f"{_PREFIX}sandbox-id"]
                by_pod[pod_uid_in(spec["linux"].get("cgroupsPath", "")) or sandbox][file.parent.name] = spec
        return [_pod(uid, specs) for uid, specs in by_pod.items()]


def _pod(uid: str, specs: dict[str, Json]) -> Pod:
    notes = {id_: {k.removeprefix(_PREFIX): v for k, v in spec["annotations"].items()} for id_, spec in specs.items()}
    containers = [
        Container(id_, n["container-name"], n["sandbox-id"]) for id_, n in notes.items() if "container-name" in n
    ]
    names = next(iter(notes.values()))
    mounts = [mount for c in containers for mount in specs[c.id].get("mounts", ())]
    pod = Pod(uid, names.get("sandbox-namespace", "unknown"), names.get("sandbox-name", uid), containers=containers)
    return replace(
        pod,
        sandboxes=[id_ for id_, n in notes.items() if n["sandbox-id"] == id_],
        container_names=[c.name for c in containers],
        host_paths=[mount.get("source", "") for mount in mounts],
        shares_mounts=any("rshared" in m.get("options", ()) and not is_empty_dir(m.get("source", "")) for m in mounts),
    )
