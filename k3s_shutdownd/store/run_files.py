"""The small files under /run by which our processes tell each other what they know."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from k3s_shutdownd.core.errors import StoreError
from k3s_shutdownd.core.installation import Location
from k3s_shutdownd.core.pods import DEFAULT_GRACE, Json, Pod
from k3s_shutdownd.core.processes import Process
from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.host.procfs import is_alive
from k3s_shutdownd.store.paths import Paths

_FORMAT_VERSION = 1

_K3S_FILE = "k3s.json"
_KEYS = ("unit", "is_server", "data_dir", "kubelet_root", "binaries")

_ANNOUNCEMENT_FILE = "announcement.json"


@dataclass
class DaemonStatus:
    pid: int
    started: int
    lock_held: bool = False
    deadline: float = 0
    logind_limit: float | None = None
    node: str | None = None
    waiting_for: str | None = None
    """Why the node isn't back in service yet."""
    config_digest: str = ""
    config_problem: str | None = None
    observe_only: bool = False
    k3s_problem: str | None = None

    @property
    def protection(self) -> str:
        if self.k3s_problem or not self.lock_held:
            return "unprotected"
        return "observing" if self.observe_only else "protected"


def write_status(paths: Paths, status: DaemonStatus) -> None:
    fields = {
        "formatVersion": _FORMAT_VERSION,
        "pid": status.pid,
        "started": status.started,
        "lock_held": status.lock_held,
        "deadline": status.deadline,
        "logind_limit": status.logind_limit,
        "node": status.node,
        "waiting_for": status.waiting_for,
        "config_digest": status.config_digest,
        "config_problem": status.config_problem,
        "observe_only": status.observe_only,
        "k3s_problem": status.k3s_problem,
    }
    replace_file(paths.runtime / "daemon.json", json.dumps(fields))


def read_status(paths: Paths) -> DaemonStatus | None:
    """None unless the daemon that wrote it still runs. That may be another version, with more keys or fewer."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        fields = json.loads((paths.runtime / "daemon.json").read_bytes())
        status = DaemonStatus(
            pid=fields["pid"],
            started=fields["started"],
            lock_held=fields.get("lock_held", False),
            deadline=fields.get("deadline", 0),
            logind_limit=fields.get("logind_limit"),
            node=fields.get("node"),
            waiting_for=fields.get("waiting_for"),
            config_digest=fields.get("config_digest", ""),
            config_problem=fields.get("config_problem"),
            observe_only=fields.get("observe_only", False),
            k3s_problem=fields.get("k3s_problem"),
        )
        return status if is_alive(Process(status.pid, status.started)) else None
    return None


def save_last_known(paths: Paths, pods: Iterable[Pod], servers: Sequence[str]) -> None:
    document = {"formatVersion": _FORMAT_VERSION, "servers": servers, "pods": [_to_json(pod) for pod in pods]}
    with contextlib.suppress(StoreError):
        replace_file(paths.runtime / "pods.json", json.dumps(document))


def load_last_known(paths: Paths) -> tuple[list[Pod], list[str]]:
    """Another version may have written the file, with more keys or fewer."""
    try:
        document = json.loads((paths.runtime / "pods.json").read_bytes())
        return [_from_json(fields) for fields in document.get("pods", ())], list(document.get("servers", ()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return [], []


def _to_json(pod: Pod) -> Json:
    return {
        "uid": pod.uid,
        "namespace": pod.namespace,
        "name": pod.name,
        "object_uid": pod.object_uid,
        "priority": pod.priority,
        "grace": pod.grace,
        "controller": pod.controller,
        "labels": pod.labels,
        "requested_class": pod.requested_class,
        "static": pod.static,
        "tolerates_cordon": pod.tolerates_cordon,
        "names_node": pod.names_node,
        "host_network": pod.host_network,
        "shares_mounts": pod.shares_mounts,
        "has_external_volumes": pod.has_external_volumes,
        "host_paths": pod.host_paths,
        "ports": pod.ports,
        "container_names": pod.container_names,
        "sidecars": pod.sidecars,
        "address": pod.address,
        "terminating": pod.terminating,
        "finished": pod.finished,
        "workload_name": pod.workload_name,
        "stop_before": pod.stop_before,
        "has_own_account": pod.has_own_account,
        "sidecar_mounts": pod.sidecar_mounts,
        "runs_to_completion": pod.runs_to_completion,
        # Part of format 1, and always empty: only the runtime knows them.
        "containers": [],
        "sandboxes": [],
        "dead_sandboxes": [],
    }


def _from_json(fields: Json) -> Pod:
    return Pod(
        uid=fields["uid"],
        namespace=fields["namespace"],
        name=fields["name"],
        object_uid=fields.get("object_uid"),
        priority=fields.get("priority", 0),
        grace=fields.get("grace", DEFAULT_GRACE),
        controller=fields.get("controller"),
        labels=fields.get("labels", {}),
        requested_class=fields.get("requested_class"),
        static=fields.get("static", False),
        tolerates_cordon=fields.get("tolerates_cordon", False),
        names_node=fields.get("names_node", False),
        host_network=fields.get("host_network", False),
        shares_mounts=fields.get("shares_mounts", False),
        has_external_volumes=fields.get("has_external_volumes", False),
        host_paths=fields.get("host_paths", ()),
        ports=fields.get("ports", ()),
        container_names=fields.get("container_names", ()),
        sidecars=fields.get("sidecars", ()),
        address=fields.get("address", ""),
        terminating=fields.get("terminating", False),
        finished=fields.get("finished", False),
        workload_name=fields.get("workload_name", ""),
        stop_before=fields.get("stop_before", ()),
        has_own_account=fields.get("has_own_account", False),
        sidecar_mounts=fields.get("sidecar_mounts", ()),
        runs_to_completion=fields.get("runs_to_completion", False),
    )


def save_last_seen(paths: Paths, location: Location) -> None:
    with contextlib.suppress(StoreError):
        replace_file(paths.runtime / _K3S_FILE, json.dumps({"formatVersion": 1, **vars(location)}))


def load_last_seen(paths: Paths) -> Location:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        fields = json.loads((paths.runtime / _K3S_FILE).read_bytes())
        return Location(*map(fields.get, _KEYS))
    return Location()


def keep_announcement(paths: Paths, node: str, lapses_at: float) -> None:
    with contextlib.suppress(StoreError):
        replace_file(
            paths.runtime / _ANNOUNCEMENT_FILE, json.dumps({"formatVersion": 1, "node": node, "lapsesAt": lapses_at})
        )


def drop_announcement(paths: Paths) -> None:
    with contextlib.suppress(OSError):
        (paths.runtime / _ANNOUNCEMENT_FILE).unlink()


def standing_announcer(paths: Paths, now: float) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads((paths.runtime / _ANNOUNCEMENT_FILE).read_bytes())
        return str(fields["node"]) if now < fields["lapsesAt"] else None
    return None
