"""This module finds k3s with no configuration of ours: by what runs, by its unit, and by its files."""

import contextlib
import json
import os
import re
import ssl
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from k3s_shutdownd.core import timeouts
from k3s_shutdownd.core.errors import ConfigError, K3sNotFoundError, SystemdError
from k3s_shutdownd.core.installation import EMBEDDED_CRI_SOCKET, Installation, Location
from k3s_shutdownd.core.processes import K3S_NAMES
from k3s_shutdownd.host.files import read_text_or_nothing, real_path
from k3s_shutdownd.host.procfs import identify
from k3s_shutdownd.host.systemd import ServiceUnit, Systemd
from k3s_shutdownd.host.waiting import in_thread, result_within
from k3s_shutdownd.host.yaml_files import read_mapping
from k3s_shutdownd.k3s.containerd import containerd_settings
from k3s_shutdownd.k3s.settings import Settings, graceful_shutdown_source, read_settings
from k3s_shutdownd.k3s.units import DEFAULT_DATA_DIR, choose_unit, unit_patterns

T = TypeVar("T")

_DOCKER_CRI_SOCKET = "/run/k3s/cri-dockerd/cri-dockerd.sock"
_UNSUPPORTED_FLAGS = {
    "docker": "k3s runs with --docker, whose CRI endpoint stops with k3s, so pods can't be stopped in place.",
    "rootless": "k3s runs with --rootless, so its pods and mounts are in namespaces that k3s-shutdownd can't reach.",
}

_PREFIX = "system:node:"
_COMMON_NAME = bytes([0x55, 0x04, 0x03])  # This is the object identifier 2.5.4.3.
_SEQUENCE = 0x30

_SYSTEM_SERVICE = re.compile(r"^\d+:(?:name=systemd)?:(?:/(?!user)[^/]+\.slice)+/([^/]+\.service)$", re.MULTILINE)
_DATABASE = "/agent/containerd/io.containerd.metadata.v1.bolt/meta.db"
_RELEASE = re.compile(r"(/.*/data/[0-9a-f]+/bin)/[^/]+")
_KUBELET_SOCKET = re.compile(r" (/.*)/pod-resources/[^/\n]+$", re.MULTILINE)

# The first exists only where the API server has a port of its own; the second then lists the supervisor's.
_LOAD_BALANCER_FILES = ("k3s-api-server-agent-load-balancer.json", "k3s-agent-load-balancer.json")


async def locate_k3s(configured: Location, last_seen: Location) -> Location:
    """Finds k3s as it runs now, or else as it last ran."""
    seen = await _from_disk(lambda: probe_k3s(configured.unit))
    return seen.filled_from(last_seen)


async def find_k3s(known: Location = Location()) -> Installation:  # noqa: B008 - it is frozen
    """Calls systemctl once."""
    patterns = await _from_disk(lambda: unit_patterns(known))
    try:
        services = await Systemd().services(*patterns)
    except SystemdError as error:
        if os.geteuid() != 0:  # Only root reaches systemd without D-Bus.
            raise PermissionError from error
        raise K3sNotFoundError(f"can't look for k3s's unit: {error}") from error
    return await _from_disk(lambda: installation_among(services, known))


def installation_among(services: list[ServiceUnit], known: Location = Location()) -> Installation:  # noqa: B008
    unit = choose_unit(services, known)
    return _installation(read_settings(unit), known if known.unit in (None, unit.name) else Location())


async def _from_disk(read: Callable[[], T]) -> T:
    stalled = K3sNotFoundError("reading k3s's files takes too long; is its disk stalled?")
    return await result_within(timeouts.LOOKUP, in_thread(read), stalled)


