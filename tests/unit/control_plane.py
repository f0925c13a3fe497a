"""The controllers around a simulated node: endpoints, and replacements that start on the spare node."""

import asyncio
import math
from dataclasses import replace

from k3s_shutdownd.core.errors import DisruptionBudgetError
from k3s_shutdownd.core.messages import Rollout
from k3s_shutdownd.core.pods import REPLACED_BY_ANNOTATION, TEMPLATE_HASH_LABEL
from k3s_shutdownd.core.services import Endpoint, Service
from k3s_shutdownd.core.workloads import Deployment, Replacements
from k3s_shutdownd.kube.nodes import node_from_api


def merge(values, changes):
    return {key: value for key, value in {**values, **changes}.items() if value is not None}


def endpoint_of(pod):
    return Endpoint(
        pod.object_uid, pod.node, pod.ready, frozenset({(pod.address, 80)} if pod.address else ()), pod.name
    )


class ControlPlane:
    def __init__(self, sim):
        self.replacement_takes = 3.0
        self.obstacle = None
        """What keeps every replacement from starting."""
        self.listens_after = 0.0
        """How long after it is ready a replacement accepts connections."""
        self.deployments, self.replicas, self._listens_at = {}, {}, {}
        self.is_up, self.is_led_here = True, False
        self.last_tries = set()
        self._sim, self._elsewhere = sim, []
        self._metadata = {"name": "edge", "uid": "", "resourceVersion": "", "labels": {}, "annotations": {}}

    def add_app(self, name, replicas=1, controller="ReplicaSet", elsewhere=0, service=(), surge=True, **options):
        """Behind a Service, unless `service` is None. Its pods are `name`, `name2` and so on."""
        labels = {"app": name, **options.pop("labels", {})}
        labels |= {TEMPLATE_HASH_LABEL: "hash"} if controller == "ReplicaSet" else {}
        if controller == "ReplicaSet":
            rollout = Rollout(surge, has_several_replicas=replicas + elsewhere > 1)
            self.deployments[f"default/{name}"] = Deployment("default", name, name, rollout)
        self.replicas[f"default/{name}"] = replicas + elsewhere
        options = {"owner": {"uid": f"owner of {name}"}, "address": "192.0.2.10", **options}
        for suffix in ["", *range(2, replicas + 1)]:
            self._sim.add_pod(f"{name}{suffix}", controller, labels=labels, workload_name=name, **options)
        if service is not None:
            self._sim.services.append(Service("default", name, {"app": name}, **dict(service)))
        self._elsewhere += [
            replace(self._sim.objects[name], object_uid=f"twin {n}", node="spare") for n in range(elsewhere)
        ]

    @property
    def rollouts(self):
        return {name: each.rollout for name, each in self.deployments.items()}

    @property
    def pods(self):
        return list(self._sim.objects.values())

    def ask_budget(self, pod):
        if self._sim.elapsed < self._sim.budgets.get(pod.uid, 0):
            raise DisruptionBudgetError("the budget forbids it", permanent=False)

    def budgets(self):
        return []

    def accepts(self, address):
        return asyncio.get_running_loop().time() >= self._listens_at.get(address, 0)

    def services(self):
        pods = [pod for pod in (*self._sim.objects.values(), *self._elsewhere) if not pod.terminating]
        return [
            replace(
                each,
                endpoints=[
                    *each.endpoints,
                    *(endpoint_of(p) for p in pods if each.selects(p)),
                ],
            )
            for each in self._sim.services
        ]

    def replace(self, pod):
        def become_ready():
            address = f"203.0.113.{len(self._elsewhere)}"
            self._listens_at[address] = asyncio.get_running_loop().time() + self.listens_after
            self._elsewhere.append(
                replace(
                    pod, object_uid=f"after {pod.uid}", node="spare", address=address, ready=True, terminating=False
                )
            )
            self._sim.note("replaced", pod.uid)
            self._sim.update_node()

        is_wanted = pod.workload_name and self.replicas.get(pod.workload, 1)
        if is_wanted:
            self._sim.note("replacement started", pod.uid)
        if is_wanted and not self.obstacle and self.replacement_takes < math.inf:
            asyncio.get_running_loop().call_later(self.replacement_takes, become_ready)

    def replacements(self, pod):
        ready = sum(each.workload == pod.workload for each in self._elsewhere)
        return Replacements(ready, 0, self.obstacle, self.replicas.get(pod.workload, 1))

    def patch_pod(self, pod, patch):
        before = self._sim.objects[pod.uid]
        replaced_by = int(patch["metadata"]["annotations"][REPLACED_BY_ANNOTATION] or 1)
        self._sim.update_pod(pod.uid, labels=merge(before.labels, patch["metadata"]["labels"]), replaced_by=replaced_by)
        if self._sim.objects[pod.uid].is_orphan != before.is_orphan:
            self._sim.note("given back" if before.is_orphan else "orphaned", pod.uid)
            if not before.is_orphan:
                self.replace(before)
            elif not self.replicas.get(pod.workload, 1):
                self._sim.delete(pod.uid, pod.grace)

    def patch_node(self, patch):
        before = self._sim.object
        for key in ("labels", "annotations"):
            self._metadata[key] = merge(self._metadata[key], patch["metadata"].get(key, {}))
        read = node_from_api({"metadata": self._metadata})
        if read.excluded and not before.excluded:
            self._sim.note("excluded")
        cordoned = bool(patch.get("spec", {}).get("unschedulable", before.cordoned))
        if cordoned and not before.cordoned:
            self._sim.note("cordoned")
        messages = ("excluded", "cordon_record", "request", "cluster_shutdown", "offer", "reboot", "daemon_status")
        self._sim.update_node(cordoned=cordoned, **{name: getattr(read, name) for name in messages})
