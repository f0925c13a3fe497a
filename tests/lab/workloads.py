"""Pods that write down what happens to them, and the objects that run them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .containers import BUSYBOX, SIGINT

if TYPE_CHECKING:
    from .cluster import Lab
    from .node import Node

Object = dict[str, Any]
EVIDENCE = "/var/lib/rancher/evidence"
SAN = "/srv/san"
FUSE_ROOT = "/srv/fuse"
EXPENDABLE = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
STORAGE_LABEL = "lab.test/serves-storage"
REFERENCE_TIERS = ("web", "db", "net")


def note(what: str) -> str:
    """Shell commands that add a line to the evidence, from inside a container made by `container`."""
    return f"read at _ </proc/uptime; echo $at $POD$PART {what} >>/evidence/$POD.log"


def container(
    name: str = "app",
    flush: float = 0,
    stop_signal: str = "TERM",
    prestop: bool | str = True,
    ignore: bool = False,
    setup: str = ":",
    teardown: str = ":",
    **fields: Any,
) -> Object:
    """Records `start`, `prestop`, `signal` and, `flush` seconds later, `clean`.

    Each further stop signal is another `signal`. The other one of TERM and INT is a `wrong-signal`, and stops nothing.
    With `ignore` it never exits. Shell commands: a string as `prestop` runs in the hook, after the note; `setup` runs
    before `start`, and `teardown` before `clean`.
    """
    script = f"""
        pause() {{ (trap '' TERM INT; exec sleep $1) & }}
        await() {{ while kill -0 $1 2>/dev/null; do wait $1; done; }}
        pause inf; idle=$!
        trap '{note("signal")}; {":" if ignore else "kill -KILL $idle 2>/dev/null"}' {stop_signal}
        trap '{note("wrong-signal")}' {"INT" if stop_signal == "TERM" else "TERM"}
        {setup}
        {note("start")}
        await $idle
        pause {flush}; await $!
        {teardown}
        {note("clean")}
    """
    hook = note("prestop") + (f"; {prestop}" if isinstance(prestop, str) else "")
    return {
        "name": name,
        "image": {"TERM": BUSYBOX, "INT": SIGINT}[stop_signal],
        "command": ["sh", "-c", script],
        "env": [
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "PART", "value": "" if name == "app" else f"/{name}"},
        ],
        "volumeMounts": [{"name": "lab-evidence", "mountPath": "/evidence"}, {"name": "info", "mountPath": "/info"}],
        "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", hook]}}} if prestop else {},
        **fields,
    }


def sidecar(name: str, **options: Any) -> Object:
    """For a pod's `initContainers`."""
    return container(name, restartPolicy="Always", **options)


def pod_spec(
    flush: float = 0,
    grace: int = 30,
    stop_signal: str = "TERM",
    prestop: bool | str = True,
    ignore: bool = False,
    setup: str = ":",
    teardown: str = ":",
    **spec: Any,
) -> Object:
    """A pod with one `container`. Its downward API volume is a tmpfs, so every pod has a mount to clean up."""
    info = {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}
    volumes = [{"name": "lab-evidence", "hostPath": {"path": EVIDENCE}}, {"name": "info", "downwardAPI": info}]
    return {
        "containers": [container("app", flush, stop_signal, prestop, ignore, setup, teardown)],
        "terminationGracePeriodSeconds": grace,
        **spec,
        "volumes": volumes + spec.get("volumes", []),
    }


