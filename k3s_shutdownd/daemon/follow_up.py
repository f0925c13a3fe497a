"""What is left to see to once the node is back in service."""

import asyncio
import contextlib

from k3s_shutdownd.host.journal import log
from k3s_shutdownd.host.waiting import all_of, first_of
from k3s_shutdownd.model.errors import ApiError
from k3s_shutdownd.shutdown.cache import Cache
from k3s_shutdownd.shutdown.machine import Machine

_FOLLOW_UP = 120.0
_TAINT_PATIENCE = 2.0


async def follow_up_on_returns(machine: Machine, cache: Cache) -> None:
    def is_marked() -> bool:
        return bool(cache.node and cache.node.marks)

    while True:
        await cache.nodes.until(is_marked)
        await cache.nodes.until(lambda: not is_marked())
        work = all_of(_see_taints_lifted(machine, cache), _remove_refused_pods(machine, cache))
        await first_of(work, cache.nodes.until(is_marked), timeout=_FOLLOW_UP)


async def _see_taints_lifted(machine: Machine, cache: Cache) -> None:
    """If a webhook that is still starting refuses the control plane's one try, the next comes with the next change."""
    while True:
        await asyncio.sleep(_TAINT_PATIENCE)
        if not (cache.node and cache.node.has_outdated_taints):
            return
        with contextlib.suppress(ApiError):
            await machine.api.touch_node()


async def _remove_refused_pods(machine: Machine, cache: Cache) -> None:
    """kubelet fails a pod whose device's plugin is late at boot, and its ReplicaSet leaves the object standing."""
    while True:
        changed = cache.pods.changed()
        for pod in list(cache.pods.items.values()):
            if pod.was_refused and pod.uses_devices and pod.controller == "ReplicaSet" and not pod.terminating:
                with contextlib.suppress(ApiError):
                    await machine.api.delete(pod, 0)
                    log.info(f"Deleted {pod}, which kubelet had refused at boot", pod=pod.name, namespace=pod.namespace)
        await changed.wait()
