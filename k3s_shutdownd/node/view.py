"""What the API says of this node and its pods, or last said."""

from k3s_shutdownd.core.nodes import Node
from k3s_shutdownd.core.pods import Pod
from k3s_shutdownd.kube.informer import Informer
from k3s_shutdownd.node.interfaces import Api
from k3s_shutdownd.store.paths import Paths
from k3s_shutdownd.store.run_files import load_last_known


class LiveView:
    def __init__(self, api: Api, paths: Paths) -> None:
        pods, api.servers = load_last_known(paths)
        self.pods = Informer[Pod](api.follow_pods, {pod.object_uid or "": pod for pod in pods})
        self.nodes = Informer[Node](api.follow_node, {})

    @property
    def node(self) -> Node | None:
        return next(iter(self.nodes.items.values()), None)

    def latest(self, pod: Pod) -> Pod | None:
        return self.pods.items.get(pod.object_uid or "")

    def shows_deletion(self, pod: Pod) -> bool:
        """kubelet hears from the API the way we do, so it knows as well."""
        latest = self.latest(pod)
        return pod.object_uid is not None and not pod.static and (latest is None or latest.terminating)

    async def until_fresh(self) -> None:
        await self.nodes.until(lambda: self.nodes.fresh)
        await self.pods.until(lambda: self.pods.fresh)

    def restart(self) -> None:
        self.pods.restart()
        self.nodes.restart()

    def stop(self) -> None:
        self.pods.stop()
        self.nodes.stop()
