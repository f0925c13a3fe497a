"""The lab itself: its nodes, and the questions that tests ask of the cluster."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import audit, cgroups, image, k3s, pod_network, reset
from .api import ApiError, Client, is_ready, url
from .controllers import Controllers
from .janitor import Janitor
from .network import Lan
from .node import Node
from .pki import Pki, kubeconfig
from .system import T, wait


class Lab:
    def __init__(self, suite: str | None = None, kubernetes: str | None = None, *, quick: bool = False) -> None:
        """A `quick` lab is kinder than k3s: its controllers are faster, and its only server exits sooner."""
        self.is_quick = quick
        self.suite = suite or os.environ.get("LAB_SUITE") or "bookworm"
        self.kubernetes = kubernetes or os.environ.get("LAB_KUBERNETES") or "1.34"
        self.layers = [image.kubernetes(self.kubernetes), image.debian(self.suite)]
        self.nodes: dict[str, Node] = {}
        self.attacher = None  # see storage.install_csi
        self.controllers = Controllers(self)
        self._audit = audit.AuditLog()
        homes = cgroups.homes()
        self.dir = Path(tempfile.mkdtemp(prefix="lab-"))
        self.cgroups = [home / self.dir.name for home in homes]
        self.janitor = Janitor(self.dir, self.cgroups)
        with contextlib.ExitStack() as stack:
            stack.callback(self.janitor.clean)
            for group in self.cgroups:
                cgroups.delegate(group)
            self.san = self.dir / "san"
            self.san.mkdir()
            self.lan = stack.enter_context(contextlib.closing(Lan()))
            self.pki = Pki(self.dir / "pki")
            self._identity = self.pki.ca, *self.pki.issue("lab", f"/O=system:masters/CN={audit.LAB_USER}")
            self._client = stack.enter_context(contextlib.closing(Client(self.lan, *self._identity)))
            stack.callback(self.controllers.stop)
            self.on_exit = stack.pop_all()

    def __enter__(self) -> Lab:
        return self

    def __exit__(self, *_: object) -> None:
        self.on_exit.close()

    @property
    def servers(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.role == "server"]

    def add(
        self,
        name: str,
        role: str | None = None,
        unit: str | None = None,
        args: Sequence[str] = (),
        kubelet: dict[str, Any] | None = None,
        kind: type[Node] = Node,
        waits_for_etcd: bool = True,
    ) -> Node:
        """Returns a node that is still off. The first is a server, and later ones are agents by default.

        On TERM, a server runs on until its datastore has stopped. Without `waits_for_etcd` it exits at once, as before
        autumn 2025.
        """
        role = role or ("agent" if self.nodes else "server")
        if name in self.nodes or role not in ("server", "agent") or (role == "agent" and not self.servers):
            raise ValueError(f"can't add {name} as {role}: names are unique, and a server comes first")
        if role == "server" and any(server.boot_id for server in self.servers):
            raise ValueError("etcd's members are fixed once a server has booted")
        node = self.nodes[name] = kind(self, name, role, unit, args)
        node.waits_for_etcd = waits_for_etcd
        self.on_exit.callback(node.netns.close)
        self.on_exit.callback(node.cut_power)
        k3s.install(node, kubelet or {})
        return node

    def start(self) -> None:
        """Boots the nodes that are off, and waits until they are schedulable."""
        off = [node for node in self.nodes.values() if not node.is_on]
        for node in off:
            node.boot()
        for node in off:
            self.wait_schedulable(node.name)
            labels = {"node-role.kubernetes.io/control-plane": "true"} if node.role == "server" else {}
            patch = {"metadata": {"labels": labels}, "spec": {"podCIDR": pod_network.subnet(node)}}
            self.wait(lambda name=node.name, patch=patch: self.api("PATCH", url("node", name), patch), 30, "role")
        if off:  # No pod is admitted without it.
            self.wait(lambda: self.get("serviceaccount", "default"), 60, "default service account")
            self.wait(lambda: self.apply(*k3s.controller_role()) or True, 30, "role of k3s's controller")

    def api(self, method: str, path: str, body: Any = None, content_type: str = "") -> Any:
        """As an admin, on any server that answers. PATCH means a merge patch by default."""
        return self._client.request([s.ip for s in self.servers if s.is_on], method, path, body, content_type)

    def kubectl(self, *argv: str, stdin: str | None = None, check: bool = True) -> str:
        server = next((s for s in self.servers if s.is_on and _listens(self, s)), self.servers[0])
        config = self.dir / f"{server.name}.kubeconfig"
        config.write_text(kubeconfig(f"https://{server.ip}:6443", *self._identity))
        kubectl = (
            self.layers[0] / "usr/local/bin/kubectl",
            "--kubeconfig",
            config,
            "--cache-dir",
            self.dir / "kubectl",
        )
        return self.lan.run(*kubectl, *argv, stdin=stdin, check=check)

    def get(self, kind: str, name: str | None = None, namespace: str | None = None) -> dict[str, Any]:
        """One object, {} if there is none; or without a name a list, with its "items"."""
        try:
            return self.api("GET", url(kind, name, namespace))
        except ApiError as error:
            if error.status == 404:
                return {}
            raise

    def node(self, name: str) -> dict[str, Any]:
        return self.get("node", name)

    def apply(self, *objects: dict[str, Any]) -> None:
        for thing in objects:
            path = url(thing["kind"], thing["metadata"]["name"], thing["metadata"].get("namespace"))
            self.api("PATCH", f"{path}?fieldManager=lab&force=true", thing, "application/apply-patch+yaml")

    def cordon(self, name: str, cordoned: bool = True) -> None:
        self.api("PATCH", url("node", name), {"spec": {"unschedulable": cordoned}})
        # The scheduler goes by the taint, which a controller adds and removes a moment later.
        key = "node.kubernetes.io/unschedulable"
        self.wait(lambda: (key in str(self.node(name)["spec"].get("taints"))) == cordoned, 60, f"change of {key}")

    def pods(self, node: str = "") -> list[dict[str, Any]]:
        return self.api("GET", url("pods") + (f"?fieldSelector=spec.nodeName={node}" if node else ""))["items"]

    def ready_endpoints(self, node: str) -> list[str]:
        """The pods of this node to which a Service would send traffic."""
        endpoints = [e for part in self.get("endpointslices")["items"] for e in part.get("endpoints") or []]
        return sorted(
            e["targetRef"]["name"] for e in endpoints if e.get("nodeName") == node and e["conditions"]["ready"]
        )

    def wait(self, condition: Callable[[], T], timeout: float, what: str, every: float = 0.1) -> T:
        """Like `wait`, and the API may be away meanwhile."""

        def attempt() -> T | None:
            with contextlib.suppress(ApiError):
                return condition()

        return wait(attempt, timeout, what, every)

    def has_reported(self, name: str) -> bool:
        """Whether the node's kubelet has said that it is Ready, in this boot."""
        node = self.node(name)
        return is_ready(node) and node["status"]["nodeInfo"]["bootID"] == self.nodes[name].boot_id

    def wait_schedulable(self, name: str, timeout: float = 120) -> None:
        def schedulable() -> bool:
            node = self.node(name)
            this_boot = is_ready(node) and node["status"]["nodeInfo"]["bootID"] == self.nodes[name].boot_id
            return this_boot and not node["spec"].get("unschedulable") and not node["spec"].get("taints")

        self.wait(schedulable, timeout, f"schedulable {name}")

    def wait_ready(self, count: int, node: str = "", timeout: float = 240) -> None:
        """Waits for at least this many pods that are ready and not being deleted."""

        def enough() -> bool:
            return sum(is_ready(p) and "deletionTimestamp" not in p["metadata"] for p in self.pods(node)) >= count

        self.wait(enough, timeout, f"{count} ready pods", 0.25)

    def clear(self) -> None:
        reset.clear(self)

    def audit(self, since: float = 0) -> list[dict[str, Any]]:
        """Audit events, oldest first, with "at" (received) and "done" (answered) on the clock of `now`."""
        return [e for e in self._audit.read([s.path(audit.LOG) for s in self.servers]) if e["at"] >= since]

    def etcd_members(self) -> dict[str, int]:
        """Each member's id, by name."""
        connection = http.client.HTTPConnection(next(s.ip for s in self.servers if s.is_on), 2380, timeout=15)
        connection._create_connection = self.lan.connect
        with contextlib.closing(connection):
            connection.request("GET", "/members")
            return {member["name"]: member["id"] for member in json.load(connection.getresponse())}


def _listens(lab: Lab, server: Node) -> bool:
    with contextlib.suppress(OSError), lab.lan.connect((server.ip, 6443), 1):
        return True
    return False
