"""Opening this node for a process that comes, does one thing and goes."""

import contextlib
from collections.abc import AsyncIterator

from k3s_shutdownd.host.waiting import within
from k3s_shutdownd.shutdown.machine import Machine, find_k3s
from k3s_shutdownd.shutdown.mirror import Mirror
from k3s_shutdownd.shutdown.stock import Stock, take_stock
from k3s_shutdownd.store.paths import Paths

_API_TIMEOUT = 4.0


@contextlib.asynccontextmanager
async def this_node(paths: Paths) -> AsyncIterator[tuple[Machine, Mirror]]:
    machine = Machine.of(await find_k3s(), paths)
    mirror = Mirror(machine)
    try:
        yield machine, mirror
    finally:
        mirror.stop()
        await machine.close()


async def survey(machine: Machine, mirror: Mirror) -> Stock:
    """Goes by the last known pods if the API doesn't answer soon. `mirror.pods.fresh` tells which it was."""
    if machine.installation.node_name:
        mirror.pods.restart()
        await within(_API_TIMEOUT, mirror.pods.until(lambda: mirror.pods.fresh))
    return await take_stock(machine, mirror.pods.items.values())
