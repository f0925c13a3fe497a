"""Opening this node for a process that comes, does one thing and goes."""

import contextlib
from collections.abc import AsyncIterator

from k3s_shutdownd.host.waiting import within
from k3s_shutdownd.k3s import find_k3s
from k3s_shutdownd.shutdown.cache import Cache
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.pods.inventory import Inventory, take_inventory
from k3s_shutdownd.store.paths import Paths

_API_TIMEOUT = 4.0


@contextlib.asynccontextmanager
async def this_node(paths: Paths) -> AsyncIterator[tuple[Machine, Cache]]:
    machine = Machine.of(await find_k3s(), paths)
    cache = Cache(machine.api, machine.paths)
    try:
        yield machine, cache
    finally:
        cache.stop()
        await machine.close()


async def inventory_of(machine: Machine, cache: Cache) -> Inventory:
    """Goes by the last known pods if the API doesn't answer soon. `cache.pods.fresh` tells which it was."""
    if machine.installation.node_name:
        cache.pods.restart()
        await within(_API_TIMEOUT, cache.pods.until(lambda: cache.pods.fresh))
    return await take_inventory(machine, cache.pods.items.values())
