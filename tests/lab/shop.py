"""A workload whose pods need each other, DNS and the API in order to stop. All of it has the default priority.

- `db`: PostgreSQL behind a Service, on a volume of the CSI driver.
- `app` writes rows over a lasting connection. 2 s after its signal it looks `db` up, connects anew and writes again.
- `shipper`, a DaemonSet, looks up a name in its preStop hook and after its signal.
- `operator` holds a Lease. It calls the API in its preStop hook, and releases the Lease after its signal.
"""

from __future__ import annotations

import itertools
import shutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .storage import Postgres, install_csi, postgres
from .system import GUEST, wait
from .workloads import (
    EVIDENCE,
    SAN,
    Object,
    mount_programs,
    pod_spec,
    rule,
    scheduling_on,
    service_account,
    with_node_programs,
    workload,
)

if TYPE_CHECKING:
    from .node import Node

CSI_CALLS = ("stage", "publish", "unpublish", "unstage")
# Or a dead DNS would take up the whole grace period, and the pod could not say what it lacked.
IMPATIENT = {"options": [{"name": "timeout", "value": "1"}]}


@dataclass
class Harm:
    """What a shutdown cost. `Harm()` is none at all."""

    failed_writes: list[str] = field(default_factory=list)
    lost_rows: list[int] = field(default_factory=list)
    """Acknowledged, and not in the database."""
    crash_recovery: bool = False
    failed_lookups: list[str] = field(default_factory=list)
    failed_api_calls: list[str] = field(default_factory=list)
    lease_left_held: bool = False
    missed_csi_calls: list[str] = field(default_factory=list)


@dataclass
class Shop:
    """Answers from the pods' own evidence and from the database. `since` is when the node's shutdown began."""

    node: Node
    database: Postgres

    def harm(self, since: float) -> Harm:
        """Waits for the database, so a cluster of one must be on again."""
        self.database.wait_up()
        acknowledged, log = self._acknowledged(), self.database.log()
        writes = [f"app: {what}" for what in self.story("app", since) if what.startswith("write:")]
        return Harm(
            failed_writes=[*dict.fromkeys(writes), *self._failed(since, "app", "last write")],
            lost_rows=sorted(acknowledged - self.database.rows()),
            crash_recovery="automatic recovery" in log,
            failed_lookups=[
                *self._failed(since, "app", "lookup"),
                *self._failed(since, "shipper", "lookup in hook", "lookup"),
            ],
            failed_api_calls=self._failed(since, "operator", "API call in hook", "release"),
            lease_left_held=bool(self._failed(since, "operator", "release")),
            missed_csi_calls=[call for call in ("unpublish", "unstage") if call not in self.story("csi", since)],
        )

    def story(self, name: str, since: float) -> list[str]:
        """What a workload's pod on the node recorded, up to the next start of one."""
        return list(itertools.takewhile(lambda what: what != "start", _notes(self.node, name, since)))

    def csi_calls(self, node: Node, since: float) -> list[str]:
        """On any node, and across boots."""
        return [what for what in _notes(node, "csi", since) if what in CSI_CALLS]

    def wait_working(self, since: float = 0, timeout: float = 120) -> None:
        """Until an operator has taken the Lease since then, and an app writes, on whichever node."""
        nodes, before = self.node.lab.nodes.values(), len(self._acknowledged())

        def leads() -> bool:
            return any(what.startswith("took the lease") for node in nodes for what in _notes(node, "operator", since))

        wait(lambda: len(self._acknowledged()) > before + 10, timeout, "rows from the app")
        wait(leads, timeout, "holder of the Lease")

    def _failed(self, since: float, name: str, *steps: str) -> list[str]:
        results = dict(what.split(": ", 1) for what in self.story(name, since) if ": " in what)
        return [f"{name}: {step}: {results.get(step, 'never ended')}" for step in steps if results.get(step) != "ok"]

    def _acknowledged(self) -> set[int]:
        files = [file for node in self.node.lab.nodes.values() for file in node.path(EVIDENCE).glob("*.rows")]
        return {int(row) for file in files for row in file.read_text().split("\n")[:-1]}


def deploy(node: Node) -> Shop:
    """After `stock.deploy`. The pods start on this node, and aren't pinned to it. DaemonSets run on every node."""
    lab = node.lab
    (lab.san / ".shop").mkdir(exist_ok=True)
    for program in ("shop.py", "pgwire.py"):
        shutil.copy(GUEST / program, lab.san / ".shop")
    address = {"selector": {"app": "db"}, "ports": [{"port": 5432}]}
    with scheduling_on(node):
        lab.apply(
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "db"}, "spec": address},
            {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "operator"}, "spec": {}},
            *service_account("operator", rule("coordination.k8s.io", "leases", "get update")),
            workload("Deployment", "operator", _pod("operator", hook=True, serviceAccountName="operator")),
            workload("DaemonSet", "shipper", _pod("shipper", hook=True)),
        )
        install_csi(lab)
        shop = Shop(node, postgres(lab, "db"))
        lab.apply(workload("Deployment", "app", _pod("app")))
        shop.wait_working()
        wait(lambda: "start" in _notes(node, "shipper", 0), 60, "start of the shipper")
    return shop


def _pod(program: str, hook: bool = False, **fields: Any) -> Object:
    spec = with_node_programs(pod_spec(prestop=False, dnsConfig=IMPATIENT, **fields))
    python = ["/usr/bin/python3", "-B", "/shop/shop.py"]
    spec["containers"][0]["command"] = [*python, program]
    if hook:
        spec["containers"][0]["lifecycle"] = {"preStop": {"exec": {"command": [*python, f"{program}-hook"]}}}
    return mount_programs(spec, "/shop", f"{SAN}/.shop")


def _notes(node: Node, name: str, since: float) -> list[str]:
    return [what for _, who, what in node.evidence(since) if who.startswith(f"{name}-")]