def mount(spec: Object, path: str, source: Object, prefix: str = "volume", **options: Any) -> Object:
    """Adds a volume to the pod's first container, and returns the spec."""
    name = f"{prefix}-{len(spec['volumes'])}"
    spec["volumes"].append({"name": name, **source})
    spec["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path, **options})
    return spec


def mount_programs(spec: Object, path: str, directory: str) -> Object:
    """A directory of the node, for what a real pod would have in its image."""
    return mount(spec, path, host_path(directory), "lab", readOnly=True)


def with_node_programs(spec: Object) -> Object:
    return mount_programs(spec, "/usr", "/usr")


def pod_metadata(spec: Object, labels: Object, annotations: Object | None = None) -> Object:
    """It declares the hostPaths expendable that only the lab needs, since they would keep every pod on its node."""
    own = [volume["name"] for volume in spec.get("volumes", ()) if volume["name"].startswith("lab-")]
    return {"labels": labels, "annotations": {EXPENDABLE: ",".join(own), **(annotations or {})}}


def claim(name: str) -> Object:
    return {"persistentVolumeClaim": {"claimName": name}}


def host_path(path: str) -> Object:
    return {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}


def on_node(name: str) -> Object:
    """A `nodeSelector`."""
    return {"kubernetes.io/hostname": name}


def workload(
    kind: str,
    name: str,
    spec: Object,
    replicas: int = 1,
    labels: Object | None = None,
    annotations: Object | None = None,
    **fields: Any,
) -> Object:
    """A Pod, Deployment, ReplicaSet, StatefulSet, DaemonSet or Job. `fields` go into the controller's spec."""
    labels = {"app": name, **(labels or {})}
    head = {"kind": kind, "metadata": {"name": name, "labels": labels}}
    metadata = pod_metadata(spec, labels, annotations)
    if kind == "Pod":
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
    if kind == "Job":
        template = {"metadata": metadata, "spec": {"restartPolicy": "Never", **spec}}
        return {"apiVersion": "batch/v1", **head, "spec": {"template": template, "parallelism": replicas, **fields}}
    body = {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": metadata, "spec": spec}}
    count = {} if kind == "DaemonSet" else {"replicas": replicas}
    return {"apiVersion": "apps/v1", **head, "spec": {**body, **count, **fields}}


def owned_by(pod: Object, version: str, kind: str) -> Object:
    """By an operator's object, which needn't exist: the garbage collector leaves alone what it doesn't know."""
    owner = {"apiVersion": version, "kind": kind, "name": pod["metadata"]["name"], "uid": kind, "controller": True}
    return {**pod, "metadata": {**pod["metadata"], "ownerReferences": [owner]}}


def service(name: str) -> Object:
    spec = {"selector": {"app": name}, "ports": [{"port": 80}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def priority_class(name: str, value: int) -> Object:
    return {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": value}


def budget(name: str, app: str, **spec: Any) -> Object:
    spec = {"selector": {"matchLabels": {"app": app}}, **spec}
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec}


def rule(group: str, resources: str, verbs: str = "get list watch") -> Object:
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


def service_account(name: str, *rules: Object, namespace: str = "default") -> list[Object]:
    """With a ClusterRole of these rules, and its binding."""
    account = {"name": name, "namespace": namespace}
    head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": f"{namespace}:{name}"}}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", **head["metadata"]}
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account},
        {**head, "kind": "ClusterRole", "rules": list(rules)},
        {**head, "kind": "ClusterRoleBinding", "roleRef": role, "subjects": [{"kind": "ServiceAccount", **account}]},
    ]


@contextlib.contextmanager
def scheduling_on(node: Node) -> Iterator[None]:
    """Pods that are scheduled during the block land on this node, without being pinned to it."""
    lab = node.lab
    others = [name for name, other in lab.nodes.items() if other is not node and other.is_on]
    others = [name for name in others if not lab.node(name).get("spec", {}).get("unschedulable")]
    for name in others:
        lab.cordon(name)
    yield
    for name in others:
        lab.cordon(name, False)


def static_pod(node: Node, name: str, spec: Object) -> None:
    """kubelet calls it "<name>-<node>"."""
    manifests = node.path(f"{node.data_dir}/agent/pod-manifests")
    # kubelet skips hidden files, so it never reads half a manifest.
    (manifests / ".new").write_text(json.dumps(workload("Pod", name, spec)))
    (manifests / ".new").rename(manifests / f"{name}.json")


def deploy_reference(lab: Lab, web: int = 20, node: str = "agent") -> None:
    """Three tiers on one node, which need 1 s, 3 s and 1 s to exit: no ordered shutdown can take less than 5 s."""
    objects = (
        priority_class("db", 1000),
        workload("Deployment", "web", pod_spec(1), web),
        workload("StatefulSet", "db", pod_spec(3, stop_signal="INT", priorityClassName="db")),
        workload("DaemonSet", "net", pod_spec(1, priorityClassName="system-node-critical", nodeSelector=on_node(node))),
        *map(service, REFERENCE_TIERS),
    )

    def serving() -> bool:
        return sum(pod.split("-")[0] in REFERENCE_TIERS for pod in lab.ready_endpoints(node)) >= web + 2

    with scheduling_on(lab.nodes[node]):
        lab.apply(*objects)
        lab.wait(serving, 120 + web * 2, "reference workload", 0.25)
