"""One live view follows the API: this node and its pods at all times, and the rest of the cluster while it matters."""

import functools
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.core.services import Service, Slice
from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.waiting import first_of
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.node.interfaces import Api, Proxy
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import load_last_known


class LiveView:
    """Each part keeps the API's last word when that goes."""

    def __init__(self, name: str | None, api: Api, proxy: Proxy | None, paths: Paths) -> None:
        pods, api.servers = load_last_known(paths)
        self.pods = Informer[Pod](api.follow_pods, {pod.object_uid or "": pod for pod in pods})
        self.own_node = Informer[Node](api.follow_node, {})
        self.nodes = Informer[Node](self._follow_nodes, {})
        self.slices = Informer[Slice](self._follow_slices, {})
        self._name, self._proxy = name, proxy
        self._services: Sequence[Service] = ()

    @property
    def has_joined(self) -> bool:
        """Before k3s has joined a cluster, there is nothing to follow."""
        return self._name is not None

    @property
    def node(self) -> Node | None:
        return next(iter(self.own_node.items.values()), None)

    @property
    def other_nodes(self) -> list[Node] | None:
        """Returns None until they have been listed."""
        nodes = self.nodes.items.values()
        return [node for node in nodes if node.name != self._name] if nodes else None

    def latest(self, pod: Pod) -> Pod | None:
        return self.pods.items.get(pod.object_uid or "")

    def shows_deletion(self, pod: Pod) -> bool:
        """kubelet hears from the API the way we do, so it knows as well."""
        latest = self.latest(pod)
        return pod.object_uid is not None and not pod.static and (latest is None or latest.terminating)

    async def until(self, condition: Callable[[], object], *, of_pods: bool = True) -> None:
        """The condition is looked at again at every change, or without `of_pods` at every other than the pods'."""
        informers = [each for each in self._informers if of_pods or each is not self.pods]
        while not condition():
            await first_of(*(informer.changed().wait() for informer in informers))

    async def until_fresh(self) -> None:
        await self.until(lambda: all(each.fresh for each in self._informers if each.is_running))

    def follow_this_node(self) -> None:
        self.pods.restart()
        self.own_node.restart()

    def follow_cluster(self, services: Sequence[Service] = ()) -> None:
        """Follows every node, and the endpoints of these Services. What was known of them before may be out of date."""
        self.leave_cluster()
        self._services = services
        if self._proxy:
            self.nodes.restart()
            if any(service.selector for service in services):
                self.slices.restart()

    def list_again(self) -> None:
        """Use it after an outage, when the watches would go on backing off for a while."""
        for informer in self._informers:
            if informer.is_running:
                informer.restart()

    def leave_cluster(self) -> None:
        self.nodes.forget()
        self.slices.forget()

    def stop(self) -> None:
        for informer in self._informers:
            informer.stop()

    @property
    def _informers(self) -> list[Informer[Any]]:
        return [self.pods, self.own_node, self.nodes, self.slices]

    def _follow_nodes(self) -> AsyncIterator[dict[str, Node]]:
        assert self._proxy
        return self._proxy.follow_nodes()

    def _follow_slices(self) -> AsyncIterator[dict[str, Slice]]:
        assert self._proxy
        return self._proxy.follow_slices(self._services)


def complain_once(nodes: Iterable[Node]) -> None:
    """The daemon sees a malformed annotation again at every change of that Node, and one warning is enough."""
    for complaint in filter(None, (node.complaint for node in nodes)):
        _warn_once(complaint)


@functools.lru_cache(maxsize=1024)
def _warn_once(complaint: str) -> None:
    log.warning(complaint[0].upper() + complaint[1:])