def _installation(settings: Settings, known: Location) -> Installation:
    data_dir, is_server = _data_dir(settings, known), settings.unit.is_server
    has_agent, is_etcd_only = not settings.is_on("disable-agent"), is_server and settings.is_on("disable-apiserver")
    kubelet_shutdown_source = graceful_shutdown_source(settings, data_dir)
    proxy_kubeconfig = data_dir / "agent/kubeproxy.kubeconfig"
    return Installation(
        unit=settings.unit.name,
        is_server=is_server,
        data_dir=data_dir,
        # --data-dir doesn't move kubelet's directory.
        kubelet_root=settings.path(known.kubelet_root or settings.kubelet_value("root-dir") or "/var/lib/kubelet"),
        node_name=node_name(data_dir / "agent/client-kubelet.crt") if has_agent else None,
        cri_socket=_cri_socket(settings, data_dir),
        admin_kubeconfig=_admin_kubeconfig(settings, data_dir) if is_server and not is_etcd_only else None,
        proxy_kubeconfig=proxy_kubeconfig if proxy_kubeconfig.is_file() else None,
        kubelet_shutdown_source=str(kubelet_shutdown_source) if kubelet_shutdown_source else None,
        unsupported=_unsupported(settings, data_dir),
        has_agent=has_agent,
        is_etcd_only=is_etcd_only,
        killing_lines=settings.unit.killing_lines,
        containerd=containerd_settings(settings, known.binaries),
        main_process=identify(settings.unit.main_pid) if settings.unit.is_active else None,
    )


def _data_dir(settings: Settings, known: Location) -> Path:
    """Where `agent/` is a link, containerd shows only where that leads."""
    named = settings.path(settings.value("data-dir") or DEFAULT_DATA_DIR)
    seen = settings.path(known.data_dir) if known.data_dir else named
    agree = real_path(named / "agent/containerd") == real_path(seen / "agent/containerd")
    return named if agree else seen


def _unsupported(settings: Settings, data_dir: Path) -> tuple[str, ...]:
    reasons = [reason for flag, reason in _UNSUPPORTED_FLAGS.items() if settings.is_on(flag)]
    reasons += [f"A config file of k3s's is broken, so its settings are unknown: {why}." for why in settings.problems]
    # systemd shows arguments without their quotes, so part of one can pass for a flag.
    if not reasons and settings.unit.is_active and not (data_dir / "agent").is_dir():
        reasons.append(
            f"{settings.unit.name} runs, but not in the data directory that its settings seem to name. Restart it if "
            "they have changed, move any argument that holds a space to k3s's config.yaml, or set k3sDataDirectory."
        )
    return tuple(reasons)


def _cri_socket(settings: Settings, data_dir: Path) -> Path:
    # With --docker, the flag names Docker's own socket, which doesn't speak CRI.
    endpoint = _DOCKER_CRI_SOCKET if settings.is_on("docker") else settings.value("container-runtime-endpoint")
    # k3s writes this file as it starts, so it stays true when the flags are edited afterwards.
    with contextlib.suppress(ConfigError):
        written = read_mapping(data_dir / "agent/etc/crictl.yaml").get("runtime-endpoint")
        endpoint = written if isinstance(written, str) and written else endpoint
    return Path("/", endpoint.removeprefix("unix://") or EMBEDDED_CRI_SOCKET)


def _admin_kubeconfig(settings: Settings, data_dir: Path) -> Path | None:
    """k3s's private copy comes first, because people edit the public one and point it elsewhere."""
    private = data_dir / "server/cred/admin.kubeconfig"
    public = [settings.path(path) for path in (settings.value("write-kubeconfig"), "/etc/rancher/k3s/k3s.yaml") if path]
    return next((path for path in (private, *public) if path.is_file()), None)


def node_name(certificate_chain: Path) -> str | None:
    """Returns None if the file is missing or half written."""
    for pem in re.findall(f"{ssl.PEM_HEADER}[^-]*{ssl.PEM_FOOTER}", read_text_or_nothing(certificate_chain)):
        try:
            name = _subject_common_name(ssl.PEM_cert_to_DER_cert(pem))
        except (ValueError, IndexError):
            continue
        if name.startswith(_PREFIX):
            return name.removeprefix(_PREFIX)
    return None


def _subject_common_name(der: bytes) -> str:
    """Follows the structure in RFC 5280, section 4.1."""
    [certificate] = _contents(der)
    signed_part = _contents(certificate)[0]
    _algorithm, _issuer, _validity, subject, _key = _contents(signed_part, only_tag=_SEQUENCE)
    attributes = [_contents(attribute) for group in _contents(subject) for attribute in _contents(group)]
    return next((value.decode() for kind, value in attributes if kind == _COMMON_NAME), "")


