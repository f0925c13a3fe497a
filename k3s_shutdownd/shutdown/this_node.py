"""Opening this node for a process that comes, does one thing and goes."""

import contextlib
from collections.abc import AsyncIterator

from k3s_shutdownd.config.files import load_config
from k3s_shutdownd.host.waiting import in_thread, within
from k3s_shutdownd.k3s import find_k3s, locate_k3s
from k3s_shutdownd.model.config import Config
from k3s_shutdownd.model.errors import K3sNotFoundError
from k3s_shutdownd.model.installation import Installation
from k3s_shutdownd.shutdown.cache import Cache
from k3s_shutdownd.shutdown.machine import Machine
from k3s_shutdownd.shutdown.pods.inventory import Inventory, take_inventory
from k3s_shutdownd.store.last_seen import load_last_seen, save_last_seen
from k3s_shutdownd.store.paths import Paths

_API_TIMEOUT = 4.0


async def find_installation(paths: Paths, config: Config | None = None) -> Installation:
    config = config or (await in_thread(lambda: load_config(paths))).config
    seen = await locate_k3s(config.k3s, load_last_seen(paths))
    if seen.unit:
        save_last_seen(paths, seen)
    found = await find_k3s(config.k3s.filled_from(seen))
    if config.k3s_unit not in (None, found.unit):
        raise K3sNotFoundError(f"k3sUnit names {config.k3s_unit}, which systemd doesn't have")
    return found


@contextlib.asynccontextmanager
async def this_node(paths: Paths) -> AsyncIterator[tuple[Machine, Cache]]:
    machine = Machine.of(await find_installation(paths), paths)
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
