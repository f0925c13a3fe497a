"""This module asks what only an administrator may ask of the API. A shutdown can do without it."""

import socket
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from k3s_shutdownd.core.errors import ApiRefusedError
from k3s_shutdownd.core.messages import Budget
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.services import WEBHOOK_KINDS, Webhooks, merged
from k3s_shutdownd.core.workloads import Deployment, Replacements
from k3s_shutdownd.kube.informer import follow, get_if_present, list_of
from k3s_shutdownd.kube.nodes import HAND_OVER_REQUEST, node_from_api
from k3s_shutdownd.kube.objects import (
    budget_from_api,
    claimed_volume,
    deployment_from_api,
    has_no_retry_left,
    replacements_from_api,
    webhooks_from_api,
)
from k3s_shutdownd.kube.pods import controller_of, pod_from_api
from k3s_shutdownd.kube.transport import Transport

_ADMISSION = "/apis/admissionregistration.k8s.io/v1"
_APPS = "/apis/apps/v1"
_LEASES = "/apis/coordination.k8s.io/v1/namespaces"
_LEADERS = ("controller-manager", "scheduler")
_RESOURCES = {
    "CronJob": "cronjobs",
    "DaemonSet": "daemonsets",
    "Deployment": "deployments",
    "Job": "jobs",
    "ReplicaSet": "replicasets",
    "ReplicationController": "replicationcontrollers",
    "StatefulSet": "statefulsets",
}


@dataclass(frozen=True)
class Lease:
    renewed: str
    seconds: float

    def age(self) -> float:
        """The age is right only as far as the node's clock agrees with ours."""
        renewed = datetime.fromisoformat(self.renewed[:19]).replace(tzinfo=timezone.utc)
        return (datetime.now(timezone.utc) - renewed).total_seconds()


class AdminApi:
    def __init__(self, kubeconfig: Path, other_servers: Callable[[], Sequence[str]] = tuple) -> None:
        self._transport = Transport(kubeconfig, other_servers)

    async def nodes(self) -> list[Node]:
        return await list_of(self._transport, "/api/v1/nodes", node_from_api)

    async def node(self, name: str) -> Node | None:
        found = await get_if_present(self._transport, f"/api/v1/nodes/{name}")
        return node_from_api(found) if found else None

    async def webhooks(self) -> Webhooks:
        lists = [await list_of(self._transport, f"{_ADMISSION}/{kind}", webhooks_from_api) for kind in WEBHOOK_KINDS]
        return merged(each for listed in lists for each in listed)

    def follow_webhooks(self, kind: str) -> AsyncIterator[dict[str, Webhooks]]:
        return follow(self._transport, f"{_ADMISSION}/{kind}", webhooks_from_api)

    async def leads_controllers(self) -> bool:
        """Says whether this machine runs the controller manager or the scheduler that is in charge."""
        leases = [
            await get_if_present(self._transport, f"{_LEASES}/kube-system/leases/kube-{name}") for name in _LEADERS
        ]
        holders = [lease["spec"].get("holderIdentity", "") for lease in leases if lease]
        return not holders or socket.gethostname() in (holder.rpartition("_")[0] for holder in holders)

    def follow_requests(self) -> AsyncIterator[dict[str, Node]]:
        return follow(self._transport, "/api/v1/nodes", node_from_api, labelSelector=HAND_OVER_REQUEST.label)

    def follow_orphans(self, label: str) -> AsyncIterator[dict[str, Pod]]:
        return follow(self._transport, "/api/v1/pods", pod_from_api, labelSelector=label)

    async def pods_on(self, node: str) -> list[Pod]:
        return await list_of(self._transport, "/api/v1/pods", pod_from_api, fieldSelector=f"spec.nodeName={node}")

    async def claimed_volume(self, claim: str) -> ClaimedVolume:
        return await claimed_volume(self._transport, claim)

    async def deployments(self, namespace: str) -> list[Deployment]:
        return await list_of(self._transport, f"{_APPS}/namespaces/{namespace}/deployments", deployment_from_api)

    def follow_deployments(self) -> AsyncIterator[dict[str, Deployment]]:
        return follow(self._transport, f"{_APPS}/deployments", deployment_from_api)

    def follow_budgets(self) -> AsyncIterator[dict[str, Budget | None]]:
        return follow(self._transport, "/apis/policy/v1/poddisruptionbudgets", budget_from_api)

    async def deployment_of(self, pod: Pod) -> Deployment | None:
        replica_set = await self._owner(pod.namespace, pod.owner)
        reference = controller_of(replica_set) if replica_set else None
        is_deployment = reference and reference["kind"] == "Deployment"
        found = await self._owner(pod.namespace, reference) if is_deployment else None
        return deployment_from_api(found) if found else None

    async def replacements(self, pod: Pod) -> Replacements:
        if (controller := await self._owner(pod.namespace, pod.owner)) is None:
            return Replacements(wanted=0 if pod.controller in (None, *_RESOURCES) else 1)
        labels = controller["spec"].get("selector", {}).get("matchLabels", {})
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        pods = await list_of(self._transport, f"/api/v1/namespaces/{pod.namespace}/pods", dict, labelSelector=selector)
        return replacements_from_api(pod, controller, pods, datetime.now(timezone.utc))

    async def is_last_try(self, pod: Pod) -> bool:
        job = await self._owner(pod.namespace, pod.owner)
        return job is not None and has_no_retry_left(job)

    async def patch_pod(self, pod: Pod, patch: Json) -> None:
        await self._transport.request("PATCH", f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}", patch)

    async def lease(self, node: str) -> Lease | None:
        found = await get_if_present(self._transport, f"{_LEASES}/kube-node-lease/leases/{node}")
        spec = found["spec"] if found else {}
        return Lease(spec["renewTime"], spec.get("leaseDurationSeconds", 40)) if "renewTime" in spec else None

    async def delete_node(self, node: Node) -> None:
        try:
            await self._transport.request("DELETE", f"/api/v1/nodes/{node.name}", {"preconditions": {"uid": node.uid}})
        except ApiRefusedError as error:
            if error.status != 404:
                raise

    async def broken_owner_chains(self, node: str) -> dict[str, str]:
        """Returns, for each pod of the node that has one, the first owner in its chain that no longer exists."""
        pods = await self._transport.request("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={node}")
        seen: dict[str, Json | None] = {}
        broken = {}
        for pod in pods["items"]:
            namespace, thing, chain = pod["metadata"]["namespace"], pod, set()
            while (owner := controller_of(thing)) and owner["kind"] in _RESOURCES and owner["uid"] not in chain:
                chain.add(owner["uid"])
                uid = owner["uid"]
                thing = seen[uid] = seen[uid] if uid in seen else await self._owner(namespace, owner)
                if thing is None:
                    broken[f"{namespace}/{pod['metadata']['name']}"] = f"{owner['kind']} {owner['name']}"
                    break
        return broken

    async def close(self) -> None:
        await self._transport.close()

    async def _owner(self, namespace: str, reference: Json | None) -> Json | None:
        """Returns None if it is gone, or of a kind that we don't know."""
        if reference is None or reference["kind"] not in _RESOURCES:
            return None
        group = f"/apis/{reference['apiVersion']}" if "/" in reference["apiVersion"] else "/api/v1"
        found = await get_if_present(
            self._transport, f"{group}/namespaces/{namespace}/{_RESOURCES[reference['kind']]}/{reference['name']}"
        )
        return found if found and found["metadata"]["uid"] == reference["uid"] else None
