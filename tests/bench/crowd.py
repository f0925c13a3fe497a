"""The Nodes and Services of a large cluster, as API objects with nothing behind them."""

import contextlib
import hashlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

from tests.lab import ApiError, now
from tests.lab.api import url

LEASE_PERIOD, STATUS_PERIOD = 10, 300  # kubelet's
LEASES = "kube-node-lease"
NAMESPACES = 50
IMAGES = 30  # kubelet lists up to 50, and they are most of a Node's size.


def add_services(lab, count):
    """Half are in the namespace of the real pods, with selectors that match none of those.

    kube-proxy skips them all, by their label. The other half have no selectors, and so get no EndpointSlices.
    """
    spaces = [f"team-{number}" for number in range(NAMESPACES)]
    _create(lab, [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}} for name in spaces])
    _create(lab, [_service(n, spaces[n // 2 % NAMESPACES] if n % 2 else "default") for n in range(count)])


@contextlib.contextmanager
def nodes(lab, count):
    """They are Ready and untainted during the block, and report as often as kubelets do."""

    def untainted():
        return not any(node["spec"].get("taints") for node in lab.get("nodes")["items"])

    names, stopped = [f"worker-{number}" for number in range(count)], threading.Event()
    _create(lab, [*map(_lease, names), *itertools.starmap(_node, enumerate(names))])
    with ThreadPoolExecutor(1) as pool:
        beating = pool.submit(_beat, lab, names, stopped)
        try:
            lab.wait(untainted, 120, "end of the new nodes' taints", 1)
            yield
            assert untainted(), "the heartbeats fell behind"
        finally:
            stopped.set()
            beating.result(60)


def _beat(lab, names, stopped):
    began = now()
    for turn, name in enumerate(itertools.cycle(names)):
        if stopped.wait(max(0, began + turn * LEASE_PERIOD / len(names) - now())):
            return
        with contextlib.suppress(ApiError):
            lab.api("PATCH", url("lease", name, LEASES), {"spec": {"renewTime": _timestamp()}})
            if (turn // len(names) + turn % len(names)) % (STATUS_PERIOD // LEASE_PERIOD) == 0:
                lab.api("PATCH", f"{url('node', name)}/status", {"status": {"conditions": _conditions()}})


def _create(lab, objects):
    def create(thing):
        lab.api("POST", url(thing["kind"], namespace=thing["metadata"].get("namespace")), thing)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(create, objects))


def _service(number, namespace):
    name = f"app-{number}"
    selector = {"app.kubernetes.io/name": name, "app.kubernetes.io/instance": f"{name}-production"}
    labels = {
        **selector,
        "app.kubernetes.io/managed-by": "Helm",
        "app.kubernetes.io/version": "1.2.3",
        "helm.sh/chart": f"{name}-1.2.3",
        "service.kubernetes.io/service-proxy-name": "none",
    }
    annotations = {"meta.helm.sh/release-name": name, "meta.helm.sh/release-namespace": namespace}
    ports = [{"name": port, "port": at, "targetPort": port} for port, at in (("http", 80), ("metrics", 9090))]
    metadata = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    spec = {"ports": ports, **({"selector": selector} if namespace == "default" else {})}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def _node(number, name):
    address, digest = f"10.78.{number // 250}.{number % 250 + 1}", hashlib.sha256(name.encode()).hexdigest()
    labels = {
        **{f"{prefix}kubernetes.io/os": "linux" for prefix in ("", "beta.")},
        **{f"{prefix}kubernetes.io/arch": "amd64" for prefix in ("", "beta.")},
        "kubernetes.io/hostname": name,
        "node.kubernetes.io/instance-type": "k3s",
        "topology.kubernetes.io/zone": f"zone-{number % 3}",
    }
    annotations = {
        "flannel.alpha.coreos.com/backend-data": '{"VNI":1,"VtepMAC":"02:00:00:00:00:00"}',
        "flannel.alpha.coreos.com/backend-type": "vxlan",
        "flannel.alpha.coreos.com/public-ip": address,
        "k3s.io/hostname": name,
        "k3s.io/internal-ip": address,
        "k3s.io/node-args": '["agent"]',
        "k3s.io/node-config-hash": digest,
        "volumes.kubernetes.io/controller-managed-attach-detach": "true",
    }
    resources = {"cpu": "8", "memory": "32Gi", "ephemeral-storage": "200Gi", "pods": "110"}
    images = [f"lab.test/team/image-{each}" for each in range(IMAGES)]
    status = {
        "capacity": resources,
        "allocatable": resources,
        "conditions": _conditions(),
        "addresses": [{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}],
        "nodeInfo": dict.fromkeys(("machineID", "systemUUID", "bootID"), digest[:32]),
        "images": [{"names": [f"{image}@sha256:{digest}", f"{image}:1.2.3"], "sizeBytes": 10**8} for image in images],
    }
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}


def _conditions():
    states = {"MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False", "Ready": "True"}
    times = {"lastHeartbeatTime": _timestamp(), "lastTransitionTime": "2025-01-01T00:00:00Z"}
    return [
        {"type": kind, "status": status, "reason": f"Kubelet{kind}", "message": f"kubelet reports {kind}", **times}
        for kind, status in states.items()
    ]


def _lease(name):
    metadata = {"name": name, "namespace": LEASES}
    spec = {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": _timestamp()}
    return {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}


def _timestamp():
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
