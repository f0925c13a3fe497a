"""The API's last word on this node, kept in memory-backed /run for a process that starts after the API has gone."""

import contextlib
import json
from collections.abc import Iterable, Sequence

from k3s_shutdownd.host.files import replace_file
from k3s_shutdownd.model.errors import StoreError
from k3s_shutdownd.model.pods import DEFAULT_GRACE, Json, Pod
from k3s_shutdownd.store.paths import Paths

_FORMAT_VERSION = 1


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
