"""What only an administrator may ask of the API. A shutdown can do without it."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from k3s_shutdownd.kube.listing import follow, list_of
from k3s_shutdownd.kube.transport import Transport
from k3s_shutdownd.model.errors import ApiRefusedError
from k3s_shutdownd.model.nodes import Node, node_from_api
from k3s_shutdownd.model.pod_objects import controller_of
from k3s_shutdownd.model.pods import Json
from k3s_shutdownd.model.webhooks import WEBHOOK_KINDS, Webhooks, merged, webhooks_from_api

_ADMISSION = "/apis/admissionregistration.k8s.io/v1"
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
        """Right only as far as the node's clock agrees with ours."""
        renewed = datetime.fromisoformat(self.renewed[:19]).replace(tzinfo=timezone.utc)
        return (datetime.now(timezone.utc) - renewed).total_seconds()


class AdminApi:
    def __init__(self, kubeconfig: Path, other_servers: Callable[[], Sequence[str]] = tuple) -> None:
        self._transport = Transport(kubeconfig, other_servers)

    async def nodes(self) -> list[Node]:
        return await list_of(self._transport, "/api/v1/nodes", node_from_api)

    async def node(self, name: str) -> Node | None:
        found = await self._get(f"/api/v1/nodes/{name}")
        return node_from_api(found) if found else None

    async def webhooks(self) -> Webhooks:
        lists = [await list_of(self._transport, f"{_ADMISSION}/{kind}", webhooks_from_api) for kind in WEBHOOK_KINDS]
        return merged(each for listed in lists for each in listed)

    def follow_webhooks(self, kind: str) -> AsyncIterator[dict[str, Webhooks]]:
        return follow(self._transport, f"{_ADMISSION}/{kind}", webhooks_from_api)

    async def lease(self, node: str) -> Lease | None:
        found = await self._get(f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}")
        spec = found["spec"] if found else {}
        return Lease(spec["renewTime"], spec.get("leaseDurationSeconds", 40)) if "renewTime" in spec else None

    async def delete_node(self, node: Node) -> None:
        try:
            await self._transport.request("DELETE", f"/api/v1/nodes/{node.name}", {"preconditions": {"uid": node.uid}})
        except ApiRefusedError as error:
            if error.status != 404:
                raise

    async def broken_owner_chains(self, node: str) -> dict[str, str]:
        """For each pod of the node that has one, the first owner in its chain that no longer exists."""
        pods = await self._transport.request("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={node}")
        seen: dict[str, Json | None] = {}
        broken = {}
        for pod in pods["items"]:
            namespace, thing, chain = pod["metadata"]["namespace"], pod, set()
            while (owner := controller_of(thing)) and owner["kind"] in _RESOURCES and owner["uid"] not in chain:
                chain.add(owner["uid"])
                group = f"/apis/{owner['apiVersion']}" if "/" in owner["apiVersion"] else "/api/v1"
                path = f"{group}/namespaces/{namespace}/{_RESOURCES[owner['kind']]}/{owner['name']}"
                thing = seen[path] = seen[path] if path in seen else await self._get(path)
                if thing is None or thing["metadata"]["uid"] != owner["uid"]:
                    broken[f"{namespace}/{pod['metadata']['name']}"] = f"{owner['kind']} {owner['name']}"
                    break
        return broken

    async def close(self) -> None:
        await self._transport.close()

    async def _get(self, path: str) -> Json | None:
        try:
            return await self._transport.request("GET", path)
        except ApiRefusedError as error:
            if error.status == 404:
                return None
            raise
