"""This module starts containerd alone as k3s would, and reads its state when it won't start."""

import contextlib
import json
import os
import subprocess
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from k3s_shutdownd.core.errors import CriError, K3sNotFoundError
from k3s_shutdownd.core.installation import EMBEDDED_CRI_SOCKET, ContainerdSettings, Installation
from k3s_shutdownd.core.mounts import is_empty_dir
from k3s_shutdownd.core.pods import Container, Pod
from k3s_shutdownd.core.processes import Process, pod_uid_in
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.host.files import real_path, room_in
from k3s_shutdownd.host.procfs import identify
from k3s_shutdownd.host.systemd import SYSTEMD_PATH
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.k3s.settings import Settings
from k3s_shutdownd.k3s.units import DEFAULT_DATA_DIR

_PREFIX = "io.kubernetes.cri."
_ROOM_FOR_A_HOOK = 16 * 1024


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(repr=False)
    """This is the whole environment. It may hold a proxy's password."""
    log: Path


def containerd_settings(settings: Settings, binaries: str | None) -> ContainerdSettings:
    """They are taken when k3s is found, so that a shutdown needn't ask systemd again.

    containerd has no use for the token.
    """
    environment = settings.unit.environment
    unpack_dir = environment.get("K3S_DATA_DIR")
    return ContainerdSettings(
        tuple((name, value) for name, value in environment.items() if not name.startswith("K3S_")),
        Path("/", unpack_dir) if unpack_dir else None,
        settings.is_on("prefer-bundled-bin"),
        Path(binaries) if binaries else None,
    )


def containerd_command(installation: Installation) -> Command:
    data_dir, settings = installation.data_dir, installation.containerd
    environment = dict(settings.environment)
    # k3s doesn't unpack at all if the default directory has its release.
    unpack_dirs = [settings.unpack_dir, data_dir, Path(DEFAULT_DATA_DIR)]
    binaries = _bundled_binaries(settings.binaries, [directory for directory in unpack_dirs if directory])

    host, auxiliary = environment.get("PATH", SYSTEMD_PATH), str(binaries / "aux")
    search_path = [str(binaries.parent.parent / "cni"), str(binaries)]
    search_path += [auxiliary, host] if settings.prefers_bundled else [host, auxiliary]

    # Recent releases put all but the first in config.toml, with the same values. Older ones need the flags.
    argv = [
        str(binaries / "containerd"),
        *("-c", str(data_dir / "agent/etc/containerd/config.toml")),
        *("-a", EMBEDDED_CRI_SOCKET),
        *("--state", str(Path(EMBEDDED_CRI_SOCKET).parent)),
        *("--root", str(data_dir / "agent/containerd")),
    ]
    if level := environment.get("CONTAINERD_LOG_LEVEL"):
        argv += ["--log-level", level]
    env = _containerd_environment({**environment, "PATH": ":".join(search_path)})
    return Command(argv, env, data_dir / "agent/containerd/containerd.log")


def _bundled_binaries(seen: Path | None, data_dirs: list[Path]) -> Path:
    """We never use the host's containerd, since another version could migrate k3s's database beyond return."""
    stores = [real_path(data_dir / "data") for data_dir in data_dirs]
    current = [*([seen] if seen else []), *(store / "current/bin" for store in stores)]
    unpacked = [path for store in stores for path in store.glob("*/bin") if not path.parent.name.endswith("-tmp")]
    for candidate in current + sorted(unpacked, key=lambda path: path.lstat().st_mtime, reverse=True):
        # Only the directory is resolved: containerd may be a link to k3s, which goes by the name it is called by.
        directory = real_path(candidate)
        if (directory / "containerd").is_file():
            return directory
    raise K3sNotFoundError(f"can't find k3s's containerd in {' or '.join(dict.fromkeys(map(str, stores)))}")


def _containerd_environment(k3s_environment: dict[str, str]) -> dict[str, str]:
    """Returns k3s's own environment, in which CONTAINERD_X overrides X."""
    inherited, overrides = {}, {}
    for name, value in k3s_environment.items():
        if name in ("NOTIFY_SOCKET", "CONTAINERD_LOG_LEVEL"):
            continue
        if name.startswith("CONTAINERD_"):
            overrides[name.removeprefix("CONTAINERD_")] = value
        else:
            inherited[name] = value
    return inherited | overrides


class Containerd:
    def __init__(self, installation: Installation) -> None:
        self._installation = installation

    async def start(self) -> Process:
        return await in_thread(self._start)

    async def pods_on_file(self) -> list[Pod]:
        """Returns the pods whose containers have an OCI bundle, which each keeps for as long as its shim lives."""
        return await in_thread(self._read_bundles)

    async def has_bundles(self) -> bool:
        return await in_thread(lambda: any(self._bundles()))

    def has_room(self) -> bool:
        """Says whether there is room for the few small files that it takes to run a hook.

        The directory is in memory.
        """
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
