"""The controllers around a simulated node: endpoints, and replacements that start on the spare node."""

import asyncio
import math
from dataclasses import replace

from k3s_shutdownd.model.nodes import node_from_api
from k3s_shutdownd.model.orphans import Replacements, Rollout
from k3s_shutdownd.model.pods import TEMPLATE_HASH_LABEL
from k3s_shutdownd.model.services import Endpoint, Service


def merge(values, changes):
    return {key: value for key, value in {**values, **changes}.items() if value is not None}


class ControlPlane:
    def __init__(self, sim):
        self.replacement_takes = 3.0
        self.obstacle = None
        """What keeps every replacement from starting."""
        self.rollout = Rollout(is_deployment=True, allows_surge=True)
        self.is_led_here = False
        self.last_tries = set()
        self._sim, self._elsewhere = sim, []
        self._metadata = {"name": "edge", "uid": "", "resourceVersion": "", "labels": {}, "annotations": {}}

    def add_app(self, name, replicas=1, controller="ReplicaSet", elsewhere=0, service=None, **options):
        """Behind a Service. Its pods are `name`, `name2` and so on."""
        labels = {"app": name, **options.pop("labels", {})}
        labels |= {TEMPLATE_HASH_LABEL: "hash"} if controller == "ReplicaSet" else {}
        for suffix in ["", *range(2, replicas + 1)]:
            self._sim.add_pod(f"{name}{suffix}", controller, labels=labels, workload_name=name, **options)
        self._sim.services.append(Service("default", name, {"app": name}, **service or {}))
        self._elsewhere += [
            replace(self._sim.objects[name], object_uid=f"twin {n}", node="spare") for n in range(elsewhere)
        ]

    def services(self):
        pods = [pod for pod in (*self._sim.objects.values(), *self._elsewhere) if not pod.terminating]
        return [
            replace(
                each,
                endpoints=[
                    *each.endpoints,
                    *(Endpoint(p.object_uid, p.node, p.ready) for p in pods if each.selects(p)),
                ],
            )
            for each in self._sim.services
        ]

    def replace(self, pod):
        def become_ready():
            self._elsewhere.append(
                replace(pod, object_uid=f"after {pod.uid}", node="spare", ready=True, terminating=False)
            )
            self._sim.note("replaced", pod.uid)
            self._sim.update_node()

        if pod.workload_name and not self.obstacle and self.replacement_takes < math.inf:
            asyncio.get_running_loop().call_later(self.replacement_takes, become_ready)

    def replacements(self, pod):
        return Replacements(sum(each.workload == pod.workload for each in self._elsewhere), 0, self.obstacle)

    def patch_pod(self, pod, patch):
        before = self._sim.objects[pod.uid]
        self._sim.update_pod(pod.uid, labels=merge(before.labels, patch["metadata"]["labels"]))
        if self._sim.objects[pod.uid].is_orphan != before.is_orphan:
            self._sim.note("given back" if before.is_orphan else "orphaned", pod.uid)
            if not before.is_orphan:
                self.replace(before)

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
        self._sim.update_node(
            cordoned=cordoned, excluded=read.excluded, marks=read.marks, request=read.request, departure=read.departure
        )