def _contents(der: bytes, only_tag: int | None = None) -> list[bytes]:
    """Yields the content of each element in a run of DER's tag, length and content."""
    contents = []
    while der:
        tag, length, start = der[0], der[1], 2
        if length & 0x80:  # In the long form, this many bytes hold the length.
            start += length & 0x7F
            length = int.from_bytes(der[2:start], "big")
        if start + length > len(der):
            raise ValueError("truncated")
        if only_tag in (None, tag):
            contents.append(der[start : start + length])
        der = der[start + length :]
    return contents


def probe_k3s(unit: str | None = None) -> Location:
    """Finds a k3s that runs as a system service.

    Of several, it takes the one that has come as far as starting containerd.
    """
    members: dict[str, dict[str, Path]] = defaultdict(dict)
    for own_unit, name, process in _k3s_processes():
        members[own_unit][name] = process
    running = [name for name, own in sorted(members.items()) if own.keys() & K3S_NAMES and unit in (None, name)]
    if not running:
        return Location()
    unit = max(running, key=lambda name: "containerd" in members[name])
    is_server = "k3s-server" in members[unit]
    data_dir = binaries = None
    if containerd := members[unit].get("containerd"):
        with contextlib.suppress(OSError):
            release = _RELEASE.fullmatch(str((containerd / "exe").readlink()))
            binaries = release[1] if release else None
            data_dir = next((f.removesuffix(_DATABASE) for f in _open_files(containerd) if f.endswith(_DATABASE)), None)
    return Location(unit, is_server, data_dir, _kubelet_root(), binaries)


def _k3s_processes() -> Iterator[tuple[str, str, Path]]:
    """Yields the unit, name and directory of each process that matters. A k3s inside a container is in no service."""
    with contextlib.suppress(FileNotFoundError):
        for entry in (entry for entry in os.scandir("/proc") if entry.name.isdigit()):
            with contextlib.suppress(OSError), open(f"{entry.path}/comm", "rb", buffering=0) as file:  # noqa: PTH123
                name, process = os.fsdecode(file.read()).strip(), Path(entry.path)
                if name in (*K3S_NAMES, "containerd") and (
                    unit := _SYSTEM_SERVICE.search(_read_proc(process / "cgroup"))
                ):
                    yield unit[1], name, process


def _open_files(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(OSError):
            yield str(descriptor.readlink())


def _kubelet_root() -> str | None:
    with contextlib.suppress(OSError):
        found = set(_KUBELET_SOCKET.findall(_read_proc(Path("/proc/net/unix"))))
        return str(found.pop()) if len(found) == 1 else None
    return None


def _read_proc(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


def api_servers(installation: Installation) -> list[str]:
    """Returns the servers behind the agent's local proxy, then the address that it joined by. Some may be stale."""
    for name in _LOAD_BALANCER_FILES:
        if urls := _listed_servers(installation.data_dir / "agent/etc" / name):
            return urls
    return []


def has_wireguard() -> bool:
    """flannel runs inside k3s, and its WireGuard backend deletes its devices if it is told to stop."""
    return any(Path("/sys/class/net", device).exists() for device in ("flannel-wg", "flannel-wg-v6"))


def _listed_servers(path: Path) -> list[str]:
    try:
        saved = json.loads(read_text_or_nothing(path))
    except (ValueError, RecursionError):
        return []
    if not isinstance(saved, dict):
        return []
    addresses = saved.get("ServerAddresses")
    candidates = [*(addresses if isinstance(addresses, list) else []), saved.get("ServerURL")]
    urls = [_https_url(candidate) for candidate in candidates if isinstance(candidate, str)]
    return list(dict.fromkeys(filter(None, urls)))


def _https_url(address: str) -> str | None:
    try:
        url = urlsplit(address if "://" in address else f"https://{address}")
        host, port = url.hostname, url.port
    except ValueError:
        return None
    if url.scheme != "https" or not host or not re.fullmatch(r"[\w.:%-]+", host, re.ASCII):
        return None
    return f"https://{f'[{host}]' if ':' in host else host}:{port or 443}"
