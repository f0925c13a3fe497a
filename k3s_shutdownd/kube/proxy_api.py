"""What kube-proxy's identity, which every node has, may read of the cluster."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.services import API_SERVICE, SERVICE_LABEL, Service, Slice, with_endpoints
from k3s_shutdownd.kube.informer import follow, list_of
from k3s_shutdownd.kube.nodes import CLUSTER_SHUTDOWN, node_from_api
from k3s_shutdownd.kube.objects import service_from_api, slice_from_api
from k3s_shutdownd.kube.transport import Transport

_DISCOVERY = "/apis/discovery.k8s.io/v1"
_AT_ONCE = 4
"""A connection for every namespace would cost more in handshakes than it saves."""


class ProxyApi:
    def __init__(self, kubeconfig: Path, other_servers: Callable[[], Sequence[str]]) -> None:
        self._transport = Transport(kubeconfig, other_servers)

    async def nodes(self) -> list[Node]:
        return await list_of(self._transport, "/api/v1/nodes", node_from_api)

    async def services(self, pods: Sequence[Pod]) -> list[Service]:
        """Those that select one of the pods, and the API's own."""
        limit = asyncio.Semaphore(_AT_ONCE)

        async def of(namespace: str) -> list[Service]:
            async with limit:
                return await self._services(namespace, [pod for pod in pods if pod.namespace == namespace])

        namespaces = sorted({"default", *(pod.namespace for pod in pods)})
        return [service for found in await asyncio.gather(*map(of, namespaces)) for service in found]

    def follow_nodes(self) -> AsyncIterator[dict[str, Node]]:
        return follow(self._transport, "/api/v1/nodes", node_from_api)

    def follow_cluster_shutdown(self) -> AsyncIterator[dict[str, Node]]:
        return follow(self._transport, "/api/v1/nodes", node_from_api, labelSelector=CLUSTER_SHUTDOWN.label)

    def follow_slices(self, services: Sequence[Service]) -> AsyncIterator[dict[str, Slice]]:
        """Also those of their namesakes in other namespaces."""
        return follow(self._transport, f"{_DISCOVERY}/endpointslices", slice_from_api, **_slices_of(services))

    async def close(self) -> None:
        await self._transport.close()

    async def _services(self, namespace: str, pods: Sequence[Pod]) -> list[Service]:
        listed = await list_of(self._transport, f"/api/v1/namespaces/{namespace}/services", service_from_api)
        services = [each for each in listed if str(each) == API_SERVICE or any(map(each.selects, pods))]
        if not services:
            return []
        path = f"{_DISCOVERY}/namespaces/{namespace}/endpointslices"
        return with_endpoints(services, await list_of(self._transport, path, slice_from_api, **_slices_of(services)))


def _slices_of(services: Sequence[Service]) -> dict[str, str]:
    return {"labelSelector": f"{SERVICE_LABEL} in ({','.join(sorted({each.name for each in services}))})"}
