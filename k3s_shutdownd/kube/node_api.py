"""Every node may ask this of the API: with kubelet's identity to act, and with k3s's others to look around."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from pathlib import Path

from k3s_shutdownd.core.errors import ApiRefusedError, ApiUnavailableError, PodChangedError
from k3s_shutdownd.core.installation import Installation
from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.placement import ClaimedVolume
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.schema import Json
from k3s_shutdownd.core.services import API_SERVICE, SERVICE_LABEL, Service, Slice, with_endpoints
from k3s_shutdownd.host.waiting import in_thread
from k3s_shutdownd.kube.informer import follow, list_of
from k3s_shutdownd.kube.nodes import CLUSTER_SHUTDOWN, REBOOT_LOCK_LABEL, node_from_api
from k3s_shutdownd.kube.objects import claimed_volume, service_from_api, slice_from_api
from k3s_shutdownd.kube.pods import pod_from_api
from k3s_shutdownd.kube.transport import Transport

# The server says so if the name now belongs to another pod: in a deletion, a patch, and on another node.
_SUCCESSOR = re.compile(r"UID in (the )?precondition|metadata\.uid|with spec\.nodeName set to itself")
_REASON = "NodeShutdown"
_MESSAGE = "k3s-shutdownd is draining the node"

_DISCOVERY = "/apis/discovery.k8s.io/v1"
_NAMESPACES_AT_ONCE = 4
"""A connection for every namespace would cost more in handshakes than it saves."""


class NodeApi:
    def __init__(self, installation: Installation, servers_on_file: Callable[[], Sequence[str]] = tuple) -> None:
        self._servers_on_file = servers_on_file
        self._name = installation.node_name or ""
        self._node_path = f"/api/v1/nodes/{self._name}"
        self._transport = Transport(installation.node_kubeconfig, self.other_servers)
        self.servers: list[str] = []
        """This lists every API server of the cluster, as last heard. On a server, this one is among them."""

    @property
    def heard_at(self) -> float:
        return self._transport.heard_at

    @property
    def wall_clock(self) -> float:
        date = self._transport.date
        return parsedate_to_datetime(date).timestamp() if date else time.time()

    async def node(self) -> Node:
        return node_from_api(await self._transport.request("GET", self._node_path))

    async def patch_node(self, patch: Json) -> None:
        await self._transport.request("PATCH", self._node_path, patch)

    async def set_not_ready(self) -> None:
        condition = {**_condition("Ready", "False", _REASON), "lastHeartbeatTime": _timestamp()}
        await self._transport.request("PATCH", f"{self._node_path}/status", {"status": {"conditions": [condition]}})

    async def touch_node(self) -> None:
        """Makes a change of no meaning, which makes the controllers look at the node again."""
        condition = {"type": "Ready", "lastHeartbeatTime": _timestamp()}
        await self._transport.request("PATCH", f"{self._node_path}/status", {"status": {"conditions": [condition]}})

    def follow_node(self) -> AsyncIterator[dict[str, Node]]:
        return follow(self._transport, "/api/v1/nodes", node_from_api, fieldSelector=f"metadata.name={self._name}")

    async def pods(self) -> list[Pod]:
        return await list_of(self._transport, "/api/v1/pods", pod_from_api, fieldSelector=f"spec.nodeName={self._name}")

    def follow_pods(self) -> AsyncIterator[dict[str, Pod]]:
        return follow(self._transport, "/api/v1/pods", pod_from_api, fieldSelector=f"spec.nodeName={self._name}")

    async def claimed_volume(self, claim: str) -> ClaimedVolume:
        return await claimed_volume(self._transport, claim)

    async def renew_lease(self) -> None:
        path = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{self._name}"
        await self._transport.request("PATCH", path, {"spec": {"renewTime": _timestamp().replace("Z", ".000000Z")}})

    async def evict(self, pod: Pod, grace: int, *, dry_run: bool = False, version: str = "") -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": pod.namespace, "name": pod.name},
            "deleteOptions": _delete_options(pod, grace, version),
        }
        await self._change(pod, "POST", "/eviction?dryRun=All" if dry_run else "/eviction", eviction)

    async def delete(self, pod: Pod, grace: int) -> None:
        await self._change(pod, "DELETE", "", _delete_options(pod, grace))

    async def mark_disrupted(self, pod: Pod) -> None:
        # With any other reason, the control plane takes the condition back after two minutes.
        await self._patch_status(pod, {"conditions": [_condition("DisruptionTarget", "True", "TerminationByKubelet")]})

    async def mark_unready(self, pod: Pod) -> None:
        await self._patch_status(pod, {"conditions": [_condition("Ready", "False", _REASON)]})

    async def mark_failed(self, pod: Pod) -> None:
        await self._patch_status(pod, {"phase": "Failed", "reason": _REASON, "message": _MESSAGE})

    async def post_event(self, reason: str, message: str, *, warning: bool = False) -> None:
        event = {
            "metadata": {"generateName": f"{self._name}."},
            # kubelet gives the name as the uid too, and `kubectl describe node` looks for that.
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": self._name},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1000],
            "source": {"component": "k3s-shutdownd", "host": self._name},
            "firstTimestamp": _timestamp(),
            "lastTimestamp": _timestamp(),
            "count": 1,
        }
        await self._transport.request("POST", "/api/v1/namespaces/default/events", event)

    async def close(self) -> None:
        await self._transport.close()

    def other_servers(self) -> list[str]:
        return list(dict.fromkeys([*self._servers_on_file(), *self.servers]))

    async def _patch_status(self, pod: Pod, status: Json) -> None:
        await self._change(pod, "PATCH", "/status", {"metadata": {"uid": pod.object_uid}, "status": status})

    async def _change(self, pod: Pod, method: str, subresource: str, body: Json) -> None:
        """A pod that is gone, or whose name a successor has taken, needs nothing more from us."""
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}{subresource}"
        try:
            await self._transport.request(method, path, body)
        except ApiRefusedError as error:
            if (error.status == 404 and "webhook" not in str(error)) or _SUCCESSOR.search(str(error)):
                return
            if "ResourceVersion in the precondition" in str(error) and "resourceVersion" in str(body):
                raise PodChangedError(str(error)) from error
            if error.status == 409 and "webhook" not in str(error):  # This happens when evictions compete for one PDB.
                raise ApiUnavailableError(str(error)) from error
            raise


def _delete_options(pod: Pod, grace: int, version: str = "") -> Json:
    preconditions = {"uid": pod.object_uid, **({"resourceVersion": version} if version else {})}
    return {"gracePeriodSeconds": grace, "preconditions": preconditions}


def _condition(kind: str, status: str, reason: str) -> Json:
    return {"type": kind, "status": status, "reason": reason, "message": _MESSAGE, "lastTransitionTime": _timestamp()}


def _timestamp() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


class ProxyApi:
    def __init__(self, kubeconfig: Path, other_servers: Callable[[], Sequence[str]]) -> None:
        self._transport = Transport(kubeconfig, other_servers)
        # k3s gives every node this identity for its network policies, which is why it may read all pods.
        self._controller_kubeconfig = kubeconfig.with_name("k3scontroller.kubeconfig")
        self._as_controller = Transport(self._controller_kubeconfig, other_servers)

    async def nodes(self) -> list[Node]:
        return await list_of(self._transport, "/api/v1/nodes", node_from_api)

    async def api_servers(self, known: Sequence[str]) -> list[str]:
        """k3s lists them for an agent's load balancer, but a server has no such file."""
        path = f"{_DISCOVERY}/namespaces/default/endpointslices"
        slices = await list_of(self._transport, path, slice_from_api, labelSelector=f"{SERVICE_LABEL}=kubernetes")
        addresses = sorted(address for part in slices for each in part.endpoints for address in each.addresses)
        listed = [f"https://[{ip}]:{port}" if ":" in ip else f"https://{ip}:{port}" for ip, port in addresses]
        # While our own server is down the list lacks it, and the one that answered would pass for ours.
        is_whole = bool(listed) and self._transport.uses_own_server
        return listed if is_whole else list(dict.fromkeys([*listed, *known]))

    async def services(self, pods: Sequence[Pod]) -> list[Service]:
        """Returns the Services that select one of the pods, and the API's own."""
        limit = asyncio.Semaphore(_NAMESPACES_AT_ONCE)

        async def of(namespace: str) -> list[Service]:
            async with limit:
                return await self._services(namespace, [pod for pod in pods if pod.namespace == namespace])

        namespaces = sorted({"default", *(pod.namespace for pod in pods)})
        return [service for found in await asyncio.gather(*map(of, namespaces)) for service in found]

    async def slices(self, services: Sequence[Service]) -> list[Slice]:
        """Returns the slices of these Services, and of their namesakes in other namespaces."""
        return await list_of(self._transport, f"{_DISCOVERY}/endpointslices", slice_from_api, **_slices_of(services))

    async def pods_in(self, namespace: str) -> list[Pod]:
        if not await in_thread(self._controller_kubeconfig.exists):
            raise ApiRefusedError(403, f"there is no {self._controller_kubeconfig}")
        return await list_of(self._as_controller, f"/api/v1/namespaces/{namespace}/pods", pod_from_api)

    def follow_reboot_lock(self) -> AsyncIterator[dict[str, Node]]:
        return follow(self._transport, "/api/v1/nodes", node_from_api, labelSelector=REBOOT_LOCK_LABEL)

    def follow_nodes(self) -> AsyncIterator[dict[str, Node]]:
        return follow(self._transport, "/api/v1/nodes", node_from_api)

    def follow_cluster_shutdown(self) -> AsyncIterator[dict[str, Node]]:
        return follow(self._transport, "/api/v1/nodes", node_from_api, labelSelector=CLUSTER_SHUTDOWN.label)

    def follow_slices(self, services: Sequence[Service]) -> AsyncIterator[dict[str, Slice]]:
        """Follows the slices of these Services, and of their namesakes in other namespaces."""
        return follow(self._transport, f"{_DISCOVERY}/endpointslices", slice_from_api, **_slices_of(services))

    async def close(self) -> None:
        await self._transport.close()
        await self._as_controller.close()

    async def _services(self, namespace: str, pods: Sequence[Pod]) -> list[Service]:
        listed = await list_of(self._transport, f"/api/v1/namespaces/{namespace}/services", service_from_api)
        services = [each for each in listed if str(each) == API_SERVICE or any(map(each.selects, pods))]
        if not services:
            return []
        path = f"{_DISCOVERY}/namespaces/{namespace}/endpointslices"
        return with_endpoints(services, await list_of(self._transport, path, slice_from_api, **_slices_of(services)))


def _slices_of(services: Sequence[Service]) -> dict[str, str]:
    return {"labelSelector": f"{SERVICE_LABEL} in ({','.join(sorted({each.name for each in services}))})"}
